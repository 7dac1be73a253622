"""Recipes by name: the built-in ones, and any timm model's."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.extras import require_extra
from binfeed.recipes.recipe import CUSTOM, LETTERBOX, ImageRecipe

TIMM_PREFIX = "timm:"
TORCHVISION_PREFIX = "torchvision:"

BUILT_IN = {
    recipe.name: recipe
    for recipe in (
        ImageRecipe(name="volo", model="volo_d1_224.sail_in1k", crop=0.96),
        ImageRecipe(name="resnet50", model="resnet50.a1_in1k", crop=0.95),
        ImageRecipe(name="resnet18", model="resnet18.a1_in1k", crop=0.95),
    )
}
"""The recipes of timm models that can be used without timm installed."""

_MLPERF_RESNET = ImageRecipe(
    name="mlperf-resnet50",
    library="opencv",
    crop_rounding="floor",
    interpolation="area",
    scale=1.0,
    mean=(123.68, 116.78, 103.94),
    std=(1.0, 1.0, 1.0),
    exif="apply",
)

# The deviation is not the pixels' own (0.247, ...), but the one that mmpretrain trains with.
_CIFAR_10 = ImageRecipe(
    name="cifar10", size=(32, 32), crop=1.0, mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010)
)

_YOLO = ImageRecipe(
    name="yolo",
    size=(640, 640),
    library="opencv",
    interpolation="bilinear",
    resize_rounding="round",
    mean=(0.0, 0.0, 0.0),
    std=(1.0, 1.0, 1.0),
    exif="apply",
    **LETTERBOX,
)
_YOLOX = replace(
    _YOLO, name="yolox", resize_rounding="factor", pad_position="top-left", scale=1.0, channel_order="bgr"
)

BY_NAME = BUILT_IN | {
    recipe.name: recipe
    for recipe in (
        _MLPERF_RESNET,
        # CK subtracts a Python list, which NumPy does in float64. The last bits differ from MLPerf's.
        replace(_MLPERF_RESNET, name="ck-resnet", arithmetic="float64"),
        replace(_MLPERF_RESNET, name="ck-mobilenet", interpolation="bilinear", scale=127.5, mean=(1.0,) * 3),
        _CIFAR_10,
        replace(_CIFAR_10, name="cifar100", mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
        _YOLO,
        _YOLOX,
        ImageRecipe(name="plain", crop=1.0, crop_mode="keep", mean=(0.0,) * 3, std=(1.0,) * 3),
        ImageRecipe(name=CUSTOM),
    )
}

_STEPS = [each.name for each in fields(ImageRecipe) if each.name not in ("name", "model", "changed")]
MODEL_STEPS = frozenset(_STEPS) - {"layout", "dtype", "quantisation", "exif"}
"""The steps that a model's weights decide. The others may change, and leave a recipe right for its model."""


def named_for_its_steps(recipe: ImageRecipe) -> ImageRecipe:
    """Give the recipe as a set records it: as `custom`, once its steps are no longer those of its name.

    It keeps a model that was chosen, for a bench that names none. ResNet-50 may be there only by default.
    """
    deciding = MODEL_STEPS - {"size"} if recipe.takes_any_size else MODEL_STEPS
    if deciding.isdisjoint(recipe.changed):
        return recipe
    custom = BY_NAME[CUSTOM].with_changes({step: getattr(recipe, step) for step in _STEPS})
    return custom if recipe.name == "resnet50" else replace(custom, model=recipe.model)


def find_recipe(name: str) -> ImageRecipe:
    """Give the recipe that --recipe names: a built-in one, or `timm:MODEL`."""
    if name in BY_NAME:
        return BY_NAME[name]
    if name.startswith(TIMM_PREFIX):
        return timm_recipe(name.removeprefix(TIMM_PREFIX))
    raise UsageError(
        f"There is no recipe {name!r}. Use {', '.join(BY_NAME)}, "
        "or a model's: timm:NAME, torchvision:NAME or hf:REPO."
    )


def cifar_recipe_name(dataset: str) -> str:
    """Name the default recipe of "CIFAR-10" or "CIFAR-100"."""
    return "cifar100" if dataset == "CIFAR-100" else "cifar10"


def timm_recipe(model: str) -> ImageRecipe:
    """Give a timm model's recipe, whose `model` is the full name with the tag of the weights.

    It needs no download, and no torch where the recipe is built in.
    """
    for recipe in BUILT_IN.values():
        if recipe.model and model in (recipe.model, recipe.model.partition(".")[0]):
            return recipe
    require_extra("timm", f"The timm model {model}")
    import timm

    try:
        config = timm.models.get_pretrained_cfg(model)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None and not (timm.is_model(model) and "." not in model):
        names = [*timm.list_models(), *timm.list_pretrained()]
        close = difflib.get_close_matches(model, names, n=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "timm.list_pretrained() lists them."
        import torchvision

        if model.partition(".")[0] in torchvision.models.list_models():
            hint = f"torchvision has: name it {TORCHVISION_PREFIX}{model}."
        raise BinfeedError(f"timm has no model {model!r}. {hint}")
    if config is None:
        return recipe_from_timm_config(model, timm.models.PretrainedCfg().to_dict())
    full_name = f"{config.architecture}.{config.tag}" if config.tag else model
    return recipe_from_timm_config(full_name, config.to_dict())


def recipe_from_timm_config(model: str, pretrained_config: Mapping[str, Any]) -> ImageRecipe:
    """Build a recipe from a timm `pretrained_cfg`, with timm's defaults for what that leaves out."""
    import timm.data

    config = timm.data.resolve_data_config(pretrained_cfg=dict(pretrained_config))
    channels, height, width = config["input_size"]
    if channels not in (1, 3):
        raise BinfeedError(
            f"{model} takes {channels} channels, and recipes make 1 or 3. Choose another model."
        )
    mean, std = (tuple(map(float, config[name])) for name in ("mean", "std"))
    if channels == 1:
        mean, std = ((sum(values) / len(values),) * 3 for values in (mean, std))  # as timm's loader does
    return ImageRecipe(
        name=TIMM_PREFIX + model,
        model=model,
        size=(height, width),
        crop=float(config["crop_pct"]),
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
        mean=mean,
        std=std,
        channel_order="grey" if channels == 1 else "rgb",
    )


def crop_for(side: int, resized_side: int) -> float:
    """Give a short `crop` with which a recipe resizes to `resized_side` before it cuts out `side`."""
    crops = (round(side / (resized_side + slack), digits) for digits in range(3, 12) for slack in (0, 0.5))
    return next(crop for crop in crops if crop and math.floor(side / crop) == resized_side)
