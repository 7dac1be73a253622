"""Reads a sample's mask or target picture, and draws it where its picture lies in the tensor."""

import colorsys
import io
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from binfeed.core.errors import BrokenSampleError, first_line
from binfeed.core.sample import Geometry, Mask, TargetFile
from binfeed.core.text import printable

IGNORED = -1
"""The class of a mask's pixels that do not count."""
MOST_CLASSES = 4096

TARGET_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
IF_A_PICTURE = "; if it is a picture to aim at, pass --task image"
_HUE_STEP = 0.618  # the golden ratio keeps the colours of neighbouring classes apart
_COLOURS = np.array(
    [colorsys.hsv_to_rgb(n * _HUE_STEP % 1, 0.7, 255 if n else 40) for n in range(256)], np.uint8
)


def checksum_of(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def target_bytes(target: TargetFile) -> bytes:
    """Read a target's file. This and the other readers raise BrokenSampleError."""
    try:
        data = target.path.read_bytes()
    except OSError as error:
        raise _broken(target, "unreadable", f"cannot be read: {error.strerror}") from error
    if checksum_of(data) != target.checksum:
        raise _broken(target, "changed", "has changed since it was listed")
    return data


def open_target(target: TargetFile) -> Image.Image:
    stream = io.BytesIO(target_bytes(target))
    try:
        image = Image.open(stream, formats=TARGET_FORMATS)
        image.load()
    except UnidentifiedImageError as error:
        raise _broken(target, "damaged", f"is not one of {', '.join(TARGET_FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise _broken(target, "damaged", f"cannot be decoded: {first_line(error)}") from error
    return image


def is_photo(image: Image.Image) -> bool:
    """Whether it has more colours than a palette could hold. A grey one never does."""
    return image.mode.startswith("RGB") and not image.getcolors(256)


def read_mask(mask: Mask) -> NDArray[np.int16]:
    """Give each pixel's class, or IGNORED. A palette's indices count, and never its colours."""
    image = open_target(mask)
    if image.format in ("JPEG", "MPO"):
        raise _broken(mask, "not-a-mask", f"is a JPEG, which blurs classes into others{IF_A_PICTURE}")
    values = np.asarray(image)
    if values.ndim == 3:
        if image.mode.startswith("RGB") and np.ptp(values[..., :3], axis=2).any():
            raise _broken(mask, "not-a-mask", f"has colours in place of class numbers{IF_A_PICTURE}")
        values = values[..., 0]
    if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() < 1 << 16:
        raise _broken(mask, "not-a-mask", f"holds other values than whole numbers to 65,535{IF_A_PICTURE}")
    table = np.arange(int(values.max()) + 1)
    if mask.classes:
        classes = dict(mask.classes)
        table = np.array([classes.get(value, IGNORED) for value in range(len(table))])
    table = np.where(table < 0, IGNORED, np.maximum(table + mask.offset, IGNORED))
    if mask.ignore is not None:
        table[mask.ignore : mask.ignore + 1] = IGNORED
    labels = table.astype(np.int32).take(values)
    if (highest := labels.max()) >= MOST_CLASSES:
        cause = f"has the class {highest:,}, and the limit is {MOST_CLASSES - 1:,}; see --ignore-index"
        raise _broken(mask, "label-out-of-range", cause)
    return labels.astype(np.int16)


def read_picture(target: TargetFile, channels: int = 3, *, upright: bool = False) -> NDArray[np.float32]:
    """Give grey or RGB [height, width, channels] from 0 to 1. `upright` follows its EXIF orientation."""
    image = open_target(target)
    if upright:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise _broken(target, "clipped", "holds 32-bit values, whose range is not known")
    if image.mode.startswith("I;16"):
        return np.repeat(np.asarray(image, np.float32)[..., None] / 65535, channels, axis=2)
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"), np.float32) / 255)


def _broken(target: TargetFile, kind: str, cause: str) -> BrokenSampleError:
    noun = "mask" if isinstance(target, Mask) else "target"
    return BrokenSampleError(kind, f"its {noun} {printable(target.name)} {cause}")


def coloured(classes: NDArray[Any]) -> NDArray[np.uint8]:
    """Draw a map of classes in RGB, with IGNORED pixels in white."""
    colours = _COLOURS.take(classes.astype(np.uint8), axis=0)
    colours[classes == IGNORED] = 255
    return colours


def draw_target(target: TargetFile, geometry: Geometry, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Draw a target as its picture lies in a tensor of this height and width."""
    if isinstance(target, Mask):
        whole = Image.fromarray(coloured(read_mask(target)))
    else:
        whole = Image.fromarray((read_picture(target) * 255).round().astype(np.uint8))
    across, down = whole.width / geometry.box_width, whole.height / geometry.box_height
    matrix = across, 0, -geometry.left * across, 0, down, -geometry.top * down
    return np.asarray(whole.transform(size[::-1], Image.Transform.AFFINE, matrix))
