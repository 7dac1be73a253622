"""Finds the model that a name or path means, and gives it the recipe that was asked for."""

from binfeed.core.errors import BinfeedError, UsageError, require_file
from binfeed.core.flags import given_flags
from binfeed.core.progress import note
from binfeed.recipes.catalog import TIMM_PREFIX, TORCHVISION_PREFIX, find_recipe
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe
from binfeed.runtime.models import (
    engine,
    onnx_model,
    openmmlab,
    openvino_ir,
    own_code,
    saved_program,
    tflite,
    timm,
    torchvision,
    transformers,
)
from binfeed.runtime.models.model import Kind, Model, ModelOptions

KINDS: list[Kind] = [
    kind.KIND
    for kind in (
        torchvision,
        transformers,
        own_code,
        openmmlab,
        saved_program,
        openvino_ir,
        engine,
        tflite,
        timm,
        onnx_model,
    )
]
"""The first that claims a name has it. timm claims any name that is no path, and ONNX any path."""

_NO_OPTIONS = ModelOptions()
_RECIPE_PREFIXES = (TORCHVISION_PREFIX, transformers.PREFIX, timm.HUB_PREFIX, TIMM_PREFIX + timm.HUB_PREFIX)
_USUAL_RECIPE = "resnet50"


def kind_of(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.claims(name))


def is_converted(name: str) -> bool:
    """Whether a name means a file that was made for deployment, and not a PyTorch model."""
    return kind_of(name) in (onnx_model.KIND, engine.KIND, openvino_ir.KIND, tflite.KIND)


def is_published(name: str) -> bool:
    """Whether a name that a file or a set has stored can be followed without running anyone's code."""
    return kind_of(name).is_published(name)


def find_model(model: str | Model, options: ModelOptions = _NO_OPTIONS) -> Model:
    """Find a model, and download its weights if they are not yet cached. Nothing is exported."""
    if options.checkpoint is not None and options.untrained:
        raise UsageError("--checkpoint gives weights and --untrained does without. Pass only one of them.")
    if options.checkpoint is None and options.checkpoint_key:
        raise UsageError("--checkpoint-key chooses among the weights in a file. Give that as --checkpoint.")
    if isinstance(model, str):
        name, kind = model, kind_of(model)
    else:  # a live one or a device's file, which takes a recipe and nothing else
        name, kind = model.name, Kind(model.description, lambda _: True, lambda *_: model)
    for field, (flag, *_) in given_flags(options).items():
        if field not in kind.options:
            takers = [other.description for other in KINDS if field in other.options]
            taken_by = takers[0] if len(takers) == 1 else "the name of a PyTorch model"
            way_out = " Change it with --cfg-options." if "cfg_options" in kind.options else ""
            raise UsageError(f"{flag} goes with {taken_by}, and {name} is {kind.description}.{way_out}")
    if options.checkpoint is not None:
        require_file(options.checkpoint, "The checkpoint", "Give a PyTorch or safetensors file.")
    return with_chosen_recipe(kind.find(name, options), options)


def with_chosen_recipe(model: Model, options: ModelOptions) -> Model:
    """Apply --recipe and its flags to a model."""
    if not (flags := options.recipe_flags()):
        return model
    if isinstance(model.recipe, ConfigRecipe):
        raise UsageError(
            f"{flags[0]} does not go with {model.name}, whose config decides every step. Change the config "
            "with --cfg-options."
        )
    recipe, changed = model.recipe, options.recipe_changes.keys()
    if options.recipe or not isinstance(recipe, ImageRecipe):
        if not options.recipe:
            _require_normalisation(model, options)
            note(f"{model.name} has no recipe, so it is resized and cropped as by {_USUAL_RECIPE}.")
        recipe = recipe_named(options.recipe or _USUAL_RECIPE)
    if changed & {"mean", "std"} and "scale" not in changed and recipe.scale == 1:
        note(f"In {recipe.name}, --mean and --std are on the 0 to 255 scale. For 0 to 1, pass --scale 255.")
    if changed & {"mean", "std", "scale"} and recipe.dtype == "uint8" and not model.is_original:
        raise UsageError(f"{model.name} has its normalisation built in. Change that when you export it.")
    recipe = recipe.with_changes(options.recipe_changes)
    return model.with_recipe(recipe if "size" in changed else _at_stated_size(recipe, model))


def _at_stated_size(recipe: ImageRecipe, model: Model) -> ImageRecipe:
    """Give a recipe that takes any size the one that a model's file has fixed."""
    if not recipe.takes_any_size or not model.files or not (stated := model.input):
        return recipe
    shape = stated.shape[1:]
    size, channels = (shape[1:], shape[:1]) if recipe.layout == "nchw" else (shape[:2], shape[2:])
    if channels != (recipe.channels,) or len(size) != 2 or not all(size) or size == recipe.size:
        return recipe
    note(f"{model.name} takes {size[0]} x {size[1]} pixels, so the recipe {recipe.name} is given that size.")
    return recipe.with_changes({"size": size})


def _require_normalisation(model: Model, options: ModelOptions) -> None:
    """Refuse flags that would leave a model without a recipe with another model's mean and deviation."""
    changes = options.recipe_changes
    takes_pixels = changes.get("dtype") == "uint8" and not model.is_original  # an export would normalise
    if not (changes.keys() >= {"mean", "std"} or takes_pixels):
        raise UsageError(
            f"{model.name} has no recipe, so its normalisation is unknown. Give both --mean and --std "
            f"(0 and 1 for pixels / 255), or name a recipe to change, as in --recipe {_USUAL_RECIPE}."
        )


def recipe_named(name: str) -> ImageRecipe:
    """Give the recipe that --recipe names: a built-in one, or a model's, whose weights are not needed."""
    if not name.startswith(_RECIPE_PREFIXES):
        return find_recipe(name)
    recipe = find_model(name, ModelOptions(untrained=True)).recipe
    if not isinstance(recipe, ImageRecipe):
        raise BinfeedError(
            f"{name} has no recipe that binfeed can follow. Name another, and change its steps."
        )
    return recipe
