"""One writer to a folder at a time. A lock ends with its process, so a killed run leaves none behind."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing

_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


@contextmanager
def locked(folder: Path, lock: Path, open_flags: int, *, shared: bool = False) -> Iterator[None]:
    """Guard `folder` by holding the file or folder `lock`. Raises OSError if that cannot be opened."""
    if not shared:
        require_not_held(folder)
    descriptor = os.open(lock, open_flags | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError as error:
            if not shared:  # a reader has the checksums, and shards have locks of their own
                doubt(
                    "no-locks",
                    f"{folder} cannot be locked ({error.strerror}), so another run could write to it too.",
                    "Choose a folder on a file system with locks",
                )
        yield
    finally:
        os.close(descriptor)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder that gets several results. One that gets none is not left."""
    new = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, folder.resolve(), os.O_RDONLY | os.O_DIRECTORY))
        stack.callback(_held.reset, _held.set((*_held.get(), folder.resolve())))
        try:
            yield
        finally:
            with suppress(OSError):
                for each in new:
                    each.rmdir()


def require_not_held(output: Path) -> None:
    """Refuse an output that is, or lies directly in, a folder that another command is `holding`."""
    real = Path(os.path.realpath(output))
    for folder, name in ((real, output), (real.parent, output.parent)):
        if folder in _held.get():
            continue
        with suppress(OSError), ExitStack() as stack:  # one that is absent or has no locks is not held
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(name) from None


def _in_use(folder: Path) -> BinfeedError:
    return BinfeedError(f"Another run is writing to {folder}. Wait for it to end, or choose another folder.")
