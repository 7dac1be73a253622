"""What every kind of model offers. kinds.py lists the kinds."""

import ast
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.flags import flag_words, option
from binfeed.recipes.recipe import ImageRecipe, Recipe, recipe_flags
from binfeed.runtime.models.model_file import Origin, unchanged
from binfeed.runtime.models.model_file import TensorSpec as TensorSpec
from binfeed.runtime.models.onnx import OnnxFile

Form = Literal["torch", "onnx", "engine", "ir", "tflite", "function"]
"""What a backend can be given: a torch module, a file of one of these kinds, or a function."""

DEFAULT_MODEL = "resnet50.a1_in1k"
NAME_A_RECIPE = (
    "Name a recipe, as in --recipe resnet50, and change its steps with --size, --mean and the like"
)
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
FILE_SUFFIXES = (
    *ENGINE_SUFFIXES,
    ".onnx",
    ".ort",
    ".pt",
    ".pt2",
    ".pth",
    ".ckpt",
    ".tar",
    ".bin",
    ".safetensors",
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What may go with a model's name. Each kind says which of these it takes.

    `recipe` names the model's recipe, and `recipe_changes` replace fields of that or of its own.
    """

    cfg_options: Sequence[str] = option("--cfg-options", ())
    checkpoint: Path | None = option("--checkpoint", None)
    checkpoint_key: str | None = option("--checkpoint-key", None)
    model_kwargs: Sequence[str] = option("--model-kwargs", ())
    untrained: bool = option("--untrained", False)
    recipe: str | None = None
    recipe_changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        """`model_kwargs` as timm reads them: each value is a Python literal, or else text."""
        return {key: _literal(text) for key, _, text in (word.partition("=") for word in self.model_kwargs)}

    def recipe_flags(self) -> list[str]:
        return [*(["--recipe", self.recipe] if self.recipe else []), *recipe_flags(self.recipe_changes)]

    def flags(self) -> list[str]:
        return [*flag_words(self), *self.recipe_flags()]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


class Reference(NamedTuple):
    """How a kind of model runs as a reference. One that `uses_gpu` takes the port's, without TF32."""

    backend: str
    description: str
    uses_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that has been found. Nothing is built or exported until a backend asks for one of its `forms`.

    Attributes:
        name: What finds it again.
        sha256: That of its `files` or its weights, or of what decides untrained ones. Empty if unknown.
        files: Those that a backend reads, where the model is a file.
        class_names: Those of its outputs in their order, where it stores any.
        task: What it says that its outputs mean, such as `classification`.
        decoder: How a detector's outputs become boxes, as --decoder would name it.
        calibrated_on: Its calibration samples' fingerprints.
        caveats: What was accepted when it was quantised.
    """

    name: str
    sha256: str = ""
    files: Sequence[Path] = ()
    recipe: Recipe | None = None
    untrained: bool = False
    class_names: tuple[str, ...] = ()
    task: str | None = None
    decoder: str | None = None
    calibrated_on: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()

    forms: ClassVar[frozenset[Form]]
    description: ClassVar[str]
    reference: ClassVar[Reference | None] = None  # None for a kind that is only ever a port
    is_original: ClassVar[bool] = False  # the trained model itself, from which ports are exported
    is_live: ClassVar[bool] = False  # a Python caller's object, which `name` does not find again
    always_converts: ClassVar[bool] = False  # since its kind's inputs are seldom in a recipe's form
    drives_its_device: ClassVar[bool] = False  # so that --device is only a name for reports

    @property
    def has_onnx(self) -> bool:
        """Whether it is an ONNX file, or can be exported to one."""
        return "onnx" in self.forms

    @property
    def identity(self) -> object:
        """All that decides its outputs, as JSON, or None where that cannot be known."""
        return None

    @property
    def short_name(self) -> str:
        """The name without any folder."""
        return Path(self.name).name

    @property
    def origin_name(self) -> str:
        """The name that an export stores. It holds no folder, and passes for no published model's."""
        return self.short_name

    @property
    def input(self) -> TensorSpec | None:
        """The input, if it is known before a backend opens the model."""
        return None

    @property
    def only_output(self) -> TensorSpec | None:
        """The output, where a device can only give the one that the file states."""
        return None

    @property
    def config_name(self) -> str | None:
        """The config that lists and preprocesses this model's own dataset, if there is one."""
        return None

    def with_recipe(self, recipe: ImageRecipe) -> Self:
        return replace(self, recipe=recipe)

    def for_input(self, dtype: str, sample_shape: tuple[int, ...] = ()) -> Self:
        """Adapt the model to such batches, where its kind can normalise them itself or has no set shape."""
        return self

    def check_weights(self) -> None:
        """Refuse a checkpoint that is another model's, ahead of long work. Running it would do so too."""

    def loading(self) -> AbstractContextManager[None]:
        """Guard a block in which a backend reads the model's files. It fails if they are not those hashed."""
        return unchanged(self.files, self.sha256) if self.files else nullcontext()

    def onnx_file(self) -> OnnxFile:
        """Give the model as an ONNX file, which is exported when first needed."""
        raise BinfeedError(f"{self.name} is {self.description}, which cannot be turned into an ONNX file.")

    def origin(self) -> Origin | None:
        """Give what a file says that it was made from."""
        return None


class Kind(NamedTuple):
    """A kind of model: whether a name or path is its own, and how to find the model that it means.

    `options` names the fields of ModelOptions that it takes, besides the recipe's. Only a name that
    `is_published` is taken from a file's metadata, since any other may run code.
    """

    description: str
    claims: Callable[[str], bool]
    find: Callable[[str, ModelOptions], Model]
    options: frozenset[str] = frozenset()
    is_published: Callable[[str], bool] = lambda name: False


def names_a_file(name: str) -> bool:
    """Whether `name` is meant as a path. A folder that bears a timm model's name does not hide that model."""
    return os.path.isfile(name) or os.sep in name or Path(name).suffix.lower() in FILE_SUFFIXES
