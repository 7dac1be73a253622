"""Runs independent units of work on the cores that this process may use."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_WIND_DOWN_S = 1.0
_worker = threading.local()


class _CancelledError(Exception):
    """Unwinds a unit whose result nobody is waiting for."""


def usable_cores() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_cpu_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def cgroup_cpu_quota(mount: Path, membership: Path) -> float | None:
    """The tightest quota, in cores, on this process's cgroup (v1 or v2) and those above it."""
    folders = {mount, mount / "cpu"}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                relative = Path(group.lstrip("/"))
                folders.update(mount / controllers / part for part in (relative, *relative.parents))
    quotas = []
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" means no quota, as does -1
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if allowed > 0:
                    quotas.append(allowed / period)
    return min(quotas, default=None)


def stop_if_cancelled() -> None:
    """A long unit calls this between its steps, so that Ctrl-C or a failure elsewhere ends it soon."""
    cancelled = getattr(_worker, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise _CancelledError


def run_in_threads(
    work: Callable[[Unit], Result], units: Sequence[Unit], *, workers: int, collect: Callable[[Result], None]
) -> None:
    """Do every unit, and pass each result to `collect` on this thread. The first failure ends them all.

    ThreadPoolExecutor would not do: it waits at exit for a thread that hangs on a dead network mount.
    """
    if workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    waiting = iter(units)
    taking = threading.Lock()
    cancelled = threading.Event()
    outcomes: queue.SimpleQueue[tuple[Result] | BaseException] = queue.SimpleQueue()

    def taken() -> Iterator[Unit]:
        while not cancelled.is_set():
            try:
                with taking:
                    unit = next(waiting)
            except StopIteration:
                return
            yield unit

    def serve() -> None:
        _worker.cancelled = cancelled
        try:
            for unit in taken():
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
