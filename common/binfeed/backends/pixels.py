"""A recipe's normalisation as part of a model, which then takes uint8 pixels."""

from typing import Any

import torch

from binfeed.recipes.image import ImageRecipe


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
    """TensorRT lets nothing but a cast read a uint8 input, and the exporter reads the batch size off it."""
    uses = list(graph.inputs[0].uses())
    cast = next(node for node, _ in uses if node.op_type == "Cast")
    for node, index in uses:
        if node is not cast:
            node.replace_input_with(index, cast.outputs[0])
    graph.sort()
