"""One writer to a folder at a time. A lock ends with its process, so a killed run leaves none behind."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import warn


@contextmanager
def locked(folder: Path, lock: Path, open_flags: int, *, shared: bool = False) -> Iterator[None]:
    """Guard `folder` by holding the file or folder `lock`. Raises OSError if that cannot be opened."""
    descriptor = os.open(lock, open_flags | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BinfeedError(
                f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
            ) from None
        except OSError as error:
            warn(f"{folder} cannot be locked ({error.strerror}). Make sure that no other run writes to it.")
        yield
    finally:
        os.close(descriptor)
