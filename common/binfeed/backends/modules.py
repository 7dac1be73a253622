"""Any model that is not a file, as a torch module."""

from typing import Any

import torch

from binfeed.backends.models import Model
from binfeed.backends.pixels import OnPixels
from binfeed.backends.quiet import no_library_logs
from binfeed.backends.timm_module import build_from_timm

_SEED = 0
_UNTRAINED_NOISE = 0.02


def build_module(model: Model) -> Any:
    """On the CPU, in evaluation mode. The same `model` always gives the same weights."""
    if model.config:
        from binfeed.backends.openmmlab_module import build_from_config
    with torch.random.fork_rng(devices=[]), no_library_logs():
        torch.default_generator.manual_seed(_SEED)
        module = build_from_config(model.config, model.checkpoint) if model.config else build_from_timm(model)
        # Many branches and heads start at zero, which would hide them from the export's check.
        for parameter in module.parameters() if model.untrained else ():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=_UNTRAINED_NOISE)
        if model.recipe and model.takes_pixels:
            module = OnPixels(module, model.recipe)
        return module.eval()
