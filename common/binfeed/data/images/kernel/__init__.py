"""Pillow's resize, the crop and the normalisation in one compiled call, with Pillow's bytes.

`resizer` calls the kernel, `machine_code` compiles and caches it, and `passes` and `vectors` are its source,
which alone imports numba. This module holds what the kernel and its caller agree on.
"""

from typing import get_args

from binfeed.recipes.recipe import Interpolation

LANES = 16
"""How many lines of a picture are resampled side by side."""
PAIR_BYTES = 3 * LANES * 4
"""The size of a pair: two neighbouring pixels of each line, as int16 [colour, LANES, 2]."""
CACHE_LINE = 64
ARGUMENTS = 24
"""The kernel takes the addresses of its three buffers, and of an array of this many integers."""

FILTERS: tuple[str, ...] = get_args(Interpolation)
_RADII = {"nearest": 0.0, "box": 0.5, "bilinear": 1.0, "hamming": 1.0, "bicubic": 2.0, "lanczos": 3.0}
SUPPORT = tuple(_RADII[name] for name in FILTERS)

# The int32 columns of a table of taps: the first pair that is read, how many are, then two for each pair.
# Those hold the high halves of its two weights, and the low halves.
START, COUNT, WEIGHTS = 0, 1, 2
