"""Reads an image file's bytes, and holds the limits on its size."""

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
    """The bytes of the file, which must still be the one that was listed."""
    try:
        # Opening a pipe would otherwise wait for a writer.
        descriptor = os.open(os.path.join(root, record.source), os.O_RDONLY | os.O_NONBLOCK)
        try:
            _require_listed_file(os.fstat(descriptor), record)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.readall()
        finally:
            os.close(descriptor)
    except FileNotFoundError as error:
        reason = "missing: a link to nothing" if (root / record.source).is_symlink() else "missing"
        raise BrokenSampleError("missing", reason) from error
    except OSError as error:
        raise BrokenSampleError("unreadable", f"unreadable: {error.strerror}") from error


def _require_listed_file(status: os.stat_result, record: Record) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise BrokenSampleError("unreadable", "unreadable: not a regular file")
    if (status.st_size, status.st_mtime_ns) != (record.size, record.mtime_ns):
        raise BrokenSampleError("changed", "changed while binfeed was running")
    if status.st_size > MAX_FILE_BYTES:
        sizes = f"{byte_size(status.st_size)}, and the limit is {byte_size(MAX_FILE_BYTES)}"
        raise BrokenSampleError("too-large", f"too large: {sizes}")


def require_allowed_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise too_many_pixels(f"{width:,} x {height:,}")


def too_many_pixels(size: str) -> BrokenSampleError:
    limits = f"the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
    return BrokenSampleError("too-large", f"too large: {size}, and {limits}")


def truncated(data: bytes) -> BrokenSampleError:
    return BrokenSampleError("truncated", f"truncated after {len(data):,} bytes")
