"""The time limit on each sample in a worker process. Outside one, all of this does nothing.

The clock is the kernel's alarm, whose default action ends the process even where a decoder holds the GIL.
"""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from binfeed.core.errors import BrokenSampleError

DEFAULT_TIME_LIMIT_S = 120.0


@dataclass(frozen=True)
class _Timeout:
    time_limit_s: float
    report_source: Callable[[str | None], None]
    fatal: Mapping[str, BrokenSampleError]


_timeout: _Timeout | None = None


def enable_timeout(
    time_limit_s: float, report_source: Callable[[str | None], None], fatal: Mapping[str, BrokenSampleError]
) -> None:
    """Hold this process's samples to the time limit.

    `report_source` tells the parent which sample is in progress. Those in `fatal` have ended a worker before.
    """
    global _timeout
    _timeout = _Timeout(time_limit_s, report_source, fatal)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})


@contextmanager
def working_on(source: str) -> Iterator[None]:
    """Mark the work on one sample.

    If the block hangs or crashes, its unit runs again, and then entering it raises BrokenSampleError.
    """
    if _timeout is None:
        yield
        return
    if source in _timeout.fatal:
        raise _timeout.fatal[source]
    _timeout.report_source(source)
    signal.setitimer(signal.ITIMER_REAL, _timeout.time_limit_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _timeout.report_source(None)


@contextmanager
def timeout_paused() -> Iterator[None]:
    """Stop the clock for a wait that is not the sample's doing, such as a write to a slow disk."""
    left_s = signal.setitimer(signal.ITIMER_REAL, 0)[0] if _timeout else 0
    try:
        yield
    finally:
        if left_s:
            signal.setitimer(signal.ITIMER_REAL, left_s)


def restart_clock() -> None:
    """Give the sample its whole time again, after a step that proves progress."""
    if _timeout and signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, _timeout.time_limit_s)
