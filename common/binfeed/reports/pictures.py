"""A set's tensors turned back into the pictures that they were made from."""

import random
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.text import tensor_type
from binfeed.recipes.recipe import IMPORTED, ConfigRecipe, ImageRecipe, Normalisation, Recipe, VideoRecipe
from binfeed.reports.contact_sheet import Picture

MOST_FRAMES = 8
NOT_FINITE_COLOUR = (255, 0, 255)

# mmaction2 puts all the frames of one crop before the next. These are the crops, and the centre one's place.
_CENTRE_CROPS = {"ThreeCrop": (3, 2), "TenCrop": (10, 8)}


def sample_axes(batch_set: BatchSet) -> str | None:
    """A letter for each axis of a sample, such as `CHW` or `VCTHW`, or None if the set does not tell."""
    rank = len(batch_set.sample_shape)
    # Where FormatShape leaves its first axis out, the layout has no letters but the format's last ones hold.
    formatted = str(batch_set.recipe.get("format")).partition("_")[0][-rank:]
    known = (axes for axes in (batch_set.layout[1:].upper(), formatted) if len(axes) == rank)
    return next((axes for axes in known if all(axes.count(letter) == 1 for letter in "CHW")), None)


def channel_names(batch_set: BatchSet) -> list[str]:
    """`R`, `G`, `B` in the tensor's order, `x0`, `y0`, `x1` ... for stacked flow, or else numbers."""
    axes = sample_axes(batch_set)
    if axes is None:
        return ["all"]
    count = batch_set.sample_shape[axes.index("C")]
    letters = _frame_channels(batch_set.parsed_recipe, count)
    if len(letters) == 1:
        return list(map(str, range(count)))
    frames = [""] if count == len(letters) else list(map(str, range(count // len(letters))))
    return [letter + frame for frame in frames for letter in letters]


def sample_pictures(batch_set: BatchSet, indices: Iterable[int]) -> list[Picture]:
    """The samples of these numbers with normalisation undone, as RGB [frames, height, width, 3].

    An image has one frame. A video has up to MOST_FRAMES, spread over its centre crop's. Flow is grey, with
    x above y. A pixel that is NaN or infinite gets NOT_FINITE_COLOUR.
    """
    axes = sample_axes(batch_set)
    if axes is None:
        tensor = tensor_type(batch_set.dtype, batch_set.sample_shape)
        raise BinfeedError(
            f"Cannot draw {batch_set.path}: its layout does not say which axes of {tensor} are a picture's. "
            "End the pipeline with FormatShape."
        )
    recipe = batch_set.parsed_recipe
    if is_imported := batch_set.recipe.get("name") == IMPORTED:
        recipe = ConfigRecipe(stored={}, channel_order="rgb")
    if recipe is None:
        raise BinfeedError(
            f"Cannot draw {batch_set.path}: its recipe is of an unknown kind, so its normalisation cannot be "
            "undone. Upgrade binfeed."
        )
    channel_count = batch_set.sample_shape[axes.index("C")]
    letters = _frame_channels(recipe, channel_count)
    applied = Normalisation((0.0,), (1.0,)) if batch_set.dtype == np.uint8 else recipe.normalisation
    mean, std = np.array(applied.for_channels(channel_count))[..., None, None]
    pictures = []
    for index in indices:
        file, row = divmod(index, batch_set.batch_size)
        planes = np.moveaxis(batch_set[file].data[row], [axes.index(axis) for axis in "CHW"], [-3, -2, -1])
        if isinstance(recipe, ImageRecipe) and recipe.quantisation:
            planes = recipe.quantisation.to_real(planes)
        if is_imported and batch_set.dtype != np.uint8:
            planes = stretched(planes)
        frame_grid = (*planes.shape[:-3], planes.shape[-3] // len(letters))
        frames = []
        for number in _shown_frames(recipe, int(np.prod(frame_grid))):
            *outer, stacked = np.unravel_index(number, frame_grid)
            channels = slice(stacked * len(letters), (stacked + 1) * len(letters))
            frames.append(_as_rgb(planes[tuple(outer)][channels] * std[channels] + mean[channels], letters))
        pictures.append(np.stack(frames))
    return pictures


def stretched(values: NDArray[Any]) -> NDArray[np.float64]:
    """Spread values whose normalisation is not known from 0 to 255."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return (values.astype(np.float64) - low) * (255 / (high - low or 1))


def _frame_channels(recipe: Recipe | None, channel_count: int) -> str:
    """A letter for each channel of one frame. Several frames may be stacked along the channels."""
    order = recipe.channel_order if recipe else None
    letters = {"rgb": "RGB", "bgr": "BGR", "flow": "xy"}.get(order or "", "L")
    return "L" if channel_count % len(letters) else letters


def _shown_frames(recipe: Recipe, count: int) -> list[int]:
    """Which of a sample's `count` frames to draw."""
    first = 0
    if isinstance(recipe, VideoRecipe):
        for step in reversed(recipe.pipeline):
            crops, centre = _CENTRE_CROPS.get(str(step.get("type")), (1, 0))
            if count % crops == 0:
                count //= crops
                first += centre * count
    return [first + round(place) for place in np.linspace(0, count - 1, min(count, MOST_FRAMES))]


def _as_rgb(planes: NDArray[Any], letters: str) -> Picture:
    if len(letters) == 3:
        pixels = np.stack([planes[letters.index(colour)] for colour in "RGB"], axis=-1)
    else:
        pixels = np.concatenate(planes)[..., None].repeat(3, axis=-1)
    pixels[~np.isfinite(pixels).all(axis=-1)] = NOT_FINITE_COLOUR
    return np.asarray(pixels.round().clip(0, 255), np.uint8)


def spread(total: int, count: int) -> list[int]:
    """An index from each of `count` equal stretches. A fixed stride could meet one class every time."""
    count = min(count, total)
    chance = random.Random(0)
    edges = [total * place // count for place in range(count + 1)]
    return [start + int(chance.random() * (end - start)) for start, end in pairwise(edges)]
