"""Reads one output file: text, raw values, .npy, or trtexec's JSON."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import byte_size, counted, some_names

RAW = ".bin"
SUFFIXES = (RAW, ".txt", ".npy", ".json")

_LARGEST_TEXT_BYTES = 1 << 29
_BEGINNING_BYTES = 1024
# C++ streams write these bare, which is not JSON.
_NOT_FINITE = re.compile(r"(?<=[\[,\s])-?(?:nan(?:\(\w*\))?|inf)(?=[\s,\]])")


class BadOutputError(BinfeedError):
    """One file cannot be used. The message is the reason, and leaves the file's name out."""


class Values(NamedTuple):
    """A file's numbers, or a raw file's bytes. `width` is the length of a row, where the file tells it."""

    array: NDArray[Any]
    width: int | None


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def read_values(path: Path, output_name: str | None) -> Values:
    try:
        if not path.stat().st_size:
            raise BadOutputError("short: the file is empty")
        suffix = suffix_of(path.name)
        if suffix == RAW:
            return Values(np.memmap(path, np.uint8, mode="r"), None)
        if suffix == ".txt":
            return _text(path)
        array = _npy(path) if suffix == ".npy" else _trtexec(path, output_name)
    except OSError as error:
        raise BadOutputError(f"cannot be read: {error.strerror or error}") from error
    # [rows, 1000, 1, 1] is rows of 1,000.
    width = next((side for side in reversed(array.shape[1:]) if side != 1), 1)
    return Values(array, width if array.ndim > 1 else None)


def begins_with_number(path: Path) -> bool:
    """Tells a text output from a log, which may begin with a date but goes on with words."""
    try:
        with path.open("rb") as file:
            lines = _lines(file.read(_BEGINNING_BYTES))
    except OSError:
        return False
    words = lines[0][1].split()[:3] if lines else []
    return bool(words) and all(map(_is_number, words))


def _text(path: Path) -> Values:
    data = _contents(path)
    if not (lines := _lines(data)):
        raise BadOutputError("short: it holds no numbers")
    try:
        array = np.loadtxt([line for _, line in lines], np.float32, comments=None, ndmin=2)
    except ValueError as error:
        raise BadOutputError(_text_fault(lines)) from error
    # msame and ais_bench put a space after every value, and what is left of 1.5e-07 is a number too.
    if data.endswith(lines[-1][1].encode()) and re.search(rb"[0-9] \r?\n", data):
        raise BadOutputError(f"short: it ends within a number, on line {lines[-1][0]:,}")
    # One line, or a number a line, may be any number of rows.
    return Values(array, None if 1 in array.shape else array.shape[1])


def _text_fault(lines: Sequence[tuple[int, str]]) -> str:
    width = len(lines[0][1].split())
    for number, line in lines:
        words = line.split()
        if (word := next((word for word in words if not _is_number(word)), None)) is not None:
            if number == lines[-1][0] and word == words[-1] and _is_number(f"{word}0"):
                return f"short: it ends within a number, on line {number:,}"
            return f"line {number:,} has {word[:30]!r}: use numbers such as -1.5, with spaces between them"
        if len(words) != width:
            held = (
                f"line {number:,} has {counted(len(words), 'value')}, and line {lines[0][0]:,} has {width:,}"
            )
            return f"short: {held}"
    return "it is not rows of numbers with spaces between them"


def _lines(data: bytes) -> list[tuple[int, str]]:
    numbered = enumerate(map(str.strip, _decoded(data).splitlines()), 1)
    return [(number, line) for number, line in numbered if line and not line.startswith("#")]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _npy(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy evaluates the header, which fails in many ways
        raise BadOutputError(f"short, or not a .npy array of numbers ({str(error)[:80]})") from error
    if array.dtype.kind not in "fiu" or not array.size:
        raise BadOutputError(f"it holds {counted(array.size, 'value')} of {array.dtype}, and no scores")
    return array


def _trtexec(path: Path, output_name: str | None) -> NDArray[Any]:
    """A list of {name, dimensions: "16x1000", values}, in an order that means nothing."""
    text = _decoded(_contents(path))
    try:
        listed = json.loads(_NOT_FINITE.sub("NaN", text) if "nan" in text or "inf" in text else text)
        outputs = {str(output["name"]): output for output in listed}
        output = outputs[_chosen(path, sorted(outputs), output_name)]
        shape = tuple(map(int, re.findall("[0-9]+", output["dimensions"])))
        with np.errstate(over="ignore"):
            array = np.array(output["values"], np.float32)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise BadOutputError("short, or not the JSON of trtexec --exportOutput") from error
    if not array.size or array.size % (math.prod(shape) or array.size + 1):
        raise BadOutputError(
            f"short: {counted(array.size, 'value')} for the dimensions {output['dimensions']}"
        )
    # An engine with an implicit batch leaves that axis out of its dimensions.
    return array.reshape(-1, *shape)


def _chosen(path: Path, names: Sequence[str], output_name: str | None) -> str:
    if output_name is None and len(names) <= 1:
        return names[0]
    if output_name not in names:
        raise BinfeedError(
            f"{path} holds the model's {'outputs' if names[1:] else 'output'} {some_names(names, 10)}. "
            "Say which has the class scores, with --output-name NAME."
        )
    return str(output_name)


def _contents(path: Path) -> bytes:
    if (size := path.stat().st_size) > _LARGEST_TEXT_BYTES:
        raise BadOutputError(f"{byte_size(size)} of text, and the limit is {byte_size(_LARGEST_TEXT_BYTES)}")
    return path.read_bytes()


def _decoded(data: bytes) -> str:
    """UTF-8, or the UTF-16 that PowerShell redirects into."""
    return data.decode(json.detect_encoding(data), errors="replace")
