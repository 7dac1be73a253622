"""Finds how pictures were resized and cropped, by correlation, which ignores how they were normalised.

Every crop is ranked on a sparse grid of points. The best are then really resized, with every filter.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError, UsageError
from binfeed.data.images.decode import decode, open_image, orientation
from binfeed.data.images.file import Store, read_source
from binfeed.data.images.source import image_producer
from binfeed.recipes.placement import Axis, Placement, Window, first_crop, place
from binfeed.recipes.recipe import (
    LETTERBOX,
    CropMode,
    CropRounding,
    Exif,
    Filter,
    ImageRecipe,
    Library,
    PadPosition,
    ResizeRounding,
    steps_of_mode,
)

_STEPS = (
    *("crop_mode", "crop", "crop_rounding", "resize_rounding", "pad_position"),
    *("exif", "library", "interpolation"),
)

_CROP_RANGE = (0.5, 1.15)
_GRID_POINTS, _COARSE_STEPS = 40, 40
_BEST_CROPS, _NEAR_PIXELS, _PLACINGS_TRIED = 3, 2, 30
_NO_ERROR = 1e-3  # of the values' deviation, which float16's rounding stays below
_TIE = 1e-6


class View(NamedTuple):
    """All that decides which part of a picture a recipe takes."""

    exif: Exif
    window: tuple[Window, Window]
    placement: Placement

    @property
    def area(self) -> tuple[slice, ...]:
        """The rows and columns of the tensor that are not padding."""
        return tuple(slice(axis.offset, axis.offset + axis.kept) for axis in self.placement)


class Picture:
    """A sample's pixels, [height, width, 3], with its EXIF orientation ignored and applied."""

    def __init__(self, store: Store, record: Record) -> None:
        self.store, self.record = store, record
        data = read_source(store, record)
        self.is_turned = orientation(open_image(data)) != 1
        stored = _rgb(decode(data, "ignore"))
        self.pixels = {"ignore": stored, "apply": _rgb(decode(data, "apply")) if self.is_turned else stored}


def _rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


