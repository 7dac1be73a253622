"""Splits lines into cells, and reads the numbers in them."""

import csv
import re
from collections.abc import Iterator, Sequence

from binfeed.datasets.lists.lines import Line

DELIMITERS = "\t;,|"

Row = tuple[int, list[str]]

_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d)(?!\S)|\S+""")
_REMARK = re.compile(r"\s+#\s.*")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_LONGEST_CELL_LINES = 20


def split_rows(lines: Sequence[Line], delimiter: str) -> Iterator[Row]:
    """Each row that is not empty, without its empty last cells. A quoted cell may span lines."""
    resume = 0
    for index, (number, line) in enumerate(lines):
        if index < resume:
            continue
        if '"' in line:
            cells, used = _quoted_cells(lines, index, delimiter)
            resume = index + used
        else:
            cells = line.split(delimiter)
        cells = [unquoted(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _quoted_cells(lines: Sequence[Line], first: int, delimiter: str) -> tuple[list[str], int]:
    """Also returns the number of lines used. A quote that nothing closes properly stays in its cell."""
    line = text = lines[first][1]
    try:
        if line.count('"') % 2 == 0:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1
        for used, (_, more) in enumerate(lines[first + 1 : first + _LONGEST_CELL_LINES], 2):
            text += f"\n{more}"
            if more.count('"') % 2:
                return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True)), used
    except csv.Error:
        pass
    return line.split(delimiter), 1


def word_spans(line: str) -> list[tuple[int, int]]:
    """Where each word or quoted phrase lies."""
    return [word.span() for word in _WORD.finditer(line)]


def without_remark(line: str) -> str:
    return _REMARK.sub("", line)


def unquoted(cell: str) -> str:
    cell = cell.strip()
    if cell[:1] in _QUOTES and len(cell) > 1 and cell[-1] == _QUOTES[cell[0]]:
        return cell[1:-1].strip()
    return cell


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def whole_number(cell: str) -> int | None:
    """`65`, or as spreadsheets and numpy write it: `65.0`, `65,0`, `6.5e+01`."""
    if is_number(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return None


def title_key(title: str) -> str:
    """A column's title without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", title.casefold())
