"""A list file as a table in which one column names things, such as files.

Names hold spaces and commas, so the text alone does not tell the separator, or a header from an entry.
The caller's knowledge of the names does.
"""

import csv
import json
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import printable, some_names
from binfeed.data.labels.text import Line

DELIMITERS = "\t;,|"

THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
"""A spreadsheet's thousand, which `whole_number` would take for 1.0."""

Row = tuple[int, list[str]]
Rate = Callable[[str], int]
"""How surely a cell is a name: 0 for not at all."""

_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d)(?!\S)|\S+""")
_REMARK = re.compile(r"\s+#\s.*")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_LONGEST_CELL_LINES = 20
_SAMPLE_LINES = 100
_MOST_KEYS = 200
_ROWS_AT_ONCE = 5000
_LONGEST_NAME_WORDS = 24
_DATA_LIKE = re.compile(r"^\W*\d|\d\d")
_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,3}$")


def split_rows(lines: Sequence[Line], delimiter: str) -> Iterator[Row]:
    """Yield each row that is not empty, without its empty last cells. A quoted cell may span lines."""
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
    """Split a row that has quotes, and count its lines. A quote that nothing closes stays in its cell."""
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


def unquoted(cell: str) -> str:
    cell = cell.strip()
    if cell[:1] in _QUOTES and len(cell) > 1 and cell[-1] == _QUOTES[cell[0]]:
        return cell[1:-1].strip()
    return cell


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def whole_number(cell: str) -> int | None:
    """Read `65`, also as spreadsheets and numpy write it: `65.0`, `65,0`, `6.5e+01`."""
    if is_number(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return int(value)
    return None


def title_key(title: str) -> str:
    """Take case, spaces and punctuation out of a column's title."""
    return re.sub(r"[\W_]+", "", title.casefold())


@dataclass(frozen=True)
class Table:
    """The cells of a list, by column: a million rows would take twice the memory. Short rows are padded.

    `overlong` counts the cells of rows wider than the table, by line. `name_columns` hold names, best first.
    `class_names` name the numbers in a column. `unit` is what `lines` count.
    """

    header: Sequence[str]
    lines: Sequence[int]
    columns: Sequence[list[str]]
    overlong: Mapping[int, int]
    name_columns: Sequence[int]
    above_header: Sequence[Row] = ()
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    unit: str = "line"

    @property
    def width(self) -> int:
        return len(self.columns)

    def column(self, index: int) -> list[str]:
        return self.columns[index] if index < self.width else [""] * len(self.lines)


