"""Checks that a picture is the one that its boxes, mask or target is for, by its size and orientation."""

from dataclasses import dataclass

from PIL import Image

from binfeed.batches.format import Record
from binfeed.core.boxes import Box, Objects
from binfeed.core.errors import MISSING, BrokenSampleError
from binfeed.core.sample import Mask, Target, TargetFile
from binfeed.core.target_files import IF_A_PICTURE, read_mask, read_picture
from binfeed.core.text import printable
from binfeed.data.images.decode import decoded_size, open_image, orientation
from binfeed.data.images.file import Store, read_source
from binfeed.data.sources.source import Notice
from binfeed.recipes.recipe import Exif

_ROUNDING_PIXELS = 1.5
_FIRST_SIDEWAYS_ORIENTATION = 5
_PNG_ORIENTATION_SIGNS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

Size = tuple[int, int]


@dataclass(frozen=True)
class FittingPictures:
    """A `Container` of the pictures in `store`, in which one is broken unless its labels fit it."""

    store: Store
    exif: Exif

    def read(self, record: Record) -> bytes:
        data = read_source(self.store, record)
        if record.label is None:
            raise BrokenSampleError(MISSING, "has no mask or target")
        check_fit(record.label, data, self.exif)
        return data


def check_fit(target: Target | None, data: bytes, exif: Exif | None = None) -> list[Notice]:
    """Raise BrokenSampleError unless the labels fit the file as `exif` decodes it. None allows either way."""
    if not isinstance(target, Objects | TargetFile):
        return []
    try:
        image = open_image(data)
        stored, turn = (image.height, image.width), ignored_orientation(image, data)
    except BrokenSampleError:  # only its metadata may be odd
        stored, turn = decoded_size(data, "ignore"), 1
    upright = (stored[1], stored[0]) if turn >= _FIRST_SIDEWAYS_ORIENTATION else stored
    if isinstance(target, Objects):
        return _boxes_fit(target, stored, upright, turn, exif)
    _require_shape(target, {"ignore": stored, "apply": upright}, exif)
    return []


def _require_shape(target: TargetFile, sizes: dict[Exif, Size], exif: Exif | None) -> None:
    """Refuse a mask of another size, or a target of other proportions. `sizes` are the picture's."""
    if isinstance(target, Mask):
        height, width = read_mask(target).shape
        fitting = [way for way, size in sizes.items() if size == (height, width)]
    else:
        height, width, _ = read_picture(target, 1, upright=exif == "apply").shape
        # Either may have lost a pixel to rounding.
        fitting = [
            way for way, (h, w) in sizes.items() if abs(h * width - w * height) <= max(h, w, height, width)
        ]
    if not fitting or exif not in (None, *fitting):
        rows, columns = sizes[exif or "ignore"]
        cause = f"is {columns:,} x {rows:,}, and its label {printable(target.name)} {width:,} x {height:,}"
        if fitting:
            cause += f": pass --exif {fitting[0]}"
        elif rows * width == columns * height:
            cause += IF_A_PICTURE
        raise BrokenSampleError("wrong-size", cause)


def _boxes_fit(objects: Objects, stored: Size, upright: Size, turn: int, exif: Exif | None) -> list[Notice]:
    size = objects.size or (upright if exif == "apply" else stored)
    if size not in (stored, upright):
        sizes = f"{stored[1]:,} x {stored[0]:,}, and its labels say {size[1]:,} x {size[0]:,}"
        raise BrokenSampleError("wrong-size", f"is {sizes}")
    notices = []
    # YOLO's labels state no size, and its tools turn every picture upright.
    if (objects.size and stored != upright) or (objects.normalized and turn != 1):
        needed = "ignore" if objects.size == stored else "apply"
        reason = f"EXIF orientation {turn}: its boxes fit only with --exif {needed}"
        if exif not in (None, needed):
            raise BrokenSampleError("wrong-size", reason)
        notices.append(Notice("exif-boxes", reason))
    return notices + _overhangs(objects.in_pixels(*size), *size)


def _overhangs(boxes: tuple[Box, ...], height: int, width: int) -> list[Notice]:
    """Refuse a box outside the picture, and tell of one that overhangs it, as some datasets mean them to."""
    most = 0.0
    for _, left, top, box_width, box_height, *_ in boxes:
        right, bottom = left + box_width, top + box_height
        if max(left - width, top - height, -right, -bottom) > 0:
            corners = f"from {left:g}, {top:g} to {right:g}, {bottom:g}"
            raise BrokenSampleError("box-outside", f"is {width:,} x {height:,}, and has a box {corners}")
        most = max(most, -left, -top, right - width, bottom - height)
    if most > _ROUNDING_PIXELS:
        return [Notice("box-overhangs", f"a box overhangs it by {most:,.0f} pixels")]
    return []


def ignored_orientation(image: Image.Image, data: bytes) -> int:
    """Give the EXIF orientation that decoding ignores unless --exif apply is given. 1 means upright."""
    if image.format == "TIFF":
        return 1  # Pillow always turns these.
    if image.format == "PNG" and not any(sign in data for sign in _PNG_ORIENTATION_SIGNS):
        return 1  # Pillow would decode the picture again to look.
    return orientation(image)
