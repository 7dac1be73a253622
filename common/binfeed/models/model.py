"""A model by name: an ONNX file, a TensorRT engine, or a timm model or OpenMMLab config with its weights."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np

from binfeed.backends.session import TensorSpec
from binfeed.core.errors import BinfeedError, UsageError, describe_os_error
from binfeed.core.extras import require_extra
from binfeed.core.files import cache_folder, files_sha256, write_json
from binfeed.models.engine import EngineMetadata, read_engine_facts
from binfeed.models.hub import WeightsUnavailableError, fetch_weights
from binfeed.models.onnx import read_onnx_file
from binfeed.models.openmmlab import ModelConfig, read_model_config
from binfeed.openmmlab.config import is_config
from binfeed.recipes.catalog import BUILT_IN, TIMM_PREFIX, timm_recipe
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe

__all__ = ["Model", "WeightsUnavailableError", "cache_key", "find_model", "is_engine", "names_a_file"]

_ENGINE_SUFFIXES = {".engine", ".plan", ".trt"}
_ENGINE_START = b"ftrt"
_ONNX_START = b"\x08"
_LFS_START = b"version https://git-lfs"
_MODEL_SUFFIXES = _ENGINE_SUFFIXES | {".onnx", ".ort", ".pt", ".pth", ".tar", ".bin", ".safetensors"}
_OPENMMLAB_NAME = re.compile(r"_\d+xb\d+")  # GPUs x batch: a mistyped config gets its close matches
_USUAL_HUB_FILES = ["model.safetensors", "pytorch_model.bin"]


@dataclass(frozen=True)
class Model:
    """`name` is the path of an ONNX file or an engine, timm's full name, or a config as it was given.

    `sha256` is that of the ONNX file with its external data, of the engine, or of the weights file. For
    untrained weights it is a hash of what decides them. A timm model has at most one of `checkpoint` and
    `hub_file`. Only an engine that binfeed built has `engine_facts`. A model from an OpenMMLab config has
    `config_recipe` in place of `recipe`, and `config` too until it is exported.
    """

    name: str
    recipe: ImageRecipe | None
    untrained: bool
    sha256: str
    onnx_file: Path | None = None
    checkpoint: Path | None = None
    hub_file: Path | None = None
    engine_file: Path | None = None
    engine_facts: EngineMetadata | None = None
    config: ModelConfig | None = None
    config_recipe: ConfigRecipe | None = None

    @property
    def file(self) -> Path | None:
        """None for a timm model or a config."""
        return self.onnx_file or self.engine_file

    @property
    def short_name(self) -> str:
        """Without any folder."""
        return self.file.name if self.file else self.config.recipe.name if self.config else self.name

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """Only of a model that is not a file."""
        source = self.config or self.recipe
        assert source is not None
        return source.sample_shape

    @property
    def takes_pixels(self) -> bool:
        """Whether its recipe says that it takes uint8, and normalises that itself."""
        return self.recipe is not None and self.recipe.dtype == "uint8"

    @property
    def input(self) -> TensorSpec:
        """Only of a model that is not a file."""
        dtype = np.dtype("uint8" if self.takes_pixels else "float32")
        return TensorSpec("input", dtype, (None, *self.sample_shape))

    def for_input(self, dtype: str) -> Self:
        """A timm model takes on its recipe's normalisation for uint8. Any other stays as it is."""
        if dtype != "uint8" or self.file or self.recipe is None:
            return self
        return replace(self, recipe=replace(self.recipe, dtype="uint8"))


def names_a_file(name: str) -> bool:
    """A folder that happens to bear a timm model's name does not hide that model."""
    return os.path.isfile(name) or os.sep in name or Path(name).suffix.lower() in _MODEL_SUFFIXES


