"""Outputs that any script can write, named after their inputs: NumPy arrays, text and raw values.

Other vendors' modules use these file types under names of their own.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from binfeed.core.errors import BinfeedError, first_line, require_file
from binfeed.core.names import decode_text
from binfeed.core.progress import Remarks
from binfeed.core.text import byte_size, counted
from binfeed.runtime.vendors.formats import (
    BadOutputError,
    FaultKind,
    FileType,
    Timings,
    Values,
    VendorFormat,
    files_named,
    milliseconds,
)

TIMES = "times.txt"

_LARGEST_TEXT_BYTES = 1 << 29
_BEGINNING_BYTES = 1024
_ROW_ENDING_IN_SPACE = re.compile(r"[0-9] \r?\n")

_Line = tuple[int, str]


def read_text(path: Path) -> str:
    """Read and decode a whole output file, or raise BadOutputError."""
    if (size := path.stat().st_size) > _LARGEST_TEXT_BYTES:
        raise BadOutputError(f"{byte_size(size)} of text, and the limit is {byte_size(_LARGEST_TEXT_BYTES)}")
    return decode_text(path.read_bytes())


def read_times(path: Path, samples_a_call: int, remarks: Remarks) -> Timings:
    """Read a plain list of milliseconds, a call's on each line."""
    way_out = "Write one call's milliseconds on each line, such as 12.5."
    require_file(path, "The list of times", way_out)
    try:
        lines = _lines(read_text(path))
        if bad := [(number, line) for number, line in lines if not _is_number(line)]:
            raise ValueError(f"line {bad[0][0]:,} has {bad[0][1][:30]!r}")
        call_ms = milliseconds([float(line) for _, line in lines])
    except (OSError, ValueError, BadOutputError) as error:
        raise BinfeedError(f"{path} cannot be used: {first_line(error)}. {way_out}") from error
    remarks.note(
        f"The timings are the device's own, from {path.name}, for {counted(samples_a_call, 'sample')} a call."
    )
    return Timings(call_ms, samples_a_call, includes_copies=True)


def _read_raw(path: Path, _output_name: str | None) -> Values:
    return Values(np.memmap(path, np.uint8, mode="r"), None)


def _read_npy(path: Path, _output_name: str | None) -> Values:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy evaluates the header, which fails in many ways
        raise BadOutputError(f"short, or not a .npy array of numbers ({str(error)[:80]})") from error
    if array.dtype.kind not in "fiu" or not array.size:
        raise BadOutputError(f"it holds {counted(array.size, 'value')} of {array.dtype}, and no scores")
    return Values.shaped(array)


def _read_rows(path: Path, _output_name: str | None) -> Values:
    text = read_text(path)
    if not (lines := _lines(text)):
        raise BadOutputError("it holds no numbers", FaultKind.SHORT)
    try:
        array = np.loadtxt([line for _, line in lines], np.float32, comments=None, ndmin=2)
    except ValueError as error:
        raise _why_not_rows(lines) from error
    # What is left of a cut 1.5e-07 is a number too, so only the space missing after it shows the cut.
    last_number, last_line = lines[-1]
    if text.endswith(last_line) and _ROW_ENDING_IN_SPACE.search(text):
        raise _cut_within_number(last_number)
    # One line, or a number a line, may be any number of rows.
    return Values(array, None if 1 in array.shape else array.shape[1])


def _why_not_rows(lines: Sequence[_Line]) -> BadOutputError:
    """Find the first line that has a word which is no number, or another length than the first line."""
    first_line, width = lines[0][0], len(lines[0][1].split())
    for number, line in lines:
        words = line.split()
        if (word := next((word for word in words if not _is_number(word)), None)) is not None:
            if number == lines[-1][0] and word == words[-1] and _is_number(f"{word}0"):
                return _cut_within_number(number)
            return BadOutputError(
                f"line {number:,} has {word[:30]!r}: use numbers such as -1.5, with spaces between them"
            )
        if len(words) != width:
            return BadOutputError(
                f"line {number:,} has {counted(len(words), 'value')}, and line {first_line:,} has {width:,}",
                FaultKind.SHORT,
            )
    return BadOutputError("it is not rows of numbers with spaces between them")


def _cut_within_number(line_number: int) -> BadOutputError:
    return BadOutputError(f"it ends within a number, on line {line_number:,}", FaultKind.SHORT)


def _begins_with_numbers(path: Path) -> bool:
    """Tell a text output from a log, which may begin with a date but goes on with words."""
    try:
        with path.open("rb") as file:
            lines = _lines(decode_text(file.read(_BEGINNING_BYTES)))
    except OSError:
        return False
    return bool(lines) and all(map(_is_number, lines[0][1].split()[:3]))


def _lines(text: str) -> list[_Line]:
    """List the lines that are neither blank nor comments, each with its number."""
    numbered = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in numbered if line and line[0] != "#"]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


NPY = FileType(name="npy", suffix=".npy", read=_read_npy, may_hold_whole_set=True)
TEXT = FileType(name="text", suffix=".txt", read=_read_rows, holds_values=_begins_with_numbers)
RAW = FileType(name="raw", suffix=".bin", read=_read_raw, raw=True)

FORMATS = tuple(
    VendorFormat(
        tool=each.name,
        file_type=each,
        find_files=files_named("(?P<input>.+)"),
        example="{}",
        is_proven=lambda folder: False,
    )
    for each in (NPY, TEXT, RAW)
)
