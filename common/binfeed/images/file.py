"""Reads a sample's file, limits an image's size, and words the faults that images and videos share."""

import os
import stat
from pathlib import Path

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.text import byte_size

MAX_FILE_BYTES = 1_000_000_000
MAX_PIXELS = 178_956_970  # Pillow's own limit, so timm refuses the same images.
MAX_SIDE = 65_535


def read_source(root: Path, record: Record) -> bytes:
    """Read a record's file, which must still be the one that was listed. Raises BrokenSampleError."""
    try:
        # Opening a pipe would otherwise wait for a writer.
        descriptor = os.open(os.path.join(root, record.source), os.O_RDONLY | os.O_NONBLOCK)
        try:
            _require_listed_file(os.fstat(descriptor), record)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.readall()
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(root / record.source, error) from error


def _require_listed_file(status: os.stat_result, record: Record) -> None:
    require_regular(status)
    require_unchanged(status, record)
    if status.st_size > MAX_FILE_BYTES:
        sizes = f"{byte_size(status.st_size)}, and the limit is {byte_size(MAX_FILE_BYTES)}"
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
