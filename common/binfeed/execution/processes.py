"""Runs units of work in processes, so that a sample that hangs or crashes costs only itself."""

import multiprocessing
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from binfeed.errors import BinfeedError, BrokenSampleError
from binfeed.execution.threads import Result, Unit
from binfeed.execution.watch import DEFAULT_TIME_LIMIT_S
from binfeed.execution.worker import DONE, FAILED, ON, serve

# A fork inherits torch and OpenMMLab, which take seconds to import. Elsewhere, forking is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_POLL_S = 0.5
_SUSPENDED_S = 2.0
_WIND_DOWN_S = 1.0


class Processes:
    """A `Runner` whose units mark each sample with `working_on`. It remembers those that ended a worker."""

    def __init__(self, time_limit_s: float | None = None) -> None:
        self._time_limit_s = time_limit_s or DEFAULT_TIME_LIMIT_S
        self._fatal: dict[str, BrokenSampleError] = {}

    def __call__(
        self,
        work: Callable[[Unit], Result],
        units: Sequence[Unit],
        *,
        workers: int,
        collect: Callable[[Result], None],
    ) -> None:
        if workers < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        waiting = deque(units)
        crew: list[_Worker] = []

        def hire(unit: Unit) -> None:
            crew.append(_Worker(work, self._time_limit_s, self._fatal))
            crew[-1].start()
            crew[-1].give(unit)

        try:
            while waiting and len(crew) < workers:
                hire(waiting.popleft())
            while busy := [worker for worker in crew if worker.is_busy]:
                for worker in _wait_for_news(busy):
                    if not worker.hear(collect):
                        worker.end(_WIND_DOWN_S)
                        crew.remove(worker)
                        self._blame(worker)
                        hire(worker.unit)
                    elif waiting and not worker.is_busy:
                        worker.give(waiting.popleft())
        finally:
            for worker in crew:
                worker.kill()
            deadline = time.monotonic() + _WIND_DOWN_S
            for worker in crew:
                worker.end(max(0.0, deadline - time.monotonic()))

    def _blame(self, worker: "_Worker") -> None:
        code = worker.process.exitcode
        if worker.source is None:
            raise BinfeedError(f"A worker process {_fate(code)}. Repeat the command.")
        if code != -signal.SIGALRM:
            self._fatal[worker.source] = BrokenSampleError("crashed", f"its worker {_fate(code)}")
        elif not worker.was_suspended:
            reason = f"not decoded after {self._time_limit_s:g} s; if it is only long, raise --time-limit"
            self._fatal[worker.source] = BrokenSampleError("timed-out", reason)


class _Worker:
    """The parent's view of one process. `source` is the sample that it is on."""

    def __init__(
        self, work: Callable[[Any], Any], time_limit_s: float, fatal: Mapping[str, BrokenSampleError]
    ) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, self._far_end = context.Pipe()
        self.process = context.Process(
            target=serve, args=(self._far_end, work, time_limit_s, fatal), daemon=True
        )
        self.is_busy = self.was_suspended = False
        self.unit: Any = None
        self.source: str | None = None

    def start(self) -> None:
        # Until the worker ignores Ctrl-C, one would print its traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self.process.start()
        except OSError as error:
            raise BinfeedError(
                f"Cannot start a worker process: {error.strerror}. Use fewer --workers."
            ) from error
        finally:
            self._far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def give(self, unit: object) -> None:
        self.unit, self.is_busy = unit, True
        with suppress(ConnectionError):  # `hear` finds it dead
            self.pipe.send(unit)

    def hear(self, collect: Callable[[Any], None]) -> bool:
        """Take in one message. False means that the process has died."""
        try:
            if not self.pipe.poll():
                return False
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            return False
        if kind == ON:
            self.source, self.was_suspended = value, False
        elif kind == DONE:
            self.is_busy = False
            collect(value)
        elif kind == FAILED:
            raise value
        return True

    def kill(self) -> None:
        if self.process.pid is not None:
            self.process.kill()

    def end(self, patience_s: float) -> None:
        if self.process.pid is not None:
            self.process.join(patience_s)
            self.process.kill()
        self.pipe.close()


def _wait_for_news(busy: Sequence[_Worker]) -> list[_Worker]:
    """Those that have a message or have died. A pipe alone would not do: a worker's child may hold it."""
    before = time.monotonic()
    ready = wait([worker.pipe for worker in busy], _POLL_S)
    if time.monotonic() - before > _SUSPENDED_S:  # the alarms ran on during Ctrl-Z
        for worker in busy:
            worker.was_suspended = True
    return [worker for worker in busy if worker.pipe in ready or not worker.process.is_alive()]


def _fate(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out; fewer --workers need less"
    if exit_code is not None and exit_code < 0:
        return f"crashed ({signal.strsignal(-exit_code)})"
    return f"crashed (exit code {exit_code})"
