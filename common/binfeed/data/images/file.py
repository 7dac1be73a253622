"""Reads a sample's file, limits an image's size, and words the faults that images and videos share."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.text import byte_size

MAX_FILE_BYTES = 1_000_000_000
MAX_PIXELS = 178_956_970  # Pillow's own limit, so timm refuses the same images.
MAX_SIDE = 65_535


class Container(Protocol):
    """Files that hold many samples each. It can be pickled, and is read from several threads at once."""

    def read(self, record: Record) -> bytes:
        """Read a sample's bytes. Raises BrokenSampleError."""


Store = Path | Container
"""Where samples' bytes lie: under a folder, or in a container."""


def read_source(store: Store, record: Record) -> bytes:
    """Read a record's bytes, from a file that is still the one that was listed. Raises BrokenSampleError."""
    if not isinstance(store, Path):
        return store.read(record)
    with opened(store, record) as descriptor:
        require_small(record.size)
        # A file object would make four more system calls, and wait for the GIL after each.
        data = os.read(descriptor, record.size)
        while len(data) < record.size and (more := os.read(descriptor, record.size - len(data))):
            data += more
        return data


@contextmanager
def opened(root: Path, record: Record) -> Iterator[int]:
    """Yield the descriptor of a record's file, if it is unchanged. An OSError becomes BrokenSampleError."""
    try:
        # Opening a pipe would otherwise wait for a writer.
        descriptor = os.open(os.path.join(root, record.source), os.O_RDONLY | os.O_NONBLOCK)
        try:
            require_regular(status := os.fstat(descriptor))
            require_unchanged(status, record)
            yield descriptor
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(root / record.source, error) from error


def require_small(size: int) -> None:
    if size > MAX_FILE_BYTES:
        sizes = f"{byte_size(size)}, and the limit is {byte_size(MAX_FILE_BYTES)}"
        raise BrokenSampleError("too-large", f"too large: {sizes}")


def require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise BrokenSampleError("unreadable", "unreadable: not a regular file")


def require_unchanged(status: os.stat_result, record: Record) -> None:
    """Refuse a file whose size or time is no longer the one that was listed."""
    if (status.st_size, status.st_mtime_ns) != (record.size, record.mtime_ns):
        raise BrokenSampleError("changed", "changed while binfeed was running")


def require_allowed_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise too_many_pixels(f"{width:,} x {height:,}")


def too_many_pixels(size: str) -> BrokenSampleError:
    limits = f"the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
    return BrokenSampleError("too-large", f"too large: {size}, and {limits}")


def truncated(size: int) -> BrokenSampleError:
    return BrokenSampleError("truncated", f"truncated after {size:,} bytes")


def unreadable(path: Path, error: OSError) -> BrokenSampleError:
    if isinstance(error, FileNotFoundError):
        return BrokenSampleError("missing", "missing: a link to nothing" if path.is_symlink() else "missing")
    return BrokenSampleError("unreadable", f"unreadable: {error.strerror}")
