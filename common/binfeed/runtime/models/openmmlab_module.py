"""An mmaction2 or mmpretrain model as a torch module that takes a set's batches."""

import copy
from importlib import import_module
from typing import Any

import torch

from binfeed.core.errors import BinfeedError, library_fault
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import some_names
from binfeed.recipes.openmmlab.config import import_mmaction_models, without_multimodal
from binfeed.recipes.recipe import ConfigRecipe
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.checkpoint import misshapen_weights, read_weights, unmatched_weights
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.torch_module import Adapted

_WAY_OUT = "Give the config that it was trained with, or change this one with --cfg-options."


def _clip_scores(model: Any, batch: Any) -> Any:
    """Turn [N, *sample_shape] into [N, clips, classes]: the scores that mmaction2 goes on to average."""
    features, head_arguments = model.extract_feat(batch, test_mode=True)
    scores = model.cls_head(features, **head_arguments)
    return scores.reshape(batch.shape[0], -1, scores.shape[-1])


def _class_scores(model: Any, batch: Any) -> Any:
    """Turn [N, *sample_shape] into [N, classes], before the softmax."""
    scores = model(batch, mode="tensor")
    if type(getattr(model, "head", None)).__name__ == "ConformerHead":
        return scores[0] + scores[1]  # as its predict does
    if not torch.is_tensor(scores):
        raise BinfeedError("The model gives no single tensor of scores. Give a config with one head.")
    return scores


def build_from_config(recipe: ConfigRecipe, settings: dict[str, Any], options: ModelOptions) -> Any:
    """Build a config's model without calling init_weights, which is what fetches pretrained backbones."""
    with library_logs_hidden():
        model = _build(recipe, settings)
        if options.checkpoint is not None:
            _load_weights(model, options, recipe.name)
        model.eval()
    return Adapted(model, _clip_scores if recipe.is_video else _class_scores)


def _build(recipe: ConfigRecipe, settings: dict[str, Any]) -> Any:
    from mmengine import ConfigDict, DefaultScope

    library = "mmaction" if recipe.is_video else "mmpretrain"
    if recipe.is_video:
        import_mmaction_models()
    way_out = "Correct the config's model."
    if recipe.stored.get("generation") == "0.x":
        way_out = (
            "This 0.x model has no direct equal in 1.x. Export it with 0.x's own "
            "tools/deployment/pytorch2onnx.py, and give that file to bench."
        )
    with failing_as(f"{library} cannot build the model of {recipe.name}", way_out, library_fault):
        without_multimodal(library)
        import_module(f"{library}.models")
        with DefaultScope.overwrite_default_scope(library):
            return import_module(f"{library}.registry").MODELS.build(ConfigDict(copy.deepcopy(settings)))


def _load_weights(model: Any, options: ModelOptions, name: str) -> None:
    checkpoint, weights = options.checkpoint, read_weights(options, model)
    # Early 1.x releases saved the mean and deviation, which the config gives.
    for key in [key for key in weights if key.startswith("data_preprocessor.")]:
        del weights[key]
    misshapen, cause = misshapen_weights(model, weights)
    try:
        # Some layers adapt what they are given, such as a position embedding of another size.
        missing, unexpected = model.load_state_dict(weights, strict=False)
    except Exception as error:
        cause = cause or library_fault(error)
        raise BinfeedError(f"{checkpoint} does not fit {name}: {cause}. {_WAY_OUT}") from error
    if missing or unexpected:
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {unmatched_weights(missing, unexpected)}. {_WAY_OUT}"
        )
    if misshapen:
        note(f"The model resized {some_names(misshapen)} of {checkpoint} to its own shape.")
