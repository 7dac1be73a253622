"""Holds a set's recipe against a model's, where either comes from an OpenMMLab config."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.recipes.config_recipe import ConfigRecipe
from binfeed.recipes.image import ImageRecipe

Recipe = ImageRecipe | ConfigRecipe

PIXEL_TOLERANCE = 0.05  # grey levels: forgives rounded constants, and no real difference

_COLOUR_ORDERS = ("rgb", "bgr")
_NOT_GEOMETRY = ("Init", "Decode", "Normalize", "Collect", "ToTensor", "Inputs", "FormatShape")


class Difference(NamedTuple):
    what: str
    made: str
    expected: str


def pixel_differences(made: Recipe, expected: Recipe) -> list[Difference]:
    """In channel order and normalisation, which spoil the accuracy."""
    differences = []
    orders = [str(recipe.channel_order).lower() for recipe in (made, expected)]
    turned = set(orders) == set(_COLOUR_ORDERS)
    if turned:
        differences.append(Difference("channel order", orders[0].upper(), orders[1].upper()))
    has, wants = _mean_and_std(made), _mean_and_std(expected)
    if not _same_effect(has[:, ::-1] if turned else has, wants):
        differences.append(Difference("normalisation", _text(has), _text(wants)))
    return differences


def pipeline_note(made: Recipe, expected: Recipe) -> str | None:
    """A line if the two may sample, resize or crop differently."""
    if isinstance(made, ImageRecipe) or isinstance(expected, ImageRecipe):
        return (
            f"The set was made with the recipe {made.name} and the model's is {expected.name}. Their "
            "resizing and cropping are not compared, and may move the accuracy a little."
        )
    has, wants = _steps(made), _steps(expected)
    odd = [step.get("type") for step in (*has, *wants) if step not in has or step not in wants]
    if made.stored.get("generation") != expected.stored.get("generation"):
        odd.append("the version of mmaction2 that samples the frames")
    if not odd:
        return None
    return (
        f"The set's pipeline ({made.name}) differs from the model's ({expected.name}) in "
        f"{', '.join(map(str, dict.fromkeys(odd)))}, which may move the accuracy."
    )


def _steps(recipe: ConfigRecipe) -> list[dict[str, Any]]:
    steps = recipe.stored.get("pipeline") or ()
    return [step for step in steps if not str(step.get("type")).endswith(_NOT_GEOMETRY)]


def _mean_and_std(recipe: Recipe) -> NDArray[np.float64]:
    """[2, channels] on the 0 to 255 scale, in the tensor's order of channels."""
    if isinstance(recipe, ImageRecipe):
        values = np.array([recipe.mean, recipe.std], np.float64) * recipe.scale
        return values if recipe.channel_order == "rgb" else values[:, ::-1]
    return np.array(np.broadcast_arrays(recipe.mean or (0,), recipe.std or (1,)), np.float64)


def _same_effect(has: NDArray[np.float64], wants: NDArray[np.float64]) -> bool:
    # Stacked flow frames repeat their two values, and one value stands for every channel.
    channels = int(np.lcm(has.shape[1], wants.shape[1]))
    (mean, std), (its_mean, its_std) = (np.tile(each, channels // each.shape[1]) for each in (has, wants))
    black_and_white = np.array([[0], [255]])
    seen_as = (black_and_white - mean) / std * its_std + its_mean
    return bool((abs(seen_as - black_and_white) <= PIXEL_TOLERANCE).all())


def _text(values: NDArray[np.float64]) -> str:
    mean, std = (",".join(f"{value:g}" for value in row) for row in values)
    return f"mean {mean} and std {std}"
