"""Tiny torch modules, as models."""

from dataclasses import dataclass

import torch

from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.torch_model import TorchModel


class Returning(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


@dataclass(frozen=True, kw_only=True)
class _Given(TorchModel):
    module: torch.nn.Module

    description = "a module"

    def build(self):
        return self.module


def model_of(module, dtype="float32"):
    """A model of 3 x 8 x 8 samples."""
    recipe = ImageRecipe(name="small", size=(8, 8), dtype=dtype)
    known = {"sha256": "0", "untrained": False, "library": "torch"}
    return _Given(name="tiny", module=module, recipe=recipe, sample_shape=recipe.sample_shape, **known)
