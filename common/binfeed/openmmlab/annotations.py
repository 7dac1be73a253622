"""Explains the lines of a text annotation file that mmpretrain stops at, or takes for something else.

binfeed's own list reader is forgiving. Training is not, so this follows mmpretrain's strict rule:
a path, one space, an integer.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.text import printable, reason_table

_ENTRY = re.compile(r"(.+?)\s*([\t,;])\s*(-?\d+)")
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon"}
_LONGEST_QUOTE = 80


class Line(NamedTuple):
    """`entry` is the line as mmpretrain can read it, if it names a file at all. `name` is that file."""

    number: int
    entry: str | None
    name: str
    fault: str | None


def read_lines(path: Path, *, labelled: bool) -> list[Line]:
    """Every line, of which mmpretrain must be able to read one."""
    lines = [_judge(number, text, labelled) for number, text in enumerate(_texts(path), 1)]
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
    """Why a path from a list names no file, where the way it was written is to blame."""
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


def _texts(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
                    encoding = "UTF-16 or binary" if "\0" in text else "not UTF-8"
                    raise BinfeedError(
                        f"mmpretrain cannot read {printable(path)}: line {number} is {encoding}. "
                        "Save the file as UTF-8 without BOM."
                    )
                yield text.removesuffix("\n")
    except OSError as error:
        raise BinfeedError(
            f"Cannot read the annotation file {printable(path)}: {describe_os_error(error)}"
        ) from error


def _judge(number: int, text: str, labelled: bool) -> Line:
    if text.startswith("\ufeff"):
        line = _judge(number, text.lstrip("\ufeff"), labelled)
        bom = "a byte order mark, which mmpretrain takes as part of the name; save as UTF-8 without BOM"
        return line._replace(fault=line.fault or bom)
    if not text.strip():
        return Line(number, None, "", "a blank line, which stops mmpretrain")
    if not labelled:
        return Line(number, text, text, None)
    name, space, label = text.strip().rpartition(" ")
    if space and _is_integer(label):
        return Line(number, text, name, None)
    if entry := _ENTRY.fullmatch(text.strip()):
        fault = f"{_SEPARATORS[entry[2]]} before the label stops mmpretrain, which needs a space"
        return Line(number, f"{entry[1]} {entry[3]}", entry[1], fault)
    cause = "a header, or no integer label," if number == 1 else "no integer label"
    return Line(number, None, "", f'{cause} in "{text[:_LONGEST_QUOTE]}", which stops mmpretrain')


def _is_integer(word: str) -> bool:
    try:
        int(word)
    except ValueError:
        return False
    return True