@dataclass(frozen=True, eq=False)
class Probe:
    """A picture, and the tensor [channels, height, width] that an unknown recipe made of it."""

    picture: Picture
    planes: NDArray[Any]

    @cached_property
    def _green(self) -> NDArray[np.float64]:
        """The middle plane, which is green in both orders of the colours."""
        return np.asarray(self.planes[len(self.planes) // 2], np.float64)

    @cached_property
    def _small(self) -> dict[str, NDArray[np.float32]]:
        """The picture's green, shrunk to about the tensor's detail, so that sampling it does not alias."""
        small = {}
        for exif, pixels in self.picture.pixels.items():
            share = min(1.0, 1.2 * max(self._green.shape) / min(pixels.shape[:2]))
            size = (max(1, round(pixels.shape[1] * share)), max(1, round(pixels.shape[0] * share)))
            green = Image.fromarray(pixels[..., 1]).resize(size, Image.Resampling.BILINEAR)
            small[exif] = np.asarray(green, np.float32)
        return small

    @cached_property
    def _errors(self) -> dict[tuple[object, ...], float]:
        return {}

    def view(self, recipe: ImageRecipe) -> View | None:
        """Give the recipe's view of the picture, or None if that is too thin for it."""
        exif = recipe.exif if self.picture.is_turned else "ignore"
        sides = self.picture.pixels[exif].shape[:2]
        try:
            return View(exif, first_crop(recipe, *sides), place(recipe, *sides))
        except BrokenSampleError:
            return None

    def rough_error(self, view: View | None) -> float:
        """Estimate `error` for any filter, from a grid of points."""
        if view is None:
            return 1.0
        if view not in self._errors:
            small, sides = self._small[view.exif], self.picture.pixels[view.exif].shape
            grids = map(_grid, view.placement, view.window, sides, small.shape)
            (rows, above, below, down), (columns, left, right, across) = grids
            lines = small[above] + (small[below] - small[above]) * down[:, None]
            ours = lines[:, left] + (lines[:, right] - lines[:, left]) * across
            self._errors[view] = _unexplained(ours, self._green[rows, columns])
        return self._errors[view]

    def error(self, recipe: ImageRecipe) -> float:
        """Give the share of the tensor's deviation that no line through the recipe's pixels explains."""
        if (view := self.view(recipe)) is None:
            return 1.0
        if (
            key := (view, recipe.library, recipe.interpolation, recipe.crop_mode == "blob")
        ) not in self._errors:
            levels = np.empty(self.planes.shape, np.uint8)
            try:
                producer = image_producer(self.picture.store, pixels_recipe(recipe), tuned=False)
                producer.store(self.picture.pixels[view.exif], levels)
            except BrokenSampleError:
                return 1.0
            ours, theirs = levels[len(levels) // 2][view.area], self._green[view.area]
            if self.planes.dtype == np.int8 and (unsaturated := abs(theirs + 0.5) < 127).any():
                ours, theirs = ours[unsaturated], theirs[unsaturated]
            self._errors[key] = _unexplained(ours, theirs)
        return self._errors[key]


def pixels_recipe(recipe: ImageRecipe) -> ImageRecipe:
    """Keep the recipe's geometry, and make it give plain pixels [RGB or grey, height, width]."""
    order: Any = "grey" if recipe.channels == 1 else "rgb"
    return replace(recipe, dtype="uint8", quantisation=None, layout="nchw", channel_order=order)


@lru_cache(1024)
def _grid(
    axis: Axis, window: Window, side: int, small: int
) -> tuple[slice, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Give some points of the tensor, the two pixels around each, and the second one's weight.

    The pixels are those of a copy in which the picture's `side` is shrunk to `small`.
    """
    step = max(1, axis.kept // _GRID_POINTS)
    centres = (np.arange(0, axis.kept, step) + (axis.first + 0.5)) * (
        axis.source / axis.resized
    ) + window.first
    places = np.minimum(np.maximum(centres * (small / side) - 0.5, 0), small - 1)
    before = places.astype(np.intp)
    points = slice(axis.offset, axis.offset + axis.kept, step)
    return points, before, np.minimum(before + 1, small - 1), (places - before).astype(np.float32)


def _unexplained(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """Give the root of 1 - r squared."""
    x, y = ours.ravel().astype(np.float64), theirs.ravel() - theirs.flat[0]
    x -= x.sum() / len(x)
    y -= y.sum() / len(y)
    xx, yy = float(x @ x), float(y @ y)
    if not (xx and yy):
        return 1.0 if xx or yy else 0.0
    return math.sqrt(max(0.0, 1 - float(x @ y) ** 2 / (xx * yy)))


def least_rough_error(probe: Probe, base: ImageRecipe, enough: float) -> float:
    """Tell how well the picture's best crop explains the tensor, or `base`'s if that is good `enough`."""
    if (error := probe.rough_error(probe.view(base))) < enough:
        return error
    side = max(base.size)
    step = max(1, side // _COARSE_STEPS)
    crops = (
        each for each in _crops(base, probe.picture.is_turned) if not (int(side / each.crop) - side) % step
    )
    return min(error, *(probe.rough_error(probe.view(recipe)) for recipe in crops))


def find_geometry(probes: Sequence[Probe], base: ImageRecipe, libraries: Sequence[Library]) -> ImageRecipe:
    """Give the recipe whose pixels fit the probes best. Of equals, it is the one most like `base`."""
    best, least = base, math.inf
    for placing in _likely_placings(probes, base):
        for recipe in _variants(placing, {"library": libraries, "interpolation": get_args(Filter)}):
            total = 0.0
            for probe in probes:
                if (total := total + probe.error(recipe)) > least + _TIE:
                    break
            else:
                if total < least - _TIE or _changes(recipe, base) < _changes(best, base):
                    best, least = recipe, total
                    # The worst goes first, so that a wrong recipe is given up after the next.
                    probes = sorted(probes, key=lambda probe: -probe.error(best))
        if probes[0].error(best) < _NO_ERROR:
            break
    return best


def _changes(recipe: ImageRecipe, base: ImageRecipe) -> int:
    return sum(getattr(recipe, step) != getattr(base, step) for step in _STEPS)


def _likely_placings(probes: Sequence[Probe], base: ImageRecipe) -> Iterator[ImageRecipe]:
    """Yield `base`, the best crops and their neighbours with each rounding, and last blobFromImage's."""

    def ranked(recipes: Iterable[ImageRecipe]) -> list[ImageRecipe]:
        by_views: dict[tuple[Any, ...], ImageRecipe] = {}
        for recipe in sorted(recipes, key=lambda recipe: _changes(recipe, base)):
            by_views.setdefault(tuple(probe.view(recipe) for probe in probes), recipe)
        return [
            by_views[views]
            for views in sorted(by_views, key=lambda views: sum(map(Probe.rough_error, probes, views)))
        ]

    yield base
    crops = _crops(base, any(probe.picture.is_turned for probe in probes))
    side, best = max(base.size), [base, *ranked(crops)[:_BEST_CROPS]]
    near = [
        recipe
        for recipe in crops
        if any(
            recipe.crop_mode == each.crop_mode
            and abs(side // recipe.crop - side // each.crop) <= _NEAR_PIXELS
            for each in best
        )
    ]
    roundings = {"crop_rounding": get_args(CropRounding), "resize_rounding": get_args(ResizeRounding)}
    yield from ranked(each for recipe in near for each in _variants(recipe, roundings))[:_PLACINGS_TRIED]
    yield from _variants(replace(base, **steps_of_mode("blob")), {"exif": get_args(Exif)})


def _variants(recipe: ImageRecipe, choices: Mapping[str, Iterable[Any]]) -> Iterator[ImageRecipe]:
    """Yield the recipe with each combination of the fields' choices that goes together."""
    for values in product(*choices.values()):
        with suppress(UsageError):
            yield replace(recipe, **dict(zip(choices, values, strict=True)))


@cache
def _crops(base: ImageRecipe, is_turned: bool) -> list[ImageRecipe]:
    """List `base` with each crop share and mode, each letterbox, and each EXIF rule if that matters."""
    side = max(base.size)
    sides = range(math.ceil(side / _CROP_RANGE[1]), int(side / _CROP_RANGE[0]) + 1)
    shares = {resized: _crop_for(side, resized) for resized in sides} | {int(side / base.crop): base.crop}
    exif = {"exif": get_args(Exif) if is_turned else [base.exif]}
    crops = {
        "crop_mode": [mode for mode in get_args(CropMode) if mode not in ("letterbox", "keep", "blob")],
        "crop": shares.values(),
    }
    letterboxes = {"pad_position": get_args(PadPosition), "resize_rounding": get_args(ResizeRounding)}
    unpadded = replace(base, crop_mode="center", resize_rounding="floor", pad_value=None, pad_position=None)
    padded = base if base.crop_mode == "letterbox" else replace(base, **LETTERBOX)
    kept = replace(unpadded, crop_mode="keep", crop=1.0)
    return [
        *_variants(unpadded, crops | exif),
        *_variants(padded, letterboxes | exif),
        *_variants(kept, exif),
    ]


def _crop_for(side: int, resized: int) -> float:
    """Give the shortest share that resizes to `resized`, by timm's arithmetic and by MLPerf's."""
    shares = (side * 10**digits // resized / 10**digits for digits in range(1, 9))
    fitting = (
        crop for crop in shares if int(side / crop) == resized == int(100.0 * side / round(100 * crop, 10))
    )
    return next(fitting, round(side / (resized + 0.25), 6))
