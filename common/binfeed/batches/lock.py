"""One writer to a folder at a time. The lock ends with its process, so a killed run leaves none behind."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from binfeed.batches.format import LOCK, METADATA
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import warn


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the folder, and yield a function to call before changing anything in it.

    Shards hold it `shared`, which keeps out every other kind of writer.
    A read-only folder may hold a finished set, so it is an error only once that function is called.
    """
    refusal: OSError | None = None

    def require_writable() -> None:
        with writing(folder):
            if refusal:
                raise refusal
            if not os.access(folder, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    with ExitStack() as held:

        def hold(flags: int, mode: int) -> None:
            descriptor = os.open(folder / LOCK, flags | os.O_NOFOLLOW, 0o666)
            held.callback(os.close, descriptor)
            _take(folder, descriptor, mode)

        try:
            (folder / METADATA).mkdir(parents=True, exist_ok=True)
            hold(os.O_RDWR | os.O_CREAT, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        except OSError as error:
            refusal = error
            if not os.path.isdir(folder / METADATA):
                require_writable()
            with suppress(OSError):
                hold(os.O_RDONLY, fcntl.LOCK_SH)
        yield require_writable


@contextmanager
def kept_from_writers(folder: Path) -> Iterator[None]:
    """Hold a set while it is read. Other readers may too, and a copy without its lock file is not held."""
    with ExitStack() as held:
        with suppress(OSError):
            descriptor = os.open(folder / LOCK, os.O_RDONLY | os.O_NOFOLLOW)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BinfeedError(f"Another run is writing to {folder}. Wait for it to end.") from None
        yield


def _take(folder: Path, descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BinfeedError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another output folder."
        ) from None
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}). Make sure that no other run writes to it.")
