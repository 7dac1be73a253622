"""Checks an image file by the rules that preprocessing decodes it with, and notes what is surprising."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import ExifTags, Image

from binfeed.batches.format import Record, new_checksum
from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.decode import decoded_size, open_image
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.fit import check_fit, ignored_orientation
from binfeed.data.images.loss import Inspect
from binfeed.data.labels.tree import IMAGE_FORMATS
from binfeed.data.sources.source import CheckResult, Notice

TINY_BELOW = 28
"""Pixels a side. MNIST's digits are the smallest pictures that people mean to use."""

_NAMED_FORMATS = {suffix: name for name, suffixes in IMAGE_FORMATS.items() for suffix in suffixes}
_PNG_DEPTH_AT = 24


@dataclass(frozen=True)
class ImageChecker:
    """Checks the image files in `store` for verify-dataset."""

    store: Store
    inspect: Inspect | None = None

    def check(self, record: Record) -> CheckResult:
        data = read_source(self.store, record)
        height, width = decoded_size(data, "ignore", self.inspect)
        notices = list(_header_notices(record.source, data))
        if min(height, width) < TINY_BELOW:
            notices.append(Notice("tiny", f"tiny: {width:,} x {height:,}"))
        notices += check_fit(record.label, data)
        return CheckResult(new_checksum(data).digest(), notices)


def _header_notices(source: str, data: bytes) -> Iterator[Notice]:
    try:
        image = open_image(data)
    except BrokenSampleError:
        yield Notice("odd-metadata", "Pillow, and so timm, cannot read its metadata; the picture is whole")
        return
    content = "JPEG" if image.format == "MPO" else image.format  # a phone's JPEG with a second picture
    suffix = os.path.splitext(source)[1]
    if _NAMED_FORMATS.get(suffix.lower(), content) != content:
        yield Notice("misnamed", f"{content} data named {suffix}")
    if image.mode == "CMYK":
        yield Notice("cmyk", "CMYK: converted to RGB")
    if (bits := _bit_depth(image, data)) > 8:
        fate = "values above 255 become white" if image.mode[0] in "IF" else "reduced to 8 bits"
        yield Notice("16-bit", f"{bits}-bit: {fate}")
    if (turn := ignored_orientation(image, data)) != 1:
        yield Notice("exif-rotation", f"EXIF orientation {turn}: upright only with --exif apply")


def _bit_depth(image: Image.Image, data: bytes) -> int:
    """Count the bits of a channel in the file. Pillow's mode hides them for colour pictures."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT]
    if image.format == "TIFF":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 1)
        return int(bits[0] if isinstance(bits, tuple) else bits)
    return {"I": 16, "F": 32}.get(image.mode[0], 8)
