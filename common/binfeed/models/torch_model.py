"""What the kinds of model that are built in PyTorch share. Importing this does not import torch."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import UsageError
from binfeed.core.files import files_sha256
from binfeed.models.model import NAME_A_RECIPE, Model, ModelOptions, Reference, TensorSpec
from binfeed.models.onnx import OnnxFile, read_onnx_file
from binfeed.recipes.recipe import ImageRecipe

WEIGHTS_OPTIONS = frozenset({"checkpoint", "checkpoint_key", "untrained"})
MODULE_OPTIONS = WEIGHTS_OPTIONS | {"model_kwargs"}


class Weights(NamedTuple):
    """The files that a model's weights are loaded from, and their hash when the model was found."""

    files: Sequence[Path] = ()
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    """A model that `library` builds as a torch module, for batches of `sample_shape`.

    That is its recipe's by default. With neither, the model takes the shape of the set that it is given.
    """

    library: str
    sample_shape: tuple[int, ...] = ()
    fixed_batch_size: int | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    weights: Weights = field(default_factory=Weights)

    forms = frozenset({"torch", "onnx"})
    reference = Reference("torch", "with PyTorch in float32", uses_gpu=True)
    is_original = True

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

    def check_weights(self) -> None:
        if self.options.checkpoint:
            from binfeed.models.torch_module import build_module

            build_module(self)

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

    def onnx_file(self) -> OnnxFile:
        return read_onnx_file(made_once(self._export_path(), self._export))

    def _export(self, path: Path) -> None:
        from binfeed.models.export import export_module

        export_module(self, path)

    def _export_path(self) -> Path:
        decisive = [self.structure, self.recipe and self.recipe.to_json(), self.input.shape, self.task]
        digest = libraries_digest(self.name, self.sha256, version(self.library), *self.options.model_kwargs)
        code = Path(__file__).parent.glob("*.py")
        return cache_path("models", f"{self.short_name}.onnx", [digest, *decisive], code)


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


def libraries_digest(*parts: str) -> str:
    """Hash `parts` with the versions of the libraries that build and export models."""
    versions = [version(library) for library in ("binfeed", "torch", "timm", "onnx", "onnxscript")]
    return hashlib.sha256(json.dumps([*parts, *versions]).encode()).hexdigest()


def weights_fields(
    name: str, options: ModelOptions, published: Callable[[], Sequence[Path]] = tuple
) -> dict[str, Any]:
    """Give a TorchModel's fields for its weights: none, a checkpoint's, or those that `published` fetches."""
    fields = {"options": options, "untrained": options.untrained}
    if options.untrained:
        return fields | {"sha256": libraries_digest(name, "untrained", *options.model_kwargs)}
    files = [options.checkpoint] if options.checkpoint else published()
    sha256 = of_files = files_sha256(files)
    if options.checkpoint_key:  # one file may hold several models' weights
        sha256 = hashlib.sha256(json.dumps([of_files, options.checkpoint_key]).encode()).hexdigest()
    return fields | {"sha256": sha256, "weights": Weights(files, of_files)}
