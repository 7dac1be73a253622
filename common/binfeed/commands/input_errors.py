"""Measures the error that each difference of compare-inputs causes, by making it in the set's own recipe."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.data.images.search.colour_range import ColourRange
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports.input_pictures import as_seen
from binfeed.reports.inputs import InputComparison, StepError
from binfeed.runtime.vendors.tensor_match import as_planes
from binfeed.runtime.vendors.tensor_turns import Turn

Make = Callable[[ImageRecipe, ColourRange | None], list[NDArray[Any]]]
"""Gives the tensors of the same few pictures by any recipe."""

_NORMALISATION = ("scale", "mean", "std")
_VALUES = ("dtype", "quantisation", *_NORMALISATION)
_GROUPS = (
    _VALUES,
    ("channel_order", "mean", "std", "pad_value"),
    ("library", "interpolation"),
    ("crop_mode", "crop", "crop_rounding", "resize_rounding", "pad_value", "pad_position"),
    ("crop_mode", "library", "interpolation"),
)
"""Steps that a recipe may be unable to take one at a time."""


def step_errors(found: InputComparison, make: Make) -> dict[str, StepError]:
    """Give the error of each step that differs: alone, or else with the fewest others that it needs."""
    base, recipe, steps, errors = found.base, found.recipe, found.steps, {}
    if not (base and recipe and steps):
        return {}
    ours = [as_seen(as_planes(tensor, base.layout), base, base) for tensor in make(base, None)]
    for step in steps:
        for together in _companies(step, base, recipe):
            with suppress(BinfeedError):  # no recipe has just these steps, or a picture is too thin
                changed = base.with_changes({each: getattr(recipe, each) for each in together})
                tensors = make(changed, found.colour_range if step == "colour_range" else None)
                theirs = [as_seen(_as_fed(each, step, changed, base), changed, base) for each in tensors]
                rms = float(np.sqrt(np.square(np.subtract(theirs, ours)).mean()))
                errors[step] = StepError(rms, [each for each in steps if each in together and each != step])
                break
    return errors


def _companies(step: str, base: ImageRecipe, recipe: ImageRecipe) -> list[tuple[str, ...]]:
    """List the fields of a recipe to change for a step, the fewest first."""
    if step == "colour_range" or step in Turn._fields:
        return [()]
    if step in _NORMALISATION and base.scale != recipe.scale:  # a mean and std mean nothing on another scale
        return [_NORMALISATION if base.quantisation == recipe.quantisation else _VALUES]
    return [(step,), *(group for group in _GROUPS if step in group)]


def _as_fed(tensor: NDArray[Any], step: str, recipe: ImageRecipe, base: ImageRecipe) -> NDArray[Any]:
    """Give the planes that a model for `base` gets, which takes the bytes to be in its own order."""
    if step in Turn._fields:  # each step of a turn is its own inverse
        tensor = Turn(**{step: True}).undo(tensor, recipe.layout)
    if step in ("layout", "transposed"):
        return as_planes(tensor.reshape(base.sample_shape), base.layout)
    return as_planes(tensor, recipe.layout)
