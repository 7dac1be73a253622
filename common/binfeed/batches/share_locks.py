"""Locks for shards, on ranges of one file's bytes. They end with their process."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from binfeed.batches.format import SHARE_LOCKS
from binfeed.errors import BinfeedError
from binfeed.files import writing


class ShareLocks:
    """Byte 0 stands for the metadata, and byte 1 + i for batch file i, so shares clash where they overlap."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing(folder / SHARE_LOCKS):
            self._descriptor = os.open(folder / SHARE_LOCKS, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    def close(self) -> None:
        os.close(self._descriptor)

    @contextmanager
    def metadata(self) -> Iterator[None]:
        """Wait for this shard's turn to read or change the metadata, and to take or give up a share."""
        self._lock(fcntl.LOCK_EX, 0, 1)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, 0, 1)

    def take(self, share: range) -> bool:
        return not share or self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, 1 + share.start, len(share))

    def leave(self) -> bool:
        """Give up any share. Returns whether no other shard holds one."""
        is_alone = self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)  # a length of 0 has no end
        self._lock(fcntl.LOCK_UN, 1, 0)
        return is_alone

    def _lock(self, mode: int, start: int, length: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, mode, length, start)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN) and mode & fcntl.LOCK_NB:
                return False
            raise BinfeedError(
                f"{self._folder} cannot be locked ({error.strerror}), and shards need locks. "
                "Mount its file system with locks (on Lustre, -o flock), or use --ray."
            ) from error
        return True
