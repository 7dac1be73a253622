"""Works out how a recipe resizes, crops and pads a picture. It touches no pixels."""

import math
from collections.abc import Callable
from typing import NamedTuple

from binfeed.core.errors import BrokenSampleError
from binfeed.core.sample import Geometry
from binfeed.recipes.recipe import ImageRecipe

KEPT_SIZES = 4096
"""For how many sizes of picture the geometry is remembered."""

_MAX_RESIZED_PIXELS = 400_000_000
_ROUNDINGS: dict[str, Callable[[float], int]] = {"floor": math.floor, "round": round, "ceil": math.ceil}


class Axis(NamedTuple):
    """The resize and crop along one axis.

    `source` pixels are resized to `resized`. Of those, `kept` from `first` on go to `offset` in the output.
    """

    source: int
    resized: int
    first: int
    kept: int
    offset: int


class Placement(NamedTuple):
    """The resize and crop of one picture, along both axes."""

    rows: Axis
    columns: Axis


class Window(NamedTuple):
    """The pixels along one axis of a picture that are resized."""

    first: int
    length: int


def first_crop(recipe: ImageRecipe, height: int, width: int) -> tuple[Window, Window]:
    """Give the rows and columns to resize, which are all unless the recipe crops first."""
    if recipe.crop_mode != "first":
        return Window(0, height), Window(0, width)
    rounding, (high, wide) = _ROUNDINGS[recipe.crop_rounding], recipe.size
    rows = max(1, int(min(height, width * high / wide) * recipe.crop))
    columns = max(1, int(min(width, height * wide / high) * recipe.crop))
    return Window(rounding((height - rows) / 2), rows), Window(rounding((width - columns) / 2), columns)


def place(recipe: ImageRecipe, height: int, width: int) -> Placement:
    """Work out the resize and crop for a picture of this size, rounding as the recipe's library does."""
    if recipe.crop_mode == "first":
        sides = zip(first_crop(recipe, height, width), recipe.size, strict=True)
        return Placement(*(Axis(window.length, side, first=0, kept=side, offset=0) for window, side in sides))
    if recipe.crop_mode == "letterbox":
        return _letterbox(recipe, height, width)
    if recipe.crop_mode == "keep":
        sizes = zip((height, width), recipe.size, strict=True)
        return Placement(*(_centred(own, own, side, _ROUNDINGS[recipe.crop_rounding]) for own, side in sizes))
    as_mlperf = recipe.library == "opencv" and recipe.crop_mode == "center" and recipe.crop <= 1
    resized_height, resized_width = (_mlperf_size if as_mlperf else _resized_size)(recipe, height, width)
    if recipe.resize_rounding != "floor":
        resized_height, resized_width = _rounded_size(recipe, height, width)
    if resized_height < 1 or resized_width < 1:
        raise BrokenSampleError(
            "too-thin", f"too thin for this recipe: {width} x {height} resizes to nothing"
        )
    rounding = _ROUNDINGS[recipe.crop_rounding]
    return Placement(
        _centred(height, resized_height, recipe.size[0], rounding),
        _centred(width, resized_width, recipe.size[1], rounding),
    )


def geometry_of(recipe: ImageRecipe, placement: Placement, height: int, width: int) -> Geometry:
    """Say where the whole of a picture of this size lies in its tensor, which has it by `placement`."""
    windows = first_crop(recipe, height, width)
    scales = [axis.resized / axis.source for axis in placement]
    top, left = (
        axis.offset - axis.first - window.first * scale
        for axis, window, scale in zip(placement, windows, scales, strict=True)
    )
    return Geometry(
        height, width, *(round(each, 4) for each in (top, left, height * scales[0], width * scales[1]))
    )


def padding_colour(recipe: ImageRecipe) -> tuple[int, ...]:
    """Give the RGB pixel around a picture that does not fill the output."""
    if recipe.crop_mode != "border":
        return recipe.pad_value or (0, 0, 0)
    return tuple(max(0, round(recipe.scale * mean)) for mean in recipe.mean)


def require_resizable(placement: Placement, library: str) -> None:
    """Refuse a picture so thin that `library`, which resizes before it crops, would make it huge."""
    rows, columns = placement
    if rows.resized * columns.resized > _MAX_RESIZED_PIXELS:
        raise BrokenSampleError(
            "too-thin", f"too thin for {library}: it resizes to {columns.resized:,} x {rows.resized:,}"
        )


def _letterbox(recipe: ImageRecipe, height: int, width: int) -> Placement:
    """Fit the whole picture into the tensor. Centred, an odd pixel of padding goes below or right."""
    high, wide = recipe.size
    if recipe.resize_rounding == "floor":
        sides = height * wide // width, width * high // height
    else:  # by a float factor, as Ultralytics and YOLOX do, so `factor` can lose a pixel of the long side
        factor = min(high / height, wide / width)
        rounding = _ROUNDINGS.get(recipe.resize_rounding, math.floor)
        sides = rounding(height * factor), rounding(width * factor)
    axes = []
    for source, side, output in zip((height, width), sides, recipe.size, strict=True):
        resized = min(max(side, 1), output)
        offset = (output - resized) // 2 if recipe.pad_position == "center" else 0
        axes.append(Axis(source, resized, first=0, kept=resized, offset=offset))
    return Placement(*axes)


def _mlperf_size(recipe: ImageRecipe, height: int, width: int) -> tuple[int, int]:
    """Size a picture as MLPerf and CK do, from a percentage."""
    percent = round(100 * recipe.crop, 10)
    rows, columns = (int(100.0 * side / percent) for side in recipe.size)
    return (int(rows * height / width), columns) if height > width else (rows, int(columns * width / height))


def _rounded_size(recipe: ImageRecipe, height: int, width: int) -> tuple[int, int]:
    """Size a picture as hand-written code does. With a float factor, the short side can lose a pixel."""
    rows, columns = (math.floor(side / recipe.crop) for side in recipe.size)
    target, side = (rows, height) if rows * width >= columns * height else (columns, width)
    if recipe.resize_rounding == "factor":
        return int(height * (target / side)), int(width * (target / side))
    rounding = _ROUNDINGS[recipe.resize_rounding]
    return rounding(height * target / side), rounding(width * target / side)


def _resized_size(recipe: ImageRecipe, height: int, width: int) -> tuple[int, int]:
    # Each rounding here is timm's own. Any other changes the bytes of many photos.
    target_height, target_width = (math.floor(side / recipe.crop) for side in recipe.size)
    if recipe.crop_mode == "squash":
        return target_height, target_width
    if recipe.crop_mode == "center" and target_height == target_width:
        long_side = int(target_height * max(height, width) / min(height, width))
        return (long_side, target_width) if width <= height else (target_height, long_side)
    ratios = (height / target_height, width / target_width)
    ratio = max(ratios) if recipe.crop_mode == "border" else min(ratios)
    return round(height / ratio), round(width / ratio)


def _centred(source: int, resized: int, output: int, rounding: Callable[[float], int]) -> Axis:
    if resized < output:
        return Axis(source, resized, first=0, kept=resized, offset=(output - resized) // 2)
    return Axis(source, resized, first=rounding((resized - output) / 2.0), kept=output, offset=0)
