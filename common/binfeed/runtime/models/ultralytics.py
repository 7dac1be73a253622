"""Reads what Ultralytics' exporter records of a classifier or a detector."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binfeed.core.decoding import DETECTION
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.recipes.catalog import BY_NAME
from binfeed.recipes.recipe import ImageRecipe

FOLDER_METADATA = "metadata.yaml"

_TASKS = {"classify": "classification", "detect": DETECTION}
_LENGTH_BYTES = 4
_DAMAGE = (SyntaxError, ValueError, TypeError, LookupError, AttributeError, UsageError)


@dataclass(frozen=True)
class UltralyticsMetadata:
    """The metadata of the file `path`. Each value is plain text or a Python literal, as in its ONNX files."""

    path: Path
    values: Mapping[str, str]

    @property
    def task(self) -> str | None:
        return _TASKS.get(self.values.get("task", ""))

    @property
    def class_names(self) -> tuple[str, ...]:
        try:
            names = self._literal("names", {}) if self.task else {}  # {0: 'cat', 1: 'dog'}
            numbered = (
                dict(enumerate(names)) if isinstance(names, list) else {int(n): names[n] for n in names}
            )
            return tuple(str(numbered[index]) for index in range(len(numbered)))
        except _DAMAGE as error:
            raise self._damaged("class names") from error

    @property
    def decoder(self) -> str | None:
        if self.task != DETECTION:
            return None
        if self._is_rt_detr:  # older files, which name no head, may give every class's score instead
            return "rt-detr" if "head" in self.values else None
        try:
            has_nms = self._literal("args", {}).get("nms")
            is_end_to_end = self._literal("end2end", "YOLOv10" in self.values.get("description", ""))
        except _DAMAGE as error:
            raise self._damaged("export's arguments") from error
        return "end2end" if has_nms or is_end_to_end else "yolov8"

    def recipe(self, input_type: str) -> ImageRecipe | None:
        """Give a detector's recipe, unless its pictures are neither RGB nor grey."""
        if self.task != DETECTION or "imgsz" not in self.values:
            return None
        if (order := {"3": "rgb", "1": "grey"}.get(self.values.get("channels", "3"))) is None:
            return None
        changes: dict[str, Any] = {"channel_order": order}
        if input_type == "float16":
            changes["dtype"] = input_type
        if self._is_rt_detr:
            changes["crop_mode"] = "squash"
        try:
            return BY_NAME["yolo"].with_changes({"size": tuple(self._literal("imgsz", None)), **changes})
        except _DAMAGE as error:
            raise self._damaged("pictures' sizes") from error

    @property
    def _is_rt_detr(self) -> bool:
        return bool(
            re.search("rt-?detr", self.values.get("head") or self.values.get("description", ""), re.I)
        )

    def _literal(self, key: str, default: Any) -> Any:
        return ast.literal_eval(self.values[key]) if key in self.values else default

    def _damaged(self, what: str) -> BinfeedError:
        return BinfeedError(f"The {what} in {self.path} are damaged. Export the model again.")


def header_bytes(start: bytes) -> int:
    """Count the bytes before the plan in an engine that begins so: Ultralytics' length and JSON, or none."""
    has_header = start.startswith(b'{"', _LENGTH_BYTES)
    return _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little") if has_header else 0


def engine_metadata(path: Path, start: bytes) -> dict[str, str]:
    """Read the header of an engine that begins with `start`, if it has one."""
    if not (size := header_bytes(start)):
        return {}
    with suppress(ValueError), path.open("rb") as file:
        return _as_text(json.loads(file.read(min(size, path.stat().st_size))[_LENGTH_BYTES:]))
    raise BinfeedError(f"The header of {path} is truncated or damaged. Copy or export it again.")


def folder_metadata(folder: Path) -> dict[str, str]:
    """Read the metadata beside an OpenVINO model. Another tool's file of that name says nothing."""
    import yaml

    with suppress(OSError, yaml.YAMLError):
        if isinstance(stored := yaml.safe_load((folder / FOLDER_METADATA).read_bytes()), dict):
            return _as_text(stored)
    return {}


def _as_text(stored: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in stored.items()}
