"""Guards around calls into other people's code, whose errors have any type and whose callbacks lose them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from binfeed.core.errors import BinfeedError, first_line


@contextmanager
def failing_as(
    fault: str,
    way_out: str,
    describe: Callable[[BaseException], str] = first_line,
    *,
    unless: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Raise a library's error as "FAULT: its cause. WAY_OUT". binfeed's own pass, and those in `unless`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (BinfeedError, MemoryError, *unless)):
            raise
        raise BinfeedError(f"{fault}: {describe(error)}. {way_out}") from error


@contextmanager
def deferring_signals(keep: Callable[[BaseException], None]) -> Iterator[None]:
    """Give `keep` what Ctrl-C or SIGTERM would raise, which a native library's callback cannot pass on."""

    def handle(handler: Any, *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            keep(error)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, partial(handle, handler))
                    stack.callback(signal.signal, number, handler)
        yield
