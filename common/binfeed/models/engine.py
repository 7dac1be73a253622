"""What binfeed knows of an engine that it built.

It lies in a file beside the engine, so that the engine itself stays loadable by trtexec and Triton.
"""

import hashlib
import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_type_hints

from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.files import write_json
from binfeed.core.progress import warn
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe

_FORMAT_KEY, _FORMAT = "binfeed_engine", 1
_LARGEST_SIDECAR = 1 << 20
_LARGEST_READ = 1 << 24

_State = Literal["unknown", "damaged", "whole", "truncated", "changed"]


@dataclass(frozen=True, kw_only=True)
class EngineMetadata:
    """`model` and `model_sha256` are those of the source. `precision` is text for reports."""

    model: str
    model_sha256: str
    recipe: ImageRecipe | None
    untrained: bool
    precision: str
    tensorrt_version: str
    gpu_name: str
    engine_bytes: int
    engine_sha256: str
    config_recipe: ConfigRecipe | None = None


def sidecar_of(engine: Path) -> Path:
    """Beside the real file, so that a link such as `latest.engine` finds it too."""
    target = Path(os.path.realpath(engine)) if engine.is_symlink() else engine
    return target.with_name(f"{target.name}.json")


def write_engine_facts(engine: Path, facts: EngineMetadata, content: Path | None = None) -> None:
    """`content` is the file with the engine's bytes, while that is still a draft."""
    stored = {field.name: getattr(facts, field.name) for field in fields(facts)}
    stored["recipe"] = facts.recipe.to_json() if facts.recipe else None
    stored["config_recipe"] = facts.config_recipe.to_json() if facts.config_recipe else None
    stored["prefix_hashes"] = _hashes(content or engine)[1]
    write_json(sidecar_of(engine), {_FORMAT_KEY: _FORMAT, **stored})


def read_engine_facts(engine: Path) -> EngineMetadata | None:
    """None unless a sidecar describes these very bytes. Fails where it shows them to be cut short."""
    state, facts = _examine(engine)
    if state == "truncated" and facts:
        raise BinfeedError(
            f"The engine {engine} is truncated: it has {engine.stat().st_size:,} of its "
            f"{facts.engine_bytes:,} bytes. Copy or build it again."
        )
    if state in ("changed", "damaged"):
        cause = "is damaged" if state == "damaged" else f"describes another engine than today's {engine.name}"
        warn(f"{sidecar_of(engine)} {cause}, so the engine's recipe and precision are unknown.")
    return facts if state == "whole" else None


def is_as_built(engine: Path) -> bool:
    return _examine(engine)[0] == "whole"


def refuse_foreign_files(engine: Path) -> None:
    """Fail unless whatever lies in the places of the engine and its sidecar was written by binfeed."""
    way_out = "Move it, or choose another -o."
    if os.path.exists(engine) and _examine(engine)[0] not in ("whole", "truncated"):
        raise BinfeedError(f"{engine} exists, and is not an engine that binfeed built. {way_out}")
    if os.path.lexists(sidecar_of(engine)) and _stored(engine) is None:
        raise BinfeedError(
            f"{sidecar_of(engine)} exists, and binfeed would write the engine's description there. {way_out}"
        )


def _examine(engine: Path) -> tuple[_State, EngineMetadata | None]:
    stored = _stored(engine)
    if stored is None or not engine.is_file():
        return "unknown", None
    try:
        facts = _facts(stored)
        known_prefixes = list(stored["prefix_hashes"])
    except (KeyError, TypeError, ValueError, AttributeError, BinfeedError):
        return "damaged", None
    sha256, prefixes = _hashes(engine)
    if sha256 == facts.engine_sha256:
        return "whole", facts
    cut = engine.stat().st_size < facts.engine_bytes and prefixes == known_prefixes[: len(prefixes)]
    return "truncated" if cut else "changed", facts


def _stored(engine: Path) -> dict[str, Any] | None:
    sidecar = sidecar_of(engine)
    try:
        if not sidecar.is_file() or sidecar.stat().st_size > _LARGEST_SIDECAR:
            return None
        stored = json.loads(sidecar.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and stored.get(_FORMAT_KEY) == _FORMAT else None


def _facts(stored: dict[str, Any]) -> EngineMetadata:
    hints = get_type_hints(EngineMetadata)
    values = {name: stored[name] for name in hints if name != "config_recipe"}
    values["config_recipe"] = ConfigRecipe.from_json(stored.get("config_recipe") or {})
    if values["recipe"] is not None:
        values["recipe"] = ImageRecipe.from_json(values["recipe"])
    if not all(isinstance(values[name], hint) for name, hint in hints.items()):
        raise TypeError("a field of another type")
    return EngineMetadata(**values)


def _hashes(path: Path) -> tuple[str, list[str]]:
    """The file's hash, and those of its first 1, 2, 4, ... bytes, which tell a cut file from another one."""
    digest, done = hashlib.sha256(), 0
    prefixes: list[str] = []
    try:
        with path.open("rb") as file:
            while block := file.read(min(done, _LARGEST_READ) or 1):
                digest.update(block)
                done += len(block)
                if done == 1 << len(prefixes):
                    prefixes.append(digest.hexdigest()[:8])
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
    return digest.hexdigest(), prefixes
