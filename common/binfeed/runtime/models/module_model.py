"""What it takes to build a model as a torch module. Importing this does not import torch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from binfeed.core.errors import UsageError
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.model import NAME_A_RECIPE, Model, ModelOptions, TensorSpec


class Weights(NamedTuple):
    """The files that a model's weights are loaded from, and their hash when the model was found."""

    files: Sequence[Path] = ()
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModuleModel(Model):
    """A model that `library` builds as a torch module, for batches of `sample_shape`.

    That is its recipe's by default. With neither, the model takes the shape of the set that it is given.
    """

    library: str = "torch"
    sample_shape: tuple[int, ...] = ()
    fixed_batch_size: int | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    weights: Weights = field(default_factory=Weights)

    def __post_init__(self) -> None:
        if isinstance(self.recipe, ImageRecipe):
            if self.recipe.dtype not in ("float32", "uint8"):
                raise UsageError(
                    f"{self.name} takes float32 or uint8, not {self.recipe.dtype}. "
                    "For a model that computes in less, use --precision fp16 or binfeed quantize."
                )
            object.__setattr__(self, "sample_shape", self.recipe.sample_shape)

    def build(self) -> Any:
        """Build the module with its weights. Call `torch_module.build_module`, which seeds and wraps this."""
        raise NotImplementedError

    @property
    def structure(self) -> object:
        """Whatever decides the exported graph, beyond the name, options, weights and recipe, as JSON."""
        return None

    @property
    def input(self) -> TensorSpec:
        if not self.sample_shape:
            raise UsageError(f"{self.name} does not say how its input is made. {NAME_A_RECIPE}.")
        dtype = np.dtype(self.recipe.dtype if self.recipe else "float32")
        return TensorSpec("input", dtype, (self.fixed_batch_size, *self.sample_shape))

    def for_input(self, dtype: str, sample_shape: tuple[int, ...] = ()) -> Self:
        if dtype == "uint8" and isinstance(self.recipe, ImageRecipe):
            return self.with_recipe(replace(self.recipe, dtype="uint8"))
        return self if self.sample_shape else replace(self, sample_shape=sample_shape)


class Keywords(NamedTuple):
    """The arguments that a module or function takes beside the batch. `is_open` is for a **kwargs."""

    names: Sequence[str] = ()
    required: Sequence[str] = ()
    is_open: bool = False


def keywords_of(function: Callable[..., Any]) -> Keywords:
    """Read a function's signature. One that has none, such as TorchScript's, takes only the batch."""
    with suppress(TypeError, ValueError):
        others = list(inspect.signature(function).parameters.values())[1:]
        named = [each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        outer = inspect.signature(function, follow_wrapped=False).parameters  # a decorator may supply some
        required = [each.name for each in named if each.default is each.empty and each.name in outer]
        is_open = any(each.kind == each.VAR_KEYWORD for each in others)
        return Keywords([each.name for each in named], required, is_open)
    return Keywords()


def named_outputs(returned: Any) -> dict[str, Any]:
    """Name a module's tensors, in order, as the torch backend and the export both do.

    A single tensor is `logits`, a dict keeps its keys, and a tuple is `output0`, `output1` and so on. Nested
    ones are joined by dots, as in `hidden_states.0`. Whatever is no tensor is left out.
    """

    def tensors(value: Any, name: str) -> dict[str, Any]:
        within = f"{name}." if name else ""
        if isinstance(value, Mapping):
            members = {f"{within}{key}": member for key, member in value.items()}
        elif isinstance(value, tuple | list):
            members = {f"{within or 'output'}{index}": member for index, member in enumerate(value)}
        else:
            return {name or "logits": value} if hasattr(value, "shape") else {}
        return {key: each for path, member in members.items() for key, each in tensors(member, path).items()}

    return tensors(returned, "")
