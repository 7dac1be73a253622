"""Runs units of work in threads, and says what any way of running them must offer."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_WIND_DOWN_S = 1.0
_worker = threading.local()


class UnitRunner(Protocol):
    """A way to run units. Outside threads, `work`, the units and the results must be picklable."""

    def __call__(
        self,
        work: Callable[[Unit], Result],
        units: Sequence[Unit],
        *,
        workers: int,
        collect: Callable[[Result], None],
    ) -> None:
        """Do every unit, and pass each result to `collect` on this thread. A failure ends them all."""


class _CancelledError(Exception):
    """Unwinds a unit whose result nobody is waiting for."""


def stop_if_cancelled() -> None:
    """End this unit if Ctrl-C or a failure has ended the run. A long unit calls it between its steps."""
    cancelled = getattr(_worker, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise _CancelledError


def run_in_threads(
    work: Callable[[Unit], Result], units: Sequence[Unit], *, workers: int, collect: Callable[[Result], None]
) -> None:
    """Run the units in daemon threads. This is the usual `UnitRunner`.

    ThreadPoolExecutor's threads are joined at exit, so one that hangs on a dead mount would block Ctrl-C.
    """
    if workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    waiting = deque(units)
    cancelled = threading.Event()
    outcomes: queue.SimpleQueue[tuple[Result] | BaseException] = queue.SimpleQueue()

    def serve() -> None:
        _worker.cancelled = cancelled
        try:
            while not cancelled.is_set():
                try:
                    unit = waiting.popleft()
                except IndexError:
                    return
                outcomes.put((work(unit),))
        except BaseException as error:
            outcomes.put(error)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(workers, len(units)))]
    try:
        for thread in threads:
            thread.start()
        for _ in units:
            outcome = outcomes.get()
            if isinstance(outcome, BaseException):
                raise outcome
            collect(outcome[0])
    finally:
        cancelled.set()
        deadline = time.monotonic() + _WIND_DOWN_S
        for thread in threads:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
