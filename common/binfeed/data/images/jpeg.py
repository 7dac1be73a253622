"""Strict JPEG decoding. Pillow hides libjpeg's warnings, which are the only sign of damage inside a file."""

import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.file import require_allowed_size, truncated
from binfeed.recipes.tensor import noise

Allocate = Callable[[int, int, int], NDArray[np.uint8]]
"""Gives a contiguous array [height, width, colours]."""

MAGIC = b"\xff\xd8\xff"
END = b"\xff\xd9"
_SCAN, _EXIF = 0xDA, 0xE1
_SEQUENTIAL_FRAMES = {0xC0, 0xC1, 0xC9}
_FRAMES = {*_SEQUENTIAL_FRAMES, 0xC2, 0xC3}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_DAMAGE = re.compile(r"Corrupt JPEG data: (.*)|(Inconsistent progression.*)")
# libjpeg reads this far past the last block without counting it as left over.
_READ_AHEAD_BYTES = 8


class _Segment(NamedTuple):
    marker: int
    start: int
    stop: int


def decode_clean(
    data: bytes, allocate: Allocate | None = None, *, as_bgr: bool = False
) -> NDArray[np.uint8] | None:
    """Decode a grey or YCbCr JPEG to [height, width, 1 or 3]. Gives None for any other, or on a warning.

    `as_bgr` gives OpenCV's three channels for both.
    """
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=True)
        require_allowed_size(height, width)
        if space not in ("YCbCr", "Gray"):
            return None
        colours, name = (3, "BGR") if as_bgr else (3, "RGB") if space == "YCbCr" else (1, "GRAY")
        pixels = (
            allocate(height, width, colours) if allocate else np.empty((height, width, colours), np.uint8)
        )
        simplejpeg.decode_jpeg(data, name, fastdct=False, fastupsample=False, buffer=pixels, strict=True)
    except (ValueError, KeyError):
        return None
    return pixels


def clean_size(data: bytes) -> tuple[int, int] | None:
    """Give the height and width of what `decode_clean` would decode, or None, without most of the work."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=True)
    except (ValueError, KeyError):
        return None
    return (height, width) if space in ("YCbCr", "Gray") and not _libjpeg_warning(data) else None


def decodes_like_pillow() -> bool:
    return decodes_like(lambda data: Image.open(io.BytesIO(data)).tobytes())


def decodes_like(pixels_of: Callable[[bytes], bytes], *, as_bgr: bool = False) -> bool:
    """Whether simplejpeg gives another decoder's pixels here, at each chroma subsampling and in grey."""
    for subsampling, colours in (("444", 3), ("422", 3), ("420", 3), ("440", 3), ("411", 3), ("Gray", 1)):
        space = "RGB" if colours == 3 else "GRAY"
        data = simplejpeg.encode_jpeg(noise(21, 35, colours), 90, space, subsampling)
        pixels = decode_clean(data, as_bgr=as_bgr)
        if pixels is None or pixels.tobytes() != pixels_of(data):
            return False
    return True


def exif_segments(data: bytes) -> bytes:
    """Give the header's segments of the kind that holds EXIF data."""
    return b"".join(data[start:stop] for marker, start, stop in _header_segments(data) if marker == _EXIF)


def require_intact(data: bytes) -> None:
    """Raise BrokenSampleError if libjpeg finds the picture data damaged or cut short."""
    if not _libjpeg_warning(data):
        return
    # libjpeg stops at its first warning, so a harmless one in the header could hide damage behind it.
    data_alone = _without_header_quirks(data)
    warning = _libjpeg_warning(data_alone)
    if not warning or _ends_in_filler(data_alone, warning):
        return
    if "Premature end of JPEG file" in warning or END not in data_alone:
        if _libjpeg_warning(data_alone + END):
            raise truncated(len(data))
        return  # Only the end marker is missing, unless whole scans are too: Pillow decides.
    if damage := _DAMAGE.search(warning):
        raise BrokenSampleError("damaged", f"damaged inside: {damage[1] or damage[2]}")


def precision(data: bytes) -> int:
    """Give the bits of each value, as the frame header states them, or 0."""
    frames = (start for marker, start, _ in _header_segments(data) if marker in _FRAMES)
    return next((int.from_bytes(data[start + 4 : start + 5]) for start in frames), 0)


def with_end_marker(data: bytes) -> bytes:
    """Add the end marker to a JPEG that lacks it, as OpenCV's imread does and its imdecode does not."""
    return data + END if data.startswith(MAGIC) and not data.endswith(END) else data


def _libjpeg_warning(data: bytes) -> str:
    """Give libjpeg's first warning or error, or "". At 1/8 scale it still reads every coefficient."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=True)
        require_allowed_size(height, width)
        output = "CMYK" if space in ("CMYK", "YCCK") else "GRAY"
        simplejpeg.decode_jpeg(data, output, min_height=1, min_width=1, min_factor=8, strict=True)
    except (ValueError, KeyError) as error:
        return str(error) or "an unknown error"
    return ""


def _header_segments(data: bytes) -> Iterator[_Segment]:
    position = 2
    while found := _SEGMENT.search(data, position):
        position = found.start() + 2 + max(2, int.from_bytes(found[2]))
        yield _Segment(found[1][0], found.start(), position)
        if found[1][0] == _SCAN:
            return


def _without_header_quirks(data: bytes) -> bytes:
    """Rebuild the file without metadata or bytes between segments, and with a regular scan header."""
    parts, sequential = [data[:2]], False
    for marker, start, stop in _header_segments(data):
        sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _SCAN:
            # A sequential scan's last three parameters mean nothing, and some phones write zeros there.
            parts += [data[start : stop - 3], b"\x00\x3f\x00", data[stop:]] if sequential else [data[start:]]
        elif marker not in _METADATA:
            parts.append(data[start:stop])
    return b"".join(parts)


def _ends_in_filler(data: bytes, warning: str) -> bool:
    """Whether the bytes left over after the last block are padding, as some cameras write, not picture data.

    Picture data is left over when damage has made the decoder finish early, and it looks random.
    """
    left_over = _LEFT_OVER.search(warning)
    if not left_over:
        return False
    count = int(left_over[1])
    end = data.find(END, max(segment.stop for segment in _header_segments(data)))
    scans = data[:end].rstrip(b"\xff")
    filler = scans[-count:]
    if len(set(filler)) > 1:
        return filler.isascii()
    # A run that starts well before the last block ends has overwritten picture data.
    return len(scans) - len(scans.rstrip(filler[:1])) <= count + 2 * _READ_AHEAD_BYTES
