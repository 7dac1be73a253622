"""Builds a model as the torch module that is run and exported."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch

from binfeed.core.errors import BinfeedError, UsageError, library_fault
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import some_names
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.model_file import unchanged
from binfeed.runtime.models.module_model import Keywords, ModuleModel, keywords_of

_UNTRAINED_NOISE = 0.02


class OnPixels(torch.nn.Module):  # type: ignore[misc]
    """Runs `model` on uint8 batches, rounded at each step as by ToTensor and Normalize."""

    def __init__(self, model: Any, recipe: ImageRecipe) -> None:
        super().__init__()
        self.model = model
        order = slice(None, None, -1) if recipe.channel_order == "bgr" else slice(recipe.channels)
        shape = (-1, 1, 1) if recipe.layout == "nchw" else (-1,)
        # The scale is a tensor too: CUDA would multiply by a plain number's reciprocal, which rounds apart.
        self.scale, self.mean, self.std = (
            torch.nn.Parameter(torch.tensor(values, dtype=torch.float32).view(shape), requires_grad=False)
            for values in ((recipe.scale,), recipe.mean[order], recipe.std[order])
        )

    def forward(self, pixels: torch.Tensor, **inputs: Any) -> Any:
        return self.model((pixels.float() / self.scale - self.mean) / self.std, **inputs)


class Adapted(torch.nn.Module):  # type: ignore[misc]
    """Runs `call(model, batch)`. The model keeps its mode, which an exported program cannot change."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call, self.training = model, call, False

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, batch: torch.Tensor, **inputs: Any) -> Any:
        return self.call(self.model, batch, **inputs)


def module_keywords(module: Any) -> Keywords:
    """Give the further inputs that reach the model within binfeed's wrappers."""
    if isinstance(module, Adapted) and not keywords_of(module.call).is_open:
        return Keywords()
    return (
        module_keywords(module.model)
        if isinstance(module, OnPixels | Adapted)
        else keywords_of(module.forward)
    )


def on_a_copy(module: Any) -> Adapted:
    """Wrap a user's module, which may write to its input. Batches are read-only, and are used again."""
    return Adapted(module.cpu(), lambda model, batch, **inputs: model(batch.clone(), **inputs))


def build_module(model: ModuleModel) -> Any:
    """Build the module on the CPU, in evaluation mode. The same `model` always gives the same weights."""

    def build() -> Any:
        module = model.build()
        # Many branches and heads start at zero, which would hide them from the export's check.
        for parameter in module.parameters() if model.untrained else ():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=_UNTRAINED_NOISE)
        return module

    with unchanged(*model.weights):
        module = seeded(model.name, build)
        if model.options.model_kwargs and model.weights.files and not model.options.checkpoint:
            require_no_random_weights(model.name, module, build)  # the arguments may have added a layer
    if isinstance(model.recipe, ImageRecipe) and model.recipe.dtype == "uint8":
        module = OnPixels(module, model.recipe)
    return module.eval()


def seeded(name: str, build: Callable[[], Any], seed: int = 0) -> Any:
    """Call `build` quietly, and leave the caller's random generator alone."""
    with torch.random.fork_rng(devices=[]), library_logs_hidden():
        torch.default_generator.manual_seed(seed)
        try:
            return build()
        except (BinfeedError, MemoryError):
            raise
        except (Exception, SystemExit) as error:  # the code may be the user's own
            raise BinfeedError(
                f"Cannot build {name}: {library_fault(error)}. Check it, and any --model-kwargs."
            ) from error


def require_float32(name: str, module: Any, or_else: str = "") -> None:
    """Refuse a user's module that is mostly in another type. It would fail, or be reported as float32."""
    sizes: Counter[Any] = Counter()
    for weight in module.parameters():
        if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
            sizes[weight.dtype] += weight.numel()
    if sizes and (most := max(sizes, key=sizes.__getitem__)) != torch.float32:
        raise UsageError(
            f"{name} has {most} weights, and a module is given float32 batches. Give it in float32, as "
            f"module.float() does, and choose a lower type with --precision{or_else}."
        )


def require_no_random_weights(name: str, module: Any, build: Callable[[], Any]) -> None:
    """Refuse a `seeded` module if another seed gives it other weights."""
    hashes, others = tensor_hashes(module), tensor_hashes(seeded(name, build, seed=1))
    if random := [key for key in hashes if hashes[key] != others.get(key)]:
        raise BinfeedError(
            f"{name} is built with random weights in {some_names(random)}. Give its weights as "
            "--checkpoint FILE. To time it without them, pass --untrained to bench."
        )


def tensor_hashes(module: Any) -> dict[str, str]:
    """Hash each of a module's parameters and buffers."""

    def sha256(tensor: Any) -> str:
        values = (tensor.dequantize() if tensor.is_quantized else tensor).cpu().contiguous()
        return hashlib.sha256(values.reshape(-1).view(torch.uint8).numpy()).hexdigest()

    return {key: sha256(value) for key, value in module.state_dict().items() if torch.is_tensor(value)}
