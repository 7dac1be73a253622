"""One writer to a folder at a time. A lock ends with its process, so a killed run leaves none behind."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError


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
            if not shared:  # a reader has the checksums, and shards have locks of their own
                doubt(
                    "no-locks",
                    f"{folder} cannot be locked ({error.strerror}), so another run could write to it too.",
                    "Choose a folder on a file system with locks",
                )
        yield
    finally:
        os.close(descriptor)
