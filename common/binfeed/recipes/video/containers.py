"""How long an AVI or MP4 file says that it is. FFmpeg does not tell, and reads half a file quietly."""

import struct
from typing import BinaryIO

_STREAMED = 0xFFFFFFFF  # written to a pipe, so never filled in
# Other names are not trusted, as some cameras append data of their own.
_MP4_BOXES = {
    b"ftyp",
    b"moov",
    b"mdat",
    b"moof",
    b"mfra",
    b"free",
    b"skip",
    b"wide",
    b"uuid",
    b"sidx",
    b"styp",
}
_HEADER_BYTES = 16


def declared_size(file: BinaryIO, size: int) -> int:
    """Where the last top-level part that begins within `size` bytes ends. 0 for another format."""
    end = 0
    while end < size:
        file.seek(end)
        if not (length := _part_length(file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0"))):
            break
        end += length
    return end


def _part_length(header: bytes) -> int:
    if header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:8], "little")
        return 0 if length == _STREAMED else 8 + length
    short, name, long = struct.unpack(">I4sQ", header)
    return int(long if short == 1 else short) if name in _MP4_BOXES else 0
