"""A timm model as a torch module, with its weights in place."""

from pathlib import Path
from typing import Any

import timm

from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.progress import note
from binfeed.models.checkpoint import misshapen_weights, read_checkpoint, unmatched_weights
from binfeed.models.model import Model


def build_from_timm(model: Model) -> Any:
    if model.checkpoint is not None:
        return _from_checkpoint(model.name, model.checkpoint)
    if model.hub_file is not None:
        return _from_hub_file(model.name, model.hub_file)
    return timm.create_model(model.name)


def _from_hub_file(name: str, file: Path) -> Any:
    # On the hub, only files marked "hf" are in a format of the model's own.
    custom_load = timm.models.get_pretrained_cfg(name).custom_load == "hf"
    try:
        source = {"file": str(file), "custom_load": custom_load}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source)
    except Exception as error:  # each file format has errors of its own
        raise BinfeedError(
            f"The downloaded weights of {name} cannot be loaded: {first_line(error)}. "
            f"Delete {file.resolve()} to have them downloaded again."
        ) from error


def _from_checkpoint(name: str, checkpoint: Path) -> Any:
    weights = read_checkpoint(checkpoint)
    head = _head_size(name, weights)
    module = timm.create_model(name, **head)
    if cause := misshapen_weights(module, weights)[1]:
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {cause}. Name the model that it was saved from."
        )
    missing, unexpected = module.load_state_dict(weights, strict=False)
    if not missing and not unexpected:
        return module
    try:
        # timm knows the names that many models' first authors used. It still insists on every tensor.
        source = {"state_dict": weights, "custom_load": False, "label_offset": 0, **head}
        module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **head)
    except Exception as error:
        causes = unmatched_weights(missing, unexpected)
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {causes}. Name the model that it was saved from."
        ) from error
    note(f"{checkpoint} is not in timm's present layout, so timm converted it.")
    return module


def _head_size(name: str, weights: dict[str, Any]) -> dict[str, int]:
    """`create_model`'s argument for the checkpoint's class count, where its head can be found."""
    config = timm.models.get_pretrained_cfg(name)
    classifier = (config and config.classifier) or ()
    for layer in [classifier] if isinstance(classifier, str) else classifier:
        if (weight := weights.get(f"{layer}.weight")) is not None and weight.ndim:
            return {"num_classes": len(weight)}
    return {}
