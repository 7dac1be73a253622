"""Draws someone's tensors beside a set's, as the set's model would see them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.text import printable
from binfeed.data.images.search.values import grey_levels
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports import contact_sheet
from binfeed.reports.inputs import InputComparison
from binfeed.reports.pictures import NOT_FINITE_COLOUR


class Pair(NamedTuple):
    """Our tensor, theirs, and the grey levels that the nearest recipe leaves: [channels, height, width]."""

    name: str
    ours: NDArray[Any]
    theirs: NDArray[Any]
    left: NDArray[Any]


def as_seen(planes: NDArray[Any], recipe: ImageRecipe, base: ImageRecipe) -> NDArray[np.float64]:
    """Give the grey levels that a model for `base` would see in `recipe`'s planes, at its own size."""
    is_alike = recipe.dtype == base.dtype or all(each.dtype.startswith("float") for each in (base, recipe))
    return _resampled(grey_levels(planes, base if is_alike else recipe), base.size)


def _resampled(planes: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    rows, columns = (np.arange(side) * planes.shape[axis] // side for axis, side in enumerate(size, 1))
    return planes[:, rows][:, :, columns]


def draw_inputs(found: InputComparison, pairs: Sequence[Pair], path: Path) -> None:
    """Draw each pair, its difference, and what is left of that after the nearest recipe."""
    base, recipe = found.base, found.recipe
    assert base
    assert recipe
    pictures, captions = [], []
    for pair in pairs:
        ours, theirs = grey_levels(pair.ours, base), as_seen(pair.theirs, recipe, base)
        gaps = abs(theirs - ours), _resampled(pair.left, base.size)
        largest = [float(gap[np.isfinite(gap)].max(initial=0)) for gap in (gaps[0], pair.left)]
        frames = [
            ours,
            theirs,
            *(gap * (255 / max(most, 1)) for gap, most in zip(gaps, largest, strict=True)),
        ]
        shown = np.stack([np.broadcast_to(each, (3, *base.size)) for each in frames]).transpose(0, 2, 3, 1)
        shown = shown[..., :: -1 if base.channel_order == "bgr" else 1]
        shown[~np.isfinite(shown).all(axis=-1)] = NOT_FINITE_COLOUR
        pictures.append(shown.round().clip(0, 255).astype(np.uint8))
        captions.append(
            f"{printable(pair.name)}\nthe set's | theirs | difference, up to {largest[0]:.3g} grey levels | "
            f"after the nearest recipe, {largest[1]:.3g}"
        )
    title = f"{found.agreement.tensors.folder} against {found.batch_set.path}, as its model would see them"
    contact_sheet.draw(pictures, captions, path, title=title)
