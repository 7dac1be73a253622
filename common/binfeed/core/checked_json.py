"""Reads the JSON that binfeed stores, checking each value against its annotation."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from binfeed.core.errors import BinfeedError, describe_os_error

Stored = TypeVar("Stored")
Positive = Annotated[int, msgspec.Meta(ge=1)]


class DamagedFileError(BinfeedError):
    """A file that binfeed wrote is missing, or no longer says what its format requires."""


def from_json(kind: type[Stored], stored: object) -> Stored:
    """Turn parsed JSON into `kind`, or raise ValueError. Unknown keys are ignored, so a format can grow."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`", "").replace(" - at $.", " at ")) from error


@contextmanager
def parsing(path: Path, way_out: str) -> Iterator[None]:
    """Report whatever goes wrong while `path` is read and checked as damage to that file."""
    try:
        yield
    except (FileNotFoundError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        raise DamagedFileError(f"{path} is damaged: {cause}. {way_out}") from error
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error


def load_json(path: Path, way_out: str, *, newest_format: int, key: str = "format") -> dict[str, Any]:
    """Read a JSON object whose format number, under `key`, is one that this version reads."""
    with parsing(path, way_out):
        stored: dict[str, Any] = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
        if type(version := stored[key]) is not int or version < 1:
            raise ValueError(f"{key} is {version!r:.40}, not a positive whole number")
    if version > newest_format:
        raise BinfeedError(
            f"{path} has format {version}, and this binfeed reads up to format {newest_format}. "
            "Upgrade binfeed."
        )
    return stored


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text:.40}, which is not a finite number")
    return number
