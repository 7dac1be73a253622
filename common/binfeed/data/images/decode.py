"""Decodes an image file to the pixels that timm gets from Pillow. The content tells the format."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features

from binfeed.core.errors import BrokenSampleError, first_line
from binfeed.data.images import jpeg
from binfeed.data.images.file import require_allowed_size, too_many_pixels, truncated
from binfeed.data.images.loss import Inspect
from binfeed.data.labels.tree import IMAGE_FORMATS
from binfeed.recipes.recipe import Exif

_COMMON_FORMATS = ("JPEG", "PNG")  # Pillow loads these without all its other plugins
_PNG_TEXT = (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"

# Pillow warns of large images and odd metadata without naming the file, and neither changes the pixels.
# The filter is global because images decode on many threads, and `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(
    data: bytes, exif: Exif, fast_buffer: jpeg.Allocate | None = None, inspect: Inspect | None = None
) -> NDArray[np.uint8]:
    """Decode to [height, width, 3] in RGB, or [height, width, 1] for grey. Raises BrokenSampleError.

    With `fast_buffer`, ordinary JPEGs are decoded into it by simplejpeg. The pixels are the same.
    """
    if (
        fast_buffer
        and _is_upright_jpeg(data, exif)
        and (pixels := jpeg.decode_clean(data, fast_buffer)) is not None
    ):
        return pixels
    if data.startswith(jpeg.MAGIC):
        jpeg.require_intact(data)
    try:
        return _decode_with_pillow(data, exif, inspect)
    except BrokenSampleError as error:
        # Pillow limits a PNG's colour profile and text, neither of which it applies to the pixels.
        if data.startswith(_PNG_MAGIC) and isinstance(error.__cause__, ValueError):
            return _decode_with_pillow(_without_png_text(data), exif, inspect)
        # Pillow rejects some sound JPEGs for their metadata. Both paths must accept the same files.
        if _is_upright_jpeg(data, exif) and (pixels := jpeg.decode_clean(data)) is not None:
            return pixels
        raise


def decoded_size(data: bytes, exif: Exif, inspect: Inspect | None = None) -> tuple[int, int]:
    """Give the height and width that `decode` would, or raise its error, in less time."""
    if _is_upright_jpeg(data, exif) and (size := jpeg.clean_size(data)):
        return size
    height, width, _ = decode(data, exif, None, inspect).shape
    return height, width


def is_intact_plain_png(data: bytes) -> bool:
    """Whether this is a grey or RGB PNG of an allowed size, with every checksum right. It decodes nothing."""
    if not data.startswith(_PNG_MAGIC):
        return False
    try:
        with _pillow_errors(data):
            (image := open_image(data)).verify()
    except BrokenSampleError:
        return False
    return image.mode in ("L", "RGB")


def decoder_versions() -> dict[str, str]:
    """Give the versions of the libraries that could change a set's bytes."""
    libjpeg = features.version("libjpeg_turbo") or features.version("jpg")
    return {"pillow": version("pillow"), "libjpeg": str(libjpeg), "simplejpeg": version("simplejpeg")}


def open_image(data: bytes) -> Image.Image:
    """Open an image, reading only its header. Raises BrokenSampleError."""
    # In one attempt: Ultralytics, once imported, answers a failed one by installing a package.
    formats = _COMMON_FORMATS if data.startswith((jpeg.MAGIC, _PNG_MAGIC)) else _all_formats()
    with _pillow_errors(data):
        image = Image.open(io.BytesIO(data), formats=formats)
    require_allowed_size(image.height, image.width)
    return image


def orientation(image: Image.Image) -> int:
    """Read the EXIF orientation, 1 to 8. Unreadable EXIF data counts as upright."""
    with suppress(Exception):
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        if value in range(2, 9):
            return int(value)
    return 1


def _is_upright_jpeg(data: bytes, exif: Exif) -> bool:
    """Whether this is a JPEG that needs no turning, which simplejpeg can decode in Pillow's place."""
    if not data.startswith(jpeg.MAGIC):
        return False
    try:
        return exif != "apply" or orientation(open_image(data)) == 1
    except BrokenSampleError:
        return True


def _decode_with_pillow(data: bytes, exif: Exif, inspect: Inspect | None) -> NDArray[np.uint8]:
    image = open_image(data)
    with _pillow_errors(data):
        image.load()
        if image.format == "PNG":
            _require_png_checksums(data)
        if exif == "apply" and orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "L":
            return np.asarray(image)[..., None]
        if inspect and image.mode != "RGB":
            inspect(image)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _require_png_checksums(data: bytes) -> None:
    """Verify the checksums of a PNG's picture data, which Pillow skips when it loads one."""
    try:
        open_image(data).verify()
    except (SyntaxError, OSError) as error:
        if "bad header checksum in b'IDAT'" in str(error):
            raise BrokenSampleError("damaged", "damaged inside: a checksum is wrong") from error


def _without_png_text(data: bytes) -> bytes:
    parts, start = [_PNG_MAGIC], len(_PNG_MAGIC)
    while start < len(data):
        stop = start + 12 + int.from_bytes(data[start : start + 4])  # a length, a type, data and a checksum
        if data[start + 4 : start + 8] not in _PNG_TEXT:
            parts.append(data[start:stop])
        start = stop
    return b"".join(parts)


@cache
def _all_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in IMAGE_FORMATS if name in Image.OPEN)


@contextmanager
def _pillow_errors(data: bytes) -> Iterator[None]:
    """Turn whatever Pillow raises into a BrokenSampleError. Its plugins raise many types on bad data."""
    try:
        yield
    except (BrokenSampleError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise too_many_pixels("its header claims a huge picture") from error
    except UnidentifiedImageError as error:
        raise _unidentified(data) from error
    except Exception as error:
        if "truncated" in str(error).lower():
            raise truncated(len(data)) from error
        if "unsupported" in str(error).lower():
            raise _unsupported(f"a kind of picture ({first_line(error)})") from error
        raise BrokenSampleError("damaged", f"damaged inside: {error}") from error


def _unidentified(data: bytes) -> BrokenSampleError:
    if not data:
        return BrokenSampleError("truncated", "empty (0 bytes)")
    if data.startswith(jpeg.MAGIC) and (bits := jpeg.precision(data)) in (12, 16):
        return _unsupported(f"a {bits}-bit JPEG")
    if data.startswith((b"II*\0", b"MM\0*")):
        return _unsupported("a TIFF that is cut short, or has float colours or many channels")
    if data.startswith((jpeg.MAGIC, _PNG_MAGIC)):
        return BrokenSampleError("damaged", "damaged: its header cannot be read")
    if data[4:8] == b"ftyp" and data[8:12] in (b"heic", b"heix", b"mif1"):
        return _unsupported("a HEIC picture")
    beginning = repr(data[:24].split(b"\n")[0].strip())[2:-1]
    return BrokenSampleError("unreadable", f'not an image (begins "{beginning}")')


def _unsupported(what: str) -> BrokenSampleError:
    return BrokenSampleError("unreadable", f"{what}, which Pillow cannot read: convert it")
