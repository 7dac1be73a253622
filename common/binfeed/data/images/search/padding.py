"""Finds the colour around a letterboxed picture, which the fits of geometry and values do not look at."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from binfeed.data.images.search.geometry import Probe
from binfeed.recipes.placement import padding_colour
from binfeed.recipes.recipe import LETTERBOX, ImageRecipe
from binfeed.recipes.tensor import TensorFormat


def find_padding(probes: Sequence[Probe], recipe: ImageRecipe, base: ImageRecipe) -> ImageRecipe:
    """Give `recipe` as a letterbox of the probes' colour, if it places them as one does.

    timm's border mode can do so too. It is kept only where `base` has it, and the colour is its own.
    """
    letterbox = _as_letterbox(probes, recipe)
    colour = _colour_around(probes, recipe) if letterbox else None
    if letterbox is None or colour is None:
        return recipe
    if recipe.crop_mode == base.crop_mode and colour == padding_colour(recipe):
        return recipe
    return replace(letterbox, pad_value=colour)


def _as_letterbox(probes: Sequence[Probe], recipe: ImageRecipe) -> ImageRecipe | None:
    if recipe.crop_mode == "letterbox":
        return recipe
    for rounding in ("floor", "round"):
        letterbox = replace(recipe, **LETTERBOX, resize_rounding=rounding)
        if all(probe.view(letterbox) == probe.view(recipe) for probe in probes):
            return letterbox
    return None


def _colour_around(probes: Sequence[Probe], recipe: ImageRecipe) -> tuple[int, ...] | None:
    """Give the RGB levels that come nearest to what lies around the pictures, or None if nothing does."""
    around = [np.empty((recipe.channels, 0))]
    for probe in probes:
        if view := probe.view(recipe):
            is_padding = np.ones(recipe.size, bool)
            is_padding[view.area] = False
            around.append(probe.planes[:, is_padding])
    if not (values := np.concatenate(around, axis=1)).size:
        return None
    tensor = TensorFormat(recipe)
    gaps = abs(tensor.table - np.median(values, axis=1, keepdims=True))[tensor.colours]
    # In int8, several levels give one value.
    own, grey = padding_colour(recipe), (int(gaps.sum(axis=0).argmin()),) * 3
    return min((own, grey, tuple(gaps.argmin(axis=1).tolist())), key=lambda rgb: gaps[range(3), rgb].sum())
