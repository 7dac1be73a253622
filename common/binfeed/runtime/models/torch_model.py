"""What the kinds of model that are built in PyTorch share. Importing this does not import torch."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from binfeed.core.cache import cache_path, made_once
from binfeed.core.files import files_sha256
from binfeed.runtime.models.model import ModelOptions, Reference
from binfeed.runtime.models.module_model import ModuleModel, Weights
from binfeed.runtime.models.onnx import OnnxFile, read_onnx_file

WEIGHTS_OPTIONS = frozenset({"checkpoint", "checkpoint_key", "untrained"})
MODULE_OPTIONS = WEIGHTS_OPTIONS | {"model_kwargs"}


@dataclass(frozen=True, kw_only=True)
class TorchModel(ModuleModel):
    """A torch module that is exported to ONNX, and cached, when a backend needs that.

    One that `has_own_code` may run the user's, which may depend on any file or variable.
    """

    has_own_code: bool = True

    forms = frozenset({"torch", "onnx"})
    reference = Reference("torch", "with PyTorch in float32", uses_gpu=True)
    is_original = True

    @property
    def identity(self) -> object:
        return None if self.has_own_code else self._export_path().name

    def check_weights(self) -> None:
        if self.options.checkpoint:
            from binfeed.runtime.models.torch_module import build_module

            build_module(self)

    def onnx_file(self) -> OnnxFile:
        return read_onnx_file(made_once(self._export_path(), self._export))

    def _export(self, path: Path) -> None:
        from binfeed.runtime.models.export import export_module

        export_module(self, path)

    def _export_path(self) -> Path:
        decisive = [self.structure, self.recipe and self.recipe.to_json(), self.input.shape, self.task]
        digest = libraries_digest(self.name, self.sha256, version(self.library), *self.options.model_kwargs)
        code = Path(__file__).parent.glob("*.py")
        return cache_path("models", f"{self.short_name}.onnx", [digest, *decisive, self.decoder], code)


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
