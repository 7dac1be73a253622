"""From 8-bit pixels to a recipe's tensor: normalisation as a table, channel order and layout."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import UsageError
from binfeed.images.geometry import Placement, padding_colour
from binfeed.recipes.recipe import ImageRecipe

_LARGEST_KEPT_BYTES = 16 << 20


class Scratch(threading.local):
    """One buffer for each thread. A rare huge picture gets its own, which is not kept."""

    def __init__(self) -> None:
        self._kept: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        """`size` bytes, valid until this thread's next call."""
        if size > _LARGEST_KEPT_BYTES:
            return np.empty(size, np.uint8)
        if size > len(self._kept):
            self._kept = np.empty(min(2 * size, _LARGEST_KEPT_BYTES), np.uint8)
        return self._kept[:size]


class TensorFormat:
    def __init__(self, recipe: ImageRecipe) -> None:
        self._layout = recipe.layout
        self.colours = np.array([0, 1, 2] if recipe.channel_order == "rgb" else [2, 1, 0])
        """For each output channel, the RGB channel that it comes from."""
        self.table = np.ascontiguousarray(_normalised_levels(recipe)[self.colours])
        """[output channel, pixel value]"""
        self._padding = self.table[np.arange(3), np.array(padding_colour(recipe))[self.colours]]

    def picture_area(self, row: NDArray[Any], placement: Placement) -> NDArray[Any]:
        """The [3, height, width] view of `row` that the picture covers. Pads whatever is around it."""
        planes = row if self._layout == "nchw" else row.transpose(2, 0, 1)
        rows, columns = placement
        if planes.shape[1:] == (rows.kept, columns.kept):
            return planes
        planes[...] = self._padding[:, None, None]
        return planes[:, rows.offset :, columns.offset :][:, : rows.kept, : columns.kept]

    def store(self, pixels: NDArray[np.uint8], area: NDArray[Any]) -> None:
        """Normalise RGB `pixels` [height, width, 3] into `area` [3, height, width]."""
        for channel, colour in enumerate(self.colours):
            area[channel] = self.table[channel].take(pixels[..., colour])


def _normalised_levels(recipe: ImageRecipe) -> NDArray[Any]:
    """[RGB channel, pixel value], rounded at each step, as by torchvision's ToTensor and Normalize."""
    if recipe.dtype == "uint8":
        return np.tile(np.arange(256, dtype=np.uint8), (3, 1))
    number = np.dtype(recipe.arithmetic).type
    mean, std = (np.array(values, number)[:, None] for values in (recipe.mean, recipe.std))
    with np.errstate(all="ignore"):
        levels = (np.arange(256, dtype=number) / number(recipe.scale) - mean) / std
        stored: NDArray[Any] = levels.astype(recipe.dtype)
    if not np.isfinite(stored).all():
        raise UsageError(f"With this scale, mean and std, pixels overflow {recipe.dtype}. Check the three.")
    return stored
