"""What the kinds of model that are built in PyTorch share. Importing this does not import torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import require_file
from binfeed.core.files import files_sha256
from binfeed.models.model import Model, TensorSpec
from binfeed.models.onnx import OnnxFile, read_onnx_file
from binfeed.recipes.recipe import ImageRecipe, Recipe


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    """A model that `library` builds as a torch module, for batches of `sample_shape`."""

    recipe: Recipe
    library: str
    sample_shape: tuple[int, ...]
    checkpoint: Path | None

    forms = frozenset({"torch", "onnx"})

    def build(self) -> Any:
        """Build the module with its weights. Call `torch_module.build_module`, which seeds and wraps this."""
        raise NotImplementedError

    @property
    def structure(self) -> object:
        """Whatever decides the exported graph, beyond the name, the weights and the recipe, as JSON."""
        return None

    @property
    def input(self) -> TensorSpec:
        return TensorSpec("input", np.dtype(self.recipe.dtype), (None, *self.sample_shape))

    def for_input(self, dtype: str) -> Self:
        if dtype == "uint8" and isinstance(self.recipe, ImageRecipe):
            return replace(self, recipe=replace(self.recipe, dtype="uint8"))
        return self

    def onnx_file(self) -> OnnxFile:
        def export(path: Path) -> None:
            from binfeed.models.export import export_module

            export_module(self, path)

        decisive = [self.structure, self.recipe.to_json(), version(self.library)]
        parts = [libraries_digest(self.name, self.sha256), *decisive]
        path = cache_path("models", f"{self.short_name}.onnx", parts, Path(__file__).parent.glob("*.py"))
        return read_onnx_file(made_once(path, export))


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


def checkpoint_sha256(checkpoint: Path) -> str:
    require_file(checkpoint, "The checkpoint", "Give a PyTorch or safetensors file.")
    return files_sha256([checkpoint])
