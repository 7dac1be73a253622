"""Builds a model as the torch module that is run and exported."""

from typing import Any

import torch

from binfeed.core.quiet import library_logs_hidden
from binfeed.models.torch_model import TorchModel
from binfeed.recipes.recipe import ImageRecipe


class OnPixels(torch.nn.Module):  # type: ignore[misc]
    """Runs `model` on uint8 [N, 3, height, width], rounded at each step as by ToTensor and Normalize."""

    def __init__(self, model: Any, recipe: ImageRecipe) -> None:
        super().__init__()
        self.model = model
        # The scale is a tensor too: CUDA would multiply by a plain number's reciprocal, which rounds apart.
        self.scale, self.mean, self.std = (
            torch.nn.Parameter(torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), requires_grad=False)
            for values in ((recipe.scale,), recipe.mean, recipe.std)
        )

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model((pixels.float() / self.scale - self.mean) / self.std)


def read_input_only_by_cast(graph: Any) -> None:
    """Let only the cast read a uint8 input, as TensorRT demands. The exporter reads its size too."""
    uses = list(graph.inputs[0].uses())
    cast = next(node for node, _ in uses if node.op_type == "Cast")
    for node, index in uses:
        if node is not cast:
            node.replace_input_with(index, cast.outputs[0])
    graph.sort()


_SEED = 0
_UNTRAINED_NOISE = 0.02


def build_module(model: TorchModel) -> Any:
    """Build the module on the CPU, in evaluation mode. The same `model` always gives the same weights."""
    with torch.random.fork_rng(devices=[]), library_logs_hidden():
        torch.default_generator.manual_seed(_SEED)
        module = model.build()
        # Many branches and heads start at zero, which would hide them from the export's check.
        for parameter in module.parameters() if model.untrained else ():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=_UNTRAINED_NOISE)
        if isinstance(model.recipe, ImageRecipe) and model.recipe.dtype == "uint8":
            module = OnPixels(module, model.recipe)
        return module.eval()
