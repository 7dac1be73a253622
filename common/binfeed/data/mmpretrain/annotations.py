"""Explains the lines of a text annotation file that mmpretrain stops at, or takes for something else.

binfeed's own list reader is forgiving. Training is not, so this follows mmpretrain's strict rule:
a path, one space, an integer.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable, reason_table
from binfeed.data.labels.text import Line, read_list_bytes

_ENTRY = re.compile(r"(.+?)\s*([\t,;])\s*(-?\d+)")
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon"}
_LONGEST_QUOTE = 80


class CheckedLine(NamedTuple):
    """A line with its fault. `entry` is the line as mmpretrain can read it, if it names a file, `name`."""

    number: int
    entry: str | None
    name: str
    fault: str | None


def check_lines(path: Path, *, labelled: bool) -> list[CheckedLine]:
    """Check every line of the file. One that mmpretrain can read no line of is refused."""
    lines = [_check_line(number, text, labelled) for number, text in _strict_lines(path)]
    if not lines:
        raise BinfeedError(f"The annotation file {printable(path)} is empty. List an image a line.")
    if all(line.fault for line in lines):
        table = reason_table([(f"line {line.number}", line.fault) for line in lines], limit=5)
        form = "a path, one space and an integer label" if labelled else "a path"
        raise BinfeedError(
            f"mmpretrain can read no line of {printable(path)}:\n{table}\nWrite each line as {form}."
        )
    return lines


def misreading(path: str) -> str | None:
    """Say why a path from a list names no file, where the way it was written is to blame."""
    if path != path.rstrip() and os.path.isfile(path.rstrip()):
        return "mmpretrain takes the extra space after the name as part of it"
    if path.endswith((",", ";")) and os.path.isfile(path[:-1]):
        return f"mmpretrain takes the {path[-1]} after the name as part of it"
    if (labels := re.search(r"([\s,;]+-?\d+)+$", path)) and os.path.isfile(path[: labels.start()]):
        return "mmpretrain expects fewer columns, and takes a number as part of the name"
    if '"' in path and os.path.isfile(path.replace('"', "")):
        return "mmpretrain takes the quotes as part of the name"
    if "\\" in path and os.path.isfile(path.replace("\\", "/")):
        return "mmpretrain takes a backslash as part of the name; write /"
    return None


def _strict_lines(path: Path) -> list[Line]:
    """Read the lines as mmpretrain does: as UTF-8, with blank lines and comments."""
    data = read_list_bytes(path, "the annotation file ")
    lines = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if b"\0" in line:
                raise UnicodeError
            lines.append((number, line.decode()))
        except UnicodeError as error:
            cause = "UTF-16 or binary" if b"\0" in line else "not UTF-8"
            raise BinfeedError(
                f"mmpretrain cannot read {printable(path)}: line {number} is {cause}. "
                "Save the file as UTF-8 without BOM."
            ) from error
    return lines


def _check_line(number: int, text: str, labelled: bool) -> CheckedLine:
    if text.startswith("\ufeff"):
        line = _check_line(number, text.lstrip("\ufeff"), labelled)
        bom = "a byte order mark, which mmpretrain takes as part of the name; save as UTF-8 without BOM"
        return line._replace(fault=line.fault or bom)
    if not text.strip():
        return CheckedLine(number, None, "", "a blank line, which stops mmpretrain")
    if not labelled:
        return CheckedLine(number, text, text, None)
    name, space, label = text.strip().rpartition(" ")
    if space and _is_integer(label):
        return CheckedLine(number, text, name, None)
    if entry := _ENTRY.fullmatch(text.strip()):
        fault = f"{_SEPARATORS[entry[2]]} before the label stops mmpretrain, which needs a space"
        return CheckedLine(number, f"{entry[1]} {entry[3]}", entry[1], fault)
    cause = "a header, or no integer label," if number == 1 else "no integer label"
    return CheckedLine(number, None, "", f'{cause} in "{text[:_LONGEST_QUOTE]}", which stops mmpretrain')


def _is_integer(word: str) -> bool:
    try:
        int(word)
    except ValueError:
        return False
    return True
