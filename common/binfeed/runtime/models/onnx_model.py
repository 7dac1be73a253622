"""ONNX files as a kind of model."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from binfeed.core.errors import require_file
from binfeed.runtime.models.model import FILE_SUFFIXES, Kind, Model, ModelOptions, Reference, names_a_file
from binfeed.runtime.models.model_file import Origin, TensorSpec, unchanged
from binfeed.runtime.models.onnx import GIVE_A_MODEL, OnnxFile, read_onnx_file


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Model):
    file: OnnxFile

    forms = frozenset({"onnx"})
    description = "an ONNX file"
    reference = Reference("onnxruntime", "with ONNX Runtime on the CPU")

    @classmethod
    def of(cls, name: str, file: OnnxFile) -> Self:
        return cls(name=name, sha256=file.sha256, files=file.files, file=file, **file.model_fields())

    @property
    def input(self) -> TensorSpec | None:
        only = self.file.inputs[0] if len(self.file.inputs) == 1 else None
        # TensorRT narrows float64, so only the backend can tell what such an input takes.
        return only if only and only.shape and only.dtype.kind != "O" and only.dtype != "float64" else None

    @property
    def identity(self) -> object:
        return self.sha256

    def onnx_file(self) -> OnnxFile:
        return self.file

    def origin(self) -> Origin | None:
        return self.file.origin


def _find(name: str, options: ModelOptions) -> Model:
    path = Path(name)
    require_file(path, "The model", _other_kinds(name))
    with unchanged([path]):
        return OnnxModel.of(name, read_onnx_file(path))


def _other_kinds(name: str) -> str:
    """Say what else a name that is no file may have meant."""
    if os.path.isdir(name):
        return "Give an ONNX file, or a folder with the config.json that save_pretrained writes."
    if re.fullmatch(r"\w[\w.-]*/[\w.@-]+", name) and not name.lower().endswith(FILE_SUFFIXES):
        prefix = "hf-hub" if name.startswith("timm/") else "hf"
        return f"If it is on the Hugging Face Hub, name it {prefix}:{name}."
    return GIVE_A_MODEL


KIND = Kind(OnnxModel.description, names_a_file, _find)
