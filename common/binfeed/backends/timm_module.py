"""A timm model as a torch module, with its weights in place."""

from pathlib import Path
from typing import Any

import timm
import torch

from binfeed.backends.checkpoint import read_checkpoint
from binfeed.backends.models import Model
from binfeed.backends.quiet import first_line, no_library_logs
from binfeed.errors import BinfeedError
from binfeed.progress import note
from binfeed.text import counted, some_names

_SEED = 0
_UNTRAINED_NOISE = 0.02


def build_module(model: Model) -> Any:
    """On the CPU, in evaluation mode. The same `model` always gives the same weights."""
    with torch.random.fork_rng(devices=[]), no_library_logs():
        torch.default_generator.manual_seed(_SEED)
        if model.checkpoint is not None:
            return _from_checkpoint(model.name, model.checkpoint).eval()
        if model.hub_file is not None:
            return _from_hub_file(model.name, model.hub_file).eval()
        return _untrained(model.name).eval()


def _untrained(name: str) -> Any:
    module = timm.create_model(name)
    # timm starts many branches and heads at zero, which would hide them from the export's check.
    for parameter in module.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=_UNTRAINED_NOISE)
    return module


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
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    misshapen = [key for key, value in weights.items() if shapes.get(key, value.shape) != value.shape]
    if misshapen:
        key = misshapen[0]
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {key} is {list(weights[key].shape)}, not {list(shapes[key])} "
            f"({counted(len(misshapen), 'tensor')} of another shape). Name the model that it was saved from."
        )
    missing, unexpected = module.load_state_dict(weights, strict=False)
    if not missing and not unexpected:
        return module
    try:
        # timm knows the names that many models' first authors used. It still insists on every tensor.
        source = {"state_dict": weights, "custom_load": False, "label_offset": 0, **head}
        module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **head)
    except Exception as error:
        faults = {"the file lacks": missing, "the model has no place for": unexpected}
        causes = "; ".join(f"{fault} {some_names(keys)}" for fault, keys in faults.items() if keys)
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
