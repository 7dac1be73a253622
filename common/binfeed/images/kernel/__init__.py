"""Pillow's resize, the crop and the normalisation in one compiled call, with Pillow's bytes.

`resizer` calls the kernel, `machine_code` compiles and caches it, and `passes` and `vectors` are its source,
which alone imports numba. This module holds what the kernel and its caller agree on.
"""

import math
from typing import get_args

from binfeed.images.geometry import Axis
from binfeed.recipes.recipe import Interpolation

LANES = 32
"""Bytes in one vector."""
BLOCK = 16
"""The side of the square of bytes that is transposed at once."""
ARGUMENTS = 29
"""The kernel takes this many integers and addresses."""

FILTERS: tuple[str, ...] = get_args(Interpolation)
_RADII = {"nearest": 0.0, "box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0}
SUPPORT = tuple(_RADII[name] for name in FILTERS)

# The columns of a table of taps: the first source pixel, how many there are, then their weights.
START, COUNT, WEIGHTS = 0, 1, 2


def table_width(axis: Axis, filter_index: int) -> int:
    """Count the columns that the table of taps needs for this axis and filter."""
    return WEIGHTS + 1 + 2 * math.ceil(SUPPORT[filter_index] * max(1.0, axis.source / axis.resized))
