"""Finds a port, and the reference that it is to be judged against."""

from dataclasses import replace
from typing import NamedTuple

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.flags import given_flags
from binfeed.core.progress import Remarks
from binfeed.recipes.openmmlab.config import is_config
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe
from binfeed.runtime.models.engine import EngineModel
from binfeed.runtime.models.kinds import find_model, is_converted, is_published, kind_of, with_chosen_recipe
from binfeed.runtime.models.model import Model, ModelOptions

_NAME_IT = "Give the PyTorch model or the ONNX file that it was made from as --reference"


class Side(NamedTuple):
    """A model, and the options that would find it again."""

    model: Model
    options: ModelOptions


def find_port(model: str | Model, reference: str | Model | None, options: ModelOptions) -> Side:
    """Find the model to judge. Where it has another as its reference, the `options` are that one's."""
    if reference is None and not (isinstance(model, str) and is_converted(model)):
        return Side(find_model(model, options), options)
    if isinstance(model, str) and kind_of(model).options & given_flags(options).keys():
        raise UsageError(
            f"With --reference, {options.flags()[0]} could mean {model} or the reference. Export "
            "the port with export-model, and give that file as --model. The options are then the reference's."
        )
    return Side(find_model(model), ModelOptions())


def pair_with_reference(
    port: Side, named: str | Model | None, options: ModelOptions, remarks: Remarks
) -> tuple[Side, Side]:
    """Give the port and its reference, once each has taken from the other what it does not say itself."""
    if port.model.is_original and named is None:
        reference = port
    elif port.model.recipe is None:
        reference = Side(_find_reference(port.model, named, options, remarks), options)
    else:
        found = _find_reference(port.model, named, replace(options, recipe=None, recipe_changes={}), remarks)
        recipe_alone = ModelOptions(recipe=options.recipe, recipe_changes=options.recipe_changes)
        port = Side(with_chosen_recipe(port.model, options), recipe_alone)
        reference = _with_recipe_of(port.model, found, options)
    # What either side says of its outputs holds for both, since a converter often drops it.
    ours, theirs = port.model, reference.model
    task = ours.task or theirs.task
    # A converter may add NMS or cut a head off, so only a model and its own export share a decoder.
    if (origin := ours.origin()) and (origin.name == theirs.origin_name or origin == theirs.origin()):
        ours = replace(ours, decoder=ours.decoder or theirs.decoder)
        theirs = replace(theirs, decoder=theirs.decoder or ours.decoder)
    return (
        Side(replace(ours, task=task, class_names=ours.class_names or theirs.class_names), port.options),
        Side(
            replace(theirs, task=task, class_names=theirs.class_names or ours.class_names), reference.options
        ),
    )


def _find_reference(
    model: Model, named: str | Model | None, options: ModelOptions, remarks: Remarks
) -> Model:
    """Find the reference of a model's file. One that the file itself names must have the file's weights."""
    if model.untrained:
        raise BinfeedError(f"{model.name} is untrained, so it has no accuracy to keep. Time it with bench.")
    origin = model.origin()
    name = named or _stored_name(model, origin and origin.name)
    reference = find_model(name, options)
    if reference.reference is None:
        raise UsageError(
            f"The reference runs in PyTorch, ONNX Runtime or LiteRT, and {reference.name} is "
            f"{reference.description}. To compare two such files, bench both and compare the runs."
        )
    if not reference.is_original:
        if reference.untrained:
            raise BinfeedError(f"{reference.name} is untrained, so it has no accuracy to keep. Name another.")
        if origin and (other := reference.origin()) and other.weights_sha256 != origin.weights_sha256:
            remarks.note(f"{model.name} and {reference.name} were made from different weights.")
        return reference
    used = (
        options.checkpoint
        or f"{reference.name}'s {'published' if is_published(reference.name) else 'own'} weights"
    )
    if origin is None or (reference.is_live and origin.weights_sha256 != reference.sha256):
        remarks.note(
            f"The reference is {reference.name}. Whether {model.name} has the same weights is unknown."
        )
    elif origin.weights_sha256 == reference.sha256:
        remarks.note(f"The reference is {reference.name}, with the weights that {model.name} was made from.")
    elif named:
        remarks.note(f"{model.name} was not made from {used}, so the verdict covers a change of weights too.")
    else:
        raise BinfeedError(
            f"{model.name} was made from weights with the SHA-256 {origin.weights_sha256}, and that of "
            f"{used} is {reference.sha256}. Give the export's --checkpoint and --checkpoint-key, "
            f"or pass --reference {name} to use these all the same."
        )
    return reference


def _with_recipe_of(file: Model, reference: Model, options: ModelOptions) -> Side:
    """Give a file's recipe to the model that it was exported from, or to a reference that has none."""
    origin, recipe = file.origin(), file.recipe
    is_origin = origin is not None and origin.name == reference.origin_name
    if not isinstance(recipe, ImageRecipe) or recipe.dtype == "int8" or (reference.recipe and not is_origin):
        return Side(with_chosen_recipe(reference, options), options)
    if recipe != reference.recipe:
        options = replace(options, recipe=recipe.name, recipe_changes=recipe.changes)
    return Side(reference.with_recipe(recipe), options)


def _stored_name(model: Model, name: str | None) -> str:
    if name is None and isinstance(model, EngineModel) and model.metadata:
        raise BinfeedError(
            f"The weights of {model.name}, an engine of {model.metadata.model}, cannot be checked "
            f"without the exported ONNX file that it was built from. {_NAME_IT}, or put that file beside it."
        )
    if name is None:
        raise BinfeedError(f"{model.name} does not say which model it was made from. {_NAME_IT}.")
    if not is_published(name) or is_config(name) != isinstance(model.recipe, ConfigRecipe):
        raise BinfeedError(f"{model.name} was made from {name}, which is not a published model. {_NAME_IT}.")
    return name