def parse_table(path: Path, lines: Sequence[Line], rate: Rate) -> Table | None:
    """Split lines at whichever yields names: tabs, semicolons, commas, bars or white space.

    Lines that are JSON objects have their keys as columns. Gives None if no line holds a name.
    """
    rate_once = cache(rate)
    if any(line.lstrip().startswith(('{"', '{ "')) for _, line in lines[:2]):
        table = table_of_objects(_json_lines(path, lines))
        step = max(1, len(lines) // _SAMPLE_LINES)
        some = zip(*(column[:_SAMPLE_LINES] + column[::step] for column in table.columns), strict=True)
        columns = _name_columns(list(some), rate_once)
        return replace(table, name_columns=columns) if columns else None
    sample = [*lines[:_SAMPLE_LINES], *lines[_SAMPLE_LINES :: max(1, len(lines) // _SAMPLE_LINES)]]
    trials = {delimiter: list(split_rows(sample, delimiter)) for delimiter in DELIMITERS}
    trials[" "] = [(number, _cells_around_name(line, rate_once)) for number, line in sample]
    scores = {key: sum(max(map(rate_once, cells)) for _, cells in rows) for key, rows in trials.items()}
    separator = max(scores, key=scores.__getitem__)
    named = [cells for _, cells in trials[separator] if any(map(rate_once, cells))]
    if not named:
        return None
    [(width, _)] = Counter(map(len, named)).most_common(1)
    name_columns = _name_columns(named, rate_once)
    column = name_columns[0]
    rows = _spaced_rows(lines, column, width, rate) if separator == " " else split_rows(lines, separator)
    beginning = list(islice(rows, _ROWS_AT_ONCE))
    first = _first_entry(beginning, column, rate_once)
    above, rows, first_line = beginning[:first], chain(beginning[first:], rows), beginning[first][0]
    header: list[str] = []
    if above and len(above[-1][1]) >= width:
        header = repeated = above.pop()[1]
        rows = (row for row in rows if row[1] != repeated)  # files that were joined repeat it
        if separator == " " and len(header) > width:
            above, header = [*above, (first_line - 1, header)], []
    if above:
        titles = some_names([separator.join(cells) for _, cells in above])
        note(f"The entries of {printable(path)} begin at line {first_line:,}, below the title: {titles}")
    return replace(_by_column(header, rows, max(width, len(header)), name_columns), above_header=above)


def table_of_objects(objects: Iterable[tuple[int, Mapping[str, object]]]) -> Table:
    """Make a table of numbered objects, with a column for each key. Its first is taken to hold the names."""
    lines = array("I")
    columns: dict[str, list[str]] = {}
    for number, values in objects:
        for key in list(values)[:_MOST_KEYS]:
            if key not in columns and len(columns) < _MOST_KEYS:
                columns[key] = [""] * len(lines)
        lines.append(number)
        for key, column in columns.items():
            column.append(cell_text(values.get(key)))
    return Table(list(columns), lines, list(columns.values()), {}, [0])


def cell_text(value: object) -> str:
    """Write a value from JSON or parquet as a list would have it."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else sys.intern(str(value).strip())


def _json_lines(path: Path, lines: Sequence[Line]) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in lines:
        try:
            values = json.loads(line)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise BinfeedError(
                f"{printable(path)} is JSON, but line {number:,} is not one whole object. "
                "Give --labels JSON Lines with an object for each file, or a CSV file."
            )
        yield number, values


def _by_column(header: list[str], rows: Iterator[Row], width: int, name_columns: list[int]) -> Table:
    lines = array("I")
    overlong: dict[int, int] = {}
    columns: list[list[str]] = [[] for _ in range(width)]
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        lines.extend(line for line, _ in some)
        overlong |= {line: len(cells) for line, cells in some if len(cells) > width}
        for index, column in enumerate(columns):
            shared: dict[str, str] = {}  # labels repeat
            texts = (cells[index] if index < len(cells) else "" for _, cells in some)
            column += [shared.setdefault(text, text) for text in texts]
    return Table(header, lines, columns, overlong, name_columns)


def _name_columns(rows: Sequence[Sequence[str]], rate: Rate) -> list[int]:
    """Rank the columns by their distinct names. Labels repeat, though they may be names of files too."""
    scores: Counter[int] = Counter()
    for column, cell in sorted({pair for cells in rows for pair in enumerate(cells)}):
        scores[column] += rate(cell)
    best = max(scores.values(), default=0)
    return [column for column, score in scores.most_common() if 4 * score > best]


def _first_entry(rows: Sequence[Row], column: int, rate: Rate) -> int:
    """Find the first row below the titles. An entry whose file is missing must not pass for one."""
    named = (index for index, (_, cells) in enumerate(rows) if column < len(cells) and rate(cells[column]))
    first = next(named, 0)
    model = rows[first][1]
    with_suffix = column < len(model) and _SUFFIX.search(model[column])
    while first and len(cells := rows[first - 1][1]) == len(model):
        if not (_SUFFIX.search(cells[column]) if with_suffix else _is_like_data(cells, rows[first:])):
            break
        first -= 1
    return first


def _is_like_data(cells: list[str], below: Sequence[Row]) -> bool:
    if any(map(_DATA_LIKE.search, cells)):
        return True
    pairs = (pair for _, other in below if other != cells for pair in zip(cells, other, strict=False))
    return any(cell and cell == other for cell, other in pairs)


def _spaced_rows(lines: Sequence[Line], column: int, width: int, rate: Rate) -> Iterator[Row]:
    for number, line in lines:
        cells = line.split()
        if len(cells) != width or '"' in line or "'" in line or not line.isascii():
            cells = _cells_around_name(line, rate)
            if len(cells) > width > column and not any(map(rate, cells)):
                end = len(cells) - (width - column - 1)  # an unknown name takes the spare words
                cells[column:end] = [" ".join(cells[column:end])]
        yield number, cells


def _cells_around_name(line: str, rate: Rate) -> list[str]:
    """Split a line at spaces, but keep together the words of the name, and those of a class name after it."""
    spans = [word.span() for word in _WORD.finditer(line)]
    words = [unquoted(line[start:end]) for start, end in spans]
    runs = [
        (rate(unquoted(line[spans[first][0] : spans[last][1]])), -first, last)
        for first in range(min(len(spans), 3))
        for last in range(first, min(len(spans), _LONGEST_NAME_WORDS))
    ]
    rating, first, last = max(runs)
    if not rating:
        return words
    rest = _REMARK.sub("", line[spans[last][1] :])
    after = [unquoted(word) for word in _WORD.findall(rest)]
    if len(after) > 1 and not any(map(is_number, after)):
        after = [" ".join(after)]
    return [*words[:-first], unquoted(line[spans[-first][0] : spans[last][1]]), *after]
