"""What every kind of model offers. kinds.py lists the kinds."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, describe_os_error, require_file
from binfeed.core.flags import option
from binfeed.core.text import tensor_type
from binfeed.recipes.recipe import Recipe

if TYPE_CHECKING:
    from binfeed.models.onnx import OnnxFile

Form = Literal["torch", "onnx", "engine", "ir"]
"""What a backend can be given: a torch module, an ONNX file, a TensorRT engine or OpenVINO's IR."""

DEFAULT_MODEL = "resnet50.a1_in1k"
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")

_FILE_SUFFIXES = (*ENGINE_SUFFIXES, ".onnx", ".ort", ".pt", ".pth", ".tar", ".bin", ".safetensors")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TensorSpec:
    """A model's input. `shape[0]` is the batch, and None marks a dynamic dimension."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return tensor_type(self.dtype, ("N" if size is None else size for size in self.shape))

    def takes_samples(self, sample_shape: Sequence[int]) -> bool:
        """Whether samples of this shape fit, whatever their type and number."""
        return len(sample_shape) == len(self.shape) - 1 and all(
            size in (None, given) for size, given in zip(self.shape[1:], sample_shape, strict=True)
        )

    def check(self, batch: NDArray[Any]) -> None:
        fits = batch.ndim and self.takes_samples(batch.shape[1:]) and self.shape[0] in (None, len(batch))
        if not fits or batch.dtype != self.dtype:
            raise BinfeedError(
                f"The model takes {self}, and was given {tensor_type(batch.dtype, batch.shape)}. "
                "Preprocess with the model's recipe."
            )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What may go with a model's name. Each kind says which of these it takes."""

    cfg_options: Sequence[str] = option("--cfg-options", ())
    checkpoint: Path | None = option("--checkpoint", None)
    untrained: bool = option("--untrained", False)


class Origin(NamedTuple):
    """The model that a file was exported from, and the SHA-256 of that model's weights."""

    name: str
    weights_sha256: str


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that has been found. Nothing is built or exported until a backend asks for one of its `forms`.

    `name` finds it again. `sha256` is that of its file or its weights, or of what decides untrained ones.
    """

    name: str
    sha256: str
    recipe: Recipe | None
    untrained: bool

    forms: ClassVar[frozenset[Form]]
    description: ClassVar[str]

    @property
    def short_name(self) -> str:
        """The name without any folder."""
        return Path(self.name).name

    @property
    def input(self) -> TensorSpec | None:
        """The input, if it is known before a backend opens the model."""
        return None

    @property
    def config_name(self) -> str | None:
        """The config that lists and preprocesses this model's own dataset, if there is one."""
        return None

    def for_input(self, dtype: str) -> Self:
        """The same model for batches of `dtype`, where its kind can take on the normalisation itself."""
        return self

    def onnx_file(self) -> "OnnxFile":
        """The model as an ONNX file, which is exported when first needed."""
        raise BinfeedError(f"{self.name} is {self.description}, which cannot be turned into an ONNX file.")

    def origin(self) -> Origin | None:
        """What a file says that it was made from."""
        return None


class Kind(NamedTuple):
    """A kind of model: whether a name or path is its own, and how to find the model that it means.

    `options` names the fields of ModelOptions that it takes.
    """

    description: str
    claims: Callable[[str], bool]
    find: Callable[[str, ModelOptions], Model]
    options: frozenset[str] = frozenset()


def names_a_file(name: str) -> bool:
    """Whether `name` is meant as a path. A folder that bears a timm model's name does not hide that model."""
    return os.path.isfile(name) or os.sep in name or Path(name).suffix.lower() in _FILE_SUFFIXES


def model_file_start(path: Path, what: str, way_out: str) -> bytes:
    """Read the first bytes of a model's file, refusing one that is missing, empty or only a placeholder."""
    require_file(path, what, way_out)
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
    if not start:
        raise BinfeedError(f"{what} {path} is empty. Copy or make it again.")
    if start == _LFS_POINTER:
        raise BinfeedError(f"{path} is only a Git LFS pointer. Fetch it with: git lfs pull")
    return start
