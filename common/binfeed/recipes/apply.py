"""Applies a recipe to decoded pixels with its own library, Pillow or torchvision. Faster paths equal this."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from binfeed.recipes.placement import Placement, require_resizable, resize_and_crop, to_resize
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
