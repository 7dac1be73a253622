"""TensorRT engines as a kind of model, and what binfeed records of those that it builds.

The record is a sidecar file, so that the engine itself stays loadable by trtexec and Triton.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binfeed.core.checked_json import from_json, load_json
from binfeed.core.decoding import built_in_decoder
from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.files import files_sha256, write_json
from binfeed.core.ownership import require_replaceable
from binfeed.core.progress import note
from binfeed.recipes.recipe import Recipe
from binfeed.runtime.models.model import ENGINE_SUFFIXES, Kind, Model, ModelOptions, names_a_file
from binfeed.runtime.models.model_file import Origin, model_file_start
from binfeed.runtime.models.onnx import FIRST_BYTE, MODEL_KEY, Metadata, read_onnx_file
from binfeed.runtime.models.ultralytics import engine_metadata, header_bytes

_ENGINE_START = b"ftrt"
_TELLING_BYTES = 8
_FORMAT_KEY, _FORMAT = "binfeed_engine", 1
_MODEL_FIELDS = ("recipe", "untrained", "class_names", "task", "decoder", "calibrated_on", "caveats")
_LARGEST_SIDECAR = 1 << 26  # room for the fingerprints of all ImageNet


@dataclass(frozen=True, kw_only=True)
class EngineMetadata:
    """An engine's sidecar. `model` and `model_sha256` are its ONNX file's, and `precision` is for reports."""

    model: str
    model_sha256: str
    recipe: Recipe | None
    untrained: bool
    precision: str
    tensorrt_version: str
    gpu_name: str
    engine_bytes: int
    engine_sha256: str
    class_names: tuple[str, ...] = ()
    task: str | None = None
    decoder: str | None = None
    calibrated_on: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EngineModel(Model):
    """An engine file. Only one that binfeed built has `metadata`, and only Ultralytics' a header."""

    metadata: EngineMetadata | None
    has_header: bool = False

    forms = frozenset({"engine"})
    description = "a TensorRT engine"

    def origin(self) -> Origin | None:
        """Find the origin in the ONNX file that the engine was built from, if that lies beside it."""
        if self.metadata is None:
            return None
        name, sha256 = self.metadata.model, self.metadata.model_sha256
        for path in sorted(self.files[0].resolve().parent.glob("*.onnx")):
            with suppress(BinfeedError):
                file = read_onnx_file(path)
                if file.metadata.get(MODEL_KEY) == name and file.sha256 == sha256:
                    return file.origin
        return None


def is_engine(path: Path) -> bool:
    """Tell an engine by its content where that tells, else by its suffix."""
    start = b""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            start = file.read(_TELLING_BYTES)
    if start.startswith(_ENGINE_START):
        return True
    is_onnx = start.startswith(FIRST_BYTE) and not header_bytes(start)
    return path.suffix.lower() in ENGINE_SUFFIXES and not is_onnx


def _find(name: str, options: ModelOptions) -> Model:
    path = Path(name)
    start = model_file_start(path, "The engine", "Make one with binfeed build-engine.")
    if (metadata := read_sidecar(path)) is None:
        header = engine_metadata(path, start)
        stored = Metadata(path, header).model_fields()
        stored["has_header"] = bool(header)
        return EngineModel(name=name, sha256=files_sha256([path]), files=[path], metadata=None, **stored)
    stored = {field: getattr(metadata, field) for field in _MODEL_FIELDS}
    return EngineModel(name=name, sha256=metadata.engine_sha256, files=[path], metadata=metadata, **stored)


KIND = Kind(EngineModel.description, lambda name: names_a_file(name) and is_engine(Path(name)), _find)


def sidecar_of(engine: Path) -> Path:
    """Name the sidecar, which lies beside the real file so that a link such as `latest.engine` finds it."""
    target = Path(os.path.realpath(engine)) if engine.is_symlink() else engine
    return target.with_name(f"{target.name}.json")


def write_sidecar(engine: Path, metadata: EngineMetadata) -> None:
    recipe = metadata.recipe.to_json() if metadata.recipe else None
    stored = vars(metadata) | {"recipe": recipe, "caveats": list(map(vars, metadata.caveats))}
    write_json(sidecar_of(engine), {_FORMAT_KEY: _FORMAT, **stored})


def read_sidecar(engine: Path) -> EngineMetadata | None:
    """Read the sidecar, if it describes these very bytes. Fails where it is damaged."""
    metadata = _metadata(engine)
    if metadata and files_sha256([engine]) != metadata.engine_sha256:
        note(
            f"{sidecar_of(engine)} describes another engine than today's {engine.name}, so it is not used. "
            f"That one had {metadata.engine_bytes:,} bytes, and this has {engine.stat().st_size:,}."
        )
        return None
    return metadata


def is_as_built(engine: Path) -> bool:
    """Whether the engine is the one that its sidecar describes."""
    with suppress(BinfeedError):
        if engine.is_file() and (metadata := _metadata(engine)):
            return files_sha256([engine]) == metadata.engine_sha256
    return False


def require_own_engine(engine: Path) -> None:
    """Refuse whatever binfeed did not write in the places of an engine and its sidecar."""
    way_out = "Move it, or choose another -o."
    require_replaceable([engine], is_as_built, what="an engine that binfeed built", way_out=way_out)
    require_replaceable([sidecar_of(engine)], _stored, what="an engine's description", way_out=way_out)


def _metadata(engine: Path) -> EngineMetadata | None:
    if (stored := _stored(sidecar_of(engine))) is None:
        return None
    try:
        stored = _upgrade(stored)
        recipe, decoder = Recipe.from_json(stored["recipe"] or {}), built_in_decoder(stored.get("decoder"))
        return from_json(EngineMetadata, stored | {"recipe": recipe, "decoder": decoder})
    except (KeyError, ValueError, AttributeError, BinfeedError) as error:
        raise BinfeedError(
            f"{sidecar_of(engine)} is damaged, and it holds the engine's recipe and classes. Copy it again, "
            "or remove it to run the engine without them."
        ) from error


def _upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring an older sidecar to today's form. It kept a config's recipe under a key of its own."""
    return stored | {"recipe": stored["recipe"] or stored.get("config_recipe")}


def _stored(sidecar: Path) -> dict[str, Any] | None:
    with suppress(BinfeedError):
        if sidecar.is_file() and sidecar.stat().st_size <= _LARGEST_SIDECAR:
            return load_json(sidecar, "", newest_format=_FORMAT, key=_FORMAT_KEY)
    return None
