"""Turns stored JSON back into dataclasses, checking each value against its annotation."""

import math
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Stored = TypeVar("Stored")


def from_json(kind: type[Stored], stored: dict[str, Any]) -> Stored:
    """Raises ValueError, or TypeError for a missing field. Unknown keys are ignored, so a format can grow."""
    hints = get_type_hints(kind)
    return kind(**{name: _checked(hints[name], stored[name], name) for name in hints if name in stored})


def _checked(hint: Any, value: Any, name: str) -> Any:
    container, parts = get_origin(hint), get_args(hint)
    if container is UnionType:  # always `X | None`
        return None if value is None else _checked(parts[0], value, name)
    if container is list and isinstance(value, list):
        return [_checked(parts[0], item, name) for item in value]
    if container is dict and isinstance(value, dict):
        return {key: _checked(parts[1], item, name) for key, item in value.items()}
    if isinstance(hint, type) and is_dataclass(hint) and isinstance(value, dict):
        return from_json(hint, value)
    if hint is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif hint is Any or type(value) is hint:
        return value
    raise ValueError(f"{name} cannot be {value!r:.40}")
