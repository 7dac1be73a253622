"""The reference way to resize and crop: Pillow itself."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.errors import BrokenSampleError
from binfeed.recipes.geometry import Placement
from binfeed.recipes.image import Interpolation

_MAX_RESIZED_PIXELS = 400_000_000


def require_resizable(placement: Placement, library: str) -> None:
    """A library resizes all of a picture before it is cropped, and a very thin one becomes huge."""
    rows, columns = placement
    if rows.resized * columns.resized > _MAX_RESIZED_PIXELS:
        raise BrokenSampleError(
            "too-thin", f"too thin for {library}: it resizes to {columns.resized:,} x {rows.resized:,}"
        )


def resize_and_crop(
    pixels: NDArray[np.uint8], placement: Placement, interpolation: Interpolation
) -> NDArray[np.uint8]:
    """`pixels` [height, width, 1 or 3] to RGB [rows.kept, columns.kept, 3]."""
    rows, columns = placement
    require_resizable(placement, "Pillow alone")
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
    resized = picture.resize((columns.resized, rows.resized), Image.Resampling[interpolation.upper()])
    box = (columns.first, rows.first, columns.first + columns.kept, rows.first + rows.kept)
    return np.asarray(resized.crop(box))
