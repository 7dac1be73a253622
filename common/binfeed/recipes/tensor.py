"""Stores 8-bit pixels as a recipe's tensor, and supplies the tuned path's buffers and test picture."""

import hashlib
import math
import threading
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from binfeed.core.errors import UsageError
from binfeed.recipes.placement import Placement, padding_colour
from binfeed.recipes.recipe import ImageRecipe

_LARGEST_KEPT_BYTES = 16 << 20


class TensorFormat:
    """A recipe's normalisation, channel order, layout and padding. Normalising is a lookup in a table."""

    def __init__(self, recipe: ImageRecipe) -> None:
        self._layout, self._repeats_edges = recipe.layout, recipe.crop_mode == "keep"
        self.colours = np.array([2, 1, 0] if recipe.channel_order == "bgr" else [0, 1, 2])
        """For each output channel, the RGB channel that it comes from."""
        self.table = np.ascontiguousarray(_normalised_levels(recipe)[self.colours])
        """[output channel, pixel value]"""
        self.formula = _formula(recipe, self.colours, self.table)
        """[output channel, 4] or None: the table as arithmetic, which vectorises where a lookup does not."""
        self._padding = self.table[np.arange(3), np.array(padding_colour(recipe))[self.colours]]

    def picture_area(self, row: NDArray[Any], placement: Placement) -> NDArray[Any]:
        """Pad `row` around the picture, and give the [3, height, width] view that the picture covers.

        A grey row's one plane stands for all three, since a grey picture gives each the same values.
        """
        planes = row if self._layout == "nchw" else row.transpose(2, 0, 1)
        if len(planes) == 1:
            planes = as_strided(planes, (3, *planes.shape[1:]), (0, *planes.strides[1:]))
        rows, columns = placement
        if planes.shape[1:] == (rows.kept, columns.kept):
            return planes
        (top, bottom), (left, right) = ((axis.offset, axis.offset + axis.kept) for axis in placement)
        for margin in (planes[:, :top], planes[:, bottom:], planes[..., :left], planes[..., right:]):
            margin[...] = self._padding[:, None, None]
        return planes[:, top:bottom, left:right]

    def finish(self, row: NDArray[Any], placement: Placement) -> None:
        """Pad a picture that was not resized with its own edges, since black would bleed into an output."""
        if self._repeats_edges:
            planes = row if self._layout == "nchw" else row.transpose(2, 0, 1)
            down, across = (
                np.arange(side).clip(axis.offset, axis.offset + axis.kept - 1)
                for axis, side in zip(placement, planes.shape[1:], strict=True)
            )
            planes[...] = planes.take(down, 1).take(across, 2)

    def store(self, pixels: NDArray[np.uint8], area: NDArray[Any]) -> None:
        """Normalise RGB `pixels` [height, width, 3] into `area` [3, height, width]."""
        for channel, colour in enumerate(self.colours):
            area[channel] = self.table[channel].take(pixels[..., colour])


def _normalised_levels(recipe: ImageRecipe) -> NDArray[Any]:
    """Build the table [RGB channel, pixel value], rounding at each step as ToTensor and Normalize do."""
    if recipe.dtype == "uint8":
        return np.tile(np.arange(256, dtype=np.uint8), (3, 1))
    number = np.dtype(recipe.arithmetic).type
    mean, std = (np.array(values, number)[:, None] for values in (recipe.mean, recipe.std))
    with np.errstate(all="ignore"):
        levels = (np.arange(256, dtype=number) / number(recipe.scale) - mean) / std
        quantisation = recipe.quantisation
        stored = quantisation.to_integers(levels, "int8") if quantisation else levels.astype(recipe.dtype)
    if not np.isfinite(stored).all():
        raise UsageError(f"With this scale, mean and std, pixels overflow {recipe.dtype}. Check the three.")
    return stored


def _formula(recipe: ImageRecipe, colours: NDArray[Any], table: NDArray[Any]) -> NDArray[np.float32] | None:
    """Find float32 numbers for which (pixel * high + pixel * low - mean) / std has the table's bytes.

    The two products stand for a slow division by the scale. `high` has so few bits that its own is exact.
    """
    fraction, exponent = math.frexp(1 / recipe.scale)
    coarse = math.ldexp(round(math.ldexp(fraction, 16)), exponent - 16)
    with np.errstate(all="ignore"):
        rows = [(coarse, 1 / recipe.scale - coarse, recipe.mean[c], recipe.std[c]) for c in colours]
        formula = np.array(rows, np.float32)
        pixels, (high, low, mean, std) = np.arange(256, dtype=np.float32), formula.T[..., None]
        levels = (pixels * high + pixels * low - mean) / std
    return formula if levels.tobytes() == table.tobytes() else None


class Scratch(threading.local):
    """A reusable buffer for each thread. A rare huge picture gets one of its own, which is not kept."""

    def __init__(self) -> None:
        self._kept: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._kept_address = 0
        self.address = 0
        """Where this thread's last buffer begins. numpy is slow to tell."""

    def take(self, size: int) -> NDArray[np.uint8]:
        """Give at least `size` bytes, valid until this thread's next call."""
        if size > _LARGEST_KEPT_BYTES:
            own: NDArray[np.uint8] = np.empty(size, np.uint8)
            self.address = own.ctypes.data
            return own
        if size > len(self._kept):
            self._kept = np.empty(min(2 * size, _LARGEST_KEPT_BYTES), np.uint8)
            self._kept_address = self._kept.ctypes.data
        self.address = self._kept_address
        return self._kept


def noise(height: int, width: int, colours: int) -> NDArray[np.uint8]:
    """Make a fixed random picture for self-checks, in which any change of arithmetic shows.

    It comes from a hash, because numpy.random is slow to import.
    """
    data = hashlib.shake_128(b"binfeed").digest(height * width * colours)
    return np.frombuffer(data, np.uint8).reshape(height, width, colours)
