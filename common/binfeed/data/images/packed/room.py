"""Keeps the memory that a compressed file may take in proportion to its size."""

from pathlib import Path

from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.text import byte_size, printable

ENTRY_BYTES = 300
"""About what Python takes to list one member, row or field, besides its text."""

_LEAST_ROOM = 64_000_000
_MOST_RATIO = 20  # pictures hardly shrink at all, and a bomb shrinks a thousand times or more


def room_for(packed_bytes: int) -> int:
    """Give the most bytes that are unpacked at once from a file of this size."""
    return max(_LEAST_ROOM, _MOST_RATIO * packed_bytes)


def require_room(what: str, size: int, packed_bytes: int, way_out: str) -> None:
    """Refuse a part of a file that would unpack to `size`. Raises BrokenSampleError."""
    if size > room_for(packed_bytes):
        cause = f"{what} may unpack to {byte_size(size)}, from a file of {byte_size(packed_bytes)}"
        raise BrokenSampleError("too-large", f"too large: {cause}. {way_out}")


class Room:
    """Counts the memory that listing the dataset `path` takes."""

    def __init__(self, path: Path, packed_bytes: int) -> None:
        self._path, self._packed_bytes = path, packed_bytes
        self._left = room_for(packed_bytes)

    def take(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise BinfeedError(
                f"{printable(self._path)} has {byte_size(self._packed_bytes)}, and listing it would take "
                f"over {byte_size(room_for(self._packed_bytes))} of memory. If you trust it, unpack it to "
                "a folder, and give that."
            )
