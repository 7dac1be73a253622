"""Finds a colour range that was mistaken on the way from YUV, which would pass for another mean and std."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import UsageError
from binfeed.data.images.search.geometry import Probe
from binfeed.data.images.search.values import grey_levels, pixels_and_values
from binfeed.recipes.catalog import BY_NAME
from binfeed.recipes.quantisation import Quantisation
from binfeed.recipes.recipe import ImageRecipe

ColourRange = Literal["limited", "stretched"]
"""Video's levels 16 to 235 were taken for 0 to 255, or the reverse."""

_LINES: dict[ColourRange | None, tuple[float, float]] = {
    None: (1, 0),
    "limited": (219 / 255, 16),
    "stretched": (255 / 219, -16 * 255 / 219),
}
# CLIP's mean and std are within a few levels of ImageNet's in the limited range, so they have to compete.
# Under much noise the range wins, as the likelier mistake, since it shrinks the noise too.
_CLIP = 255.0, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_USUAL = [*dict.fromkeys((each.scale, each.mean, each.std) for each in BY_NAME.values()), _CLIP]
_LUMA = np.array([0.299, 0.587, 0.114])
_POINTS = 20_000
_SPREAD_TOLERANCE = 0.04  # a mistaken range is off by 0.14 or more
_LEVEL_TOLERANCE = 3.0
_MOST_SCATTER = 0.25
_NO_ERROR = 0.1  # grey levels, which float16's rounding stays below


def in_range(levels: NDArray[Any], colour_range: ColourRange | None) -> NDArray[np.float64]:
    """Give what the mistake makes of grey levels, before rounding."""
    slope, black = _LINES[colour_range]
    return np.asarray(levels * float(slope) + black).clip(0, 255)


def find_colour_range(
    probes: Sequence[Probe], fitted: ImageRecipe, base: ImageRecipe
) -> tuple[ImageRecipe, ColourRange | None]:
    """Give a mistaken range and a recipe with a usual mean and std, if these fit. Otherwise keep `fitted`."""
    pixels, values = pixels_and_values(probes, fitted)
    step = max(1, pixels.shape[1] // _POINTS)
    pixels, values = pixels[:, ::step], values[:, ::step]

    def levels(recipe: ImageRecipe) -> NDArray[np.float64]:
        order = -1 if recipe.channel_order == "bgr" else 1
        return grey_levels(values[..., None], recipe)[::order, :, 0].clip(0, 255)

    def error(recipe: ImageRecipe, colour_range: ColourRange | None) -> float:
        return float(np.sqrt(np.square(levels(recipe) - in_range(pixels, colour_range)).mean()))

    likely = [
        (recipe, colour_range)
        for recipe, colour_range in product(_usual_recipes(fitted, base), _LINES)
        if _has_brightness(levels(recipe), in_range(pixels, colour_range))
    ]
    recipe, found = min(likely, key=lambda each: error(*each), default=(fitted, None))
    is_fitted_better = error(fitted, None) < _NO_ERROR < error(recipe, found)
    return (recipe, found) if found and not is_fitted_better else (fitted, None)


def _usual_recipes(fitted: ImageRecipe, base: ImageRecipe) -> list[ImageRecipe]:
    """List `fitted` with `base`'s normalisation, and then the usual ones, also in reverse."""
    recipes = [
        replace(fitted, scale=base.scale, mean=base.mean, std=base.std, quantisation=base.quantisation)
    ]
    if fitted.dtype.startswith("float"):
        for (scale, mean, std), way in product([(base.scale, base.mean, base.std), *_USUAL], (1, -1)):
            with suppress(UsageError):  # three means for a grey picture
                recipes.append(replace(fitted, scale=scale, mean=mean[::way], std=std[::way]))
    elif fitted.dtype == "int8":  # the pixels less 128
        unscaled = Quantisation(1, -128)
        recipes.append(replace(fitted, scale=1.0, mean=(0.0,) * 3, std=(1.0,) * 3, quantisation=unscaled))
    return recipes


def _has_brightness(theirs: NDArray[np.float64], expected: NDArray[np.float64]) -> bool:
    """Whether levels [channel, point] have the luma that is expected, which 4:2:0 chroma leaves alone."""
    if len(theirs) == 3:
        theirs, expected = _LUMA @ theirs, _LUMA @ expected
    # A wrong crop flattens a fitted line as the limited range does, but leaves the spread as it is.
    spread = expected.std()
    return bool(
        abs(theirs.std() - spread) < _SPREAD_TOLERANCE * spread
        and abs(theirs.mean() - expected.mean()) < _LEVEL_TOLERANCE
        and (theirs - expected).std() < _MOST_SCATTER * spread
    )
