"""Applies a recipe to decoded pixels with its own library, Pillow or torchvision. Faster paths equal this."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.recipes.placement import Placement, first_crop, require_resizable
from binfeed.recipes.recipe import ImageRecipe, Interpolation
from binfeed.recipes.tensor import TensorFormat


def apply_recipe(
    recipe: ImageRecipe,
    tensor: TensorFormat,
    pixels: NDArray[np.uint8],
    placement: Placement,
    row: NDArray[Any],
) -> None:
    """Resize, crop and normalise grey or RGB `pixels` [height, width, 1 or 3] into `row`."""
    pixels = to_resize(recipe, pixels)
    if recipe.library == "torchvision":
        crop = _with_torchvision(pixels, placement, recipe.interpolation)
    else:
        crop = resize_and_crop(pixels, placement, cast(Interpolation, recipe.interpolation))
    tensor.store(crop, tensor.picture_area(row, placement))
    tensor.finish(row, placement)


def to_grey(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Turn RGB `pixels` into [height, width, 1], as Pillow's convert("L") does."""
    return pixels if pixels.shape[2] == 1 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]


def to_resize(recipe: ImageRecipe, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Give the part of `pixels` [height, width, ...] that is the source of their placement."""
    if recipe.crop_mode != "first":
        return pixels
    (top, rows), (left, columns) = first_crop(recipe, *pixels.shape[:2])
    return pixels[top : top + rows, left : left + columns].copy()


def resize_and_crop(
    pixels: NDArray[np.uint8], placement: Placement, interpolation: Interpolation
) -> NDArray[np.uint8]:
    """Resize and crop `pixels` [height, width, 1 or 3] with Pillow, to RGB [rows.kept, columns.kept, 3]."""
    rows, columns = placement
    require_resizable(placement, "Pillow alone")
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
    resized = picture.resize((columns.resized, rows.resized), Image.Resampling[interpolation.upper()])
    box = (columns.first, rows.first, columns.first + columns.kept, rows.first + rows.kept)
    return np.asarray(resized.crop(box))


def _with_torchvision(
    pixels: NDArray[np.uint8], placement: Placement, interpolation: str
) -> NDArray[np.uint8]:
    import torch
    from torchvision.transforms.v2 import InterpolationMode, functional

    require_resizable(placement, "torchvision")
    rows, columns = placement
    mode = InterpolationMode(interpolation.replace("nearest", "nearest-exact"))
    planes = torch.tensor(pixels).permute(2, 0, 1)
    resized = functional.resize(planes, [rows.resized, columns.resized], mode, antialias=True)
    crop = resized[:, rows.first :, columns.first :][:, : rows.kept, : columns.kept].expand(3, -1, -1)
    return np.asarray(crop.permute(1, 2, 0).numpy())