def find_model(
    name: str, *, checkpoint: Path | None = None, untrained: bool = False, cfg_options: Sequence[str] = ()
) -> Model:
    """Downloads hub weights that are not yet cached, and exports nothing."""
    if checkpoint is not None and untrained:
        raise UsageError("--checkpoint gives weights and --untrained does without. Pass only one of them.")
    if is_config(name) or (_OPENMMLAB_NAME.search(name) and not names_a_file(name)):
        return _config_model(name, checkpoint, untrained, cfg_options)
    if cfg_options:
        raise UsageError(f"--cfg-options changes an OpenMMLab config, and {name} is not one.")
    if names_a_file(name):
        if checkpoint is not None or untrained:
            raise UsageError(
                f"--checkpoint and --untrained go with a timm model's name or a config, and {name} is a file."
            )
        if is_engine(Path(name)):
            return _engine_model(name)
        file = read_onnx_file(Path(name))
        sha256 = files_sha256([file.path, *file.external_data])
        return Model(
            name, file.recipe, file.untrained, sha256, onnx_file=file.path, config_recipe=file.config_recipe
        )

    name = name.removeprefix(TIMM_PREFIX)
    require_extra("timm", f"The timm model {name}")
    _require_checkpoint(checkpoint)
    recipe, hub_id, hub_files = _timm_entry(name)
    name = recipe.model or name
    if untrained:
        return Model(name, recipe, True, cache_key(name, "untrained"))
    if checkpoint is not None:
        return Model(name, recipe, False, files_sha256([checkpoint]), checkpoint=checkpoint)
    if not hub_id:
        raise WeightsUnavailableError(name, "timm has none on the Hugging Face Hub")
    hub_file = fetch_weights(name, hub_id, hub_files)
    return Model(name, recipe, False, files_sha256([hub_file]), hub_file=hub_file)


def _config_model(name: str, checkpoint: Path | None, untrained: bool, cfg_options: Sequence[str]) -> Model:
    if checkpoint is None and not untrained:
        raise UsageError(
            f"{name} is a config, which has no weights. Pass --checkpoint FILE, or --untrained to time it."
        )
    require_extra("timm", "A model from a config")
    _require_checkpoint(checkpoint)
    config = read_model_config(name, cfg_options)
    sha256 = files_sha256([checkpoint]) if checkpoint else cache_key(config.digest, "untrained")
    return Model(
        name, None, untrained, sha256, checkpoint=checkpoint, config=config, config_recipe=config.recipe
    )


def _require_checkpoint(checkpoint: Path | None) -> None:
    if checkpoint is not None and not checkpoint.is_file():
        cause = "is not a file" if checkpoint.exists() else "does not exist"
        raise BinfeedError(f"The checkpoint {checkpoint} {cause}. Give a PyTorch or safetensors file.")


def is_engine(path: Path) -> bool:
    """By its content where that tells, else by its suffix."""
    start = b""
    with suppress(OSError):
        start = _start_of(path) if path.is_file() else b""
    by_suffix = path.suffix.lower() in _ENGINE_SUFFIXES and not start.startswith(_ONNX_START)
    return by_suffix or start.startswith(_ENGINE_START)


def _engine_model(name: str) -> Model:
    path = Path(name)
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise BinfeedError(f"The engine {path} {cause}. Make one with binfeed build-engine.")
    try:
        start = _start_of(path)
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
    if not start:
        raise BinfeedError(f"The engine {path} is empty. Copy or build it again.")
    if start == _LFS_START:
        raise BinfeedError(f"{path} is only a Git LFS pointer. Fetch the engine with: git lfs pull")
    if (facts := read_engine_facts(path)) is None:
        return Model(name, None, False, files_sha256([path]), engine_file=path)
    return Model(
        name,
        facts.recipe,
        facts.untrained,
        facts.engine_sha256,
        engine_file=path,
        engine_facts=facts,
        config_recipe=facts.config_recipe,
    )


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_LFS_START))


def cache_key(*parts: str) -> str:
    """A hash of `parts` and the versions of the libraries that build and export models."""
    versions = [version(library) for library in ("binfeed", "torch", "timm", "onnx", "onnxscript")]
    return hashlib.sha256(json.dumps([*parts, *versions]).encode()).hexdigest()


def _timm_entry(name: str) -> tuple[ImageRecipe, str | None, list[str]]:
    """A model's recipe, hub repository and weights files. Remembered, since asking timm imports torch."""
    memo = cache_folder("models") / f"{cache_key(name)[:16]}.json"
    with suppress(OSError, ValueError, TypeError, AttributeError, BinfeedError):
        stored, hub_id, hub_files = json.loads(memo.read_bytes())
        if recipe := ImageRecipe.from_json(stored):
            return recipe, hub_id, hub_files
    recipe = timm_recipe(name)
    if recipe in BUILT_IN.values():
        return recipe, f"timm/{recipe.model}", _USUAL_HUB_FILES
    import timm

    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    hub_files = _hub_files(config.hf_hub_filename)
    write_json(memo, [recipe.to_json(), config.hf_hub_id, hub_files])
    return recipe, config.hf_hub_id, hub_files


def _hub_files(named: str | None) -> list[str]:
    """As timm does, prefer the safetensors twin of a pickled file."""
    if named is None:
        return _USUAL_HUB_FILES
    if not named.endswith(".bin"):
        return [named]
    return [named.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors", named]
