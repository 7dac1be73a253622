"""How a unit tells which sample it is on, and is held to the time limit. Idle outside a worker process.

The clock is the kernel's alarm, whose default action ends the process even where a decoder holds the GIL.
"""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from binfeed.core.errors import BrokenSampleError

DEFAULT_TIME_LIMIT_S = 120.0


@dataclass(frozen=True)
class Watch:
    """`tell` reaches the parent. `fatal` are the samples that have ended a worker before."""

    time_limit_s: float
    tell: Callable[[str | None], None]
    fatal: Mapping[str, BrokenSampleError]


_watch: Watch | None = None


def begin_watch(watch: Watch) -> None:
    global _watch
    _watch = watch
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})


@contextmanager
def working_on(source: str) -> Iterator[None]:
    """If this block hangs or crashes, its unit runs again, and then entering it raises BrokenSampleError."""
    if _watch is None:
        yield
        return
    if source in _watch.fatal:
        raise _watch.fatal[source]
    _watch.tell(source)
    signal.setitimer(signal.ITIMER_REAL, _watch.time_limit_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _watch.tell(None)


@contextmanager
def timeout_paused() -> Iterator[None]:
    """For a wait that is not the sample's doing, such as a write to a slow disk."""
    left_s = signal.setitimer(signal.ITIMER_REAL, 0)[0] if _watch else 0
    try:
        yield
    finally:
        if left_s:
            signal.setitimer(signal.ITIMER_REAL, left_s)


def restart_clock() -> None:
    """Called after a step that proves progress, such as a block read from a slow disk."""
    if _watch and signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, _watch.time_limit_s)
