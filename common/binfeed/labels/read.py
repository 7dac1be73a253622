"""Reads a list into entries: a line number, a file's name and a label, as they are written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import printable, some_names
from binfeed.labels.dataset import BAD_ENTRY, Fault
from binfeed.labels.imagenet import bare_labels, image_name, is_wnid, wordnet_ids
from binfeed.labels.match import SourceMatcher
from binfeed.labels.table import Table, parse_table, title_key, whole_number
from binfeed.labels.text import Line

_NAME_TITLE = re.compile(
    r"(frames?(?=..))?(image|img|video|clip|file|rel|relative|full)*(path|name|file|id|dir|directory|folder)?s?"
)
_COUNT_TITLES = {
    "offset": re.compile(r"offset|(start|first)(frame|index)?"),
    "total_frames": re.compile(r"(total|num|n|numberof)?frames|(frame)?count|length"),
}
_LABEL_TITLE = re.compile(
    r"(true|gt)?(label|class|category|target|synset|wnid|groundtruth|gt|y|predictionstring)"
    r"(e?s)?(id|idx|index|name|number|num|no)?"
)
_ROW_NUMBER_TITLE = re.compile(r"|unnamed\d+|index|idx|id|row|no|nr")
_OTHER_TITLE = re.compile(
    r"split|set|subset|partition|phase|usage|fold|is(valid|val|train|training|test)|caption|description|url"
    r"|(image|img|file)?(width|height|size|bytes|format)|md5(sum)?|sha\d*|hash|checksum|date|time|timestamp"
    r"|pred|predicted|prediction|score|confidence"
)
_LAST_NUMBERS = re.compile(r"(?<![\s,;|])(?:[\s,;|]+-?\d+(?:\.0+)?){1,1000}[\s,;|]*$")
_BOX_NUMBERS = 4
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# One image for each of ImageNet's classes, in order, looks just like row numbers.
_MOST_CLASSES_IN_A_ROW = 1001


@dataclass(frozen=True)
class Entries:
    """A list by column. `labels` is None for a list of names alone, and `faults` are by line number.

    `counts` are the columns between a name and its label, such as "total_frames".
    """

    lines: Sequence[int]
    names: Sequence[str]
    labels: Sequence[str] | None
    faults: Mapping[int, Fault] = field(default_factory=dict)
    counts: Mapping[str, Sequence[str]] = field(default_factory=dict)


class UnmatchedListError(BinfeedError):
    """A list names none of the dataset's files. `fault` is the message without its way out."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault}Give the folder that its paths start from, or another list.")
        self.fault = fault


def read_entries(
    path: Path,
    lines: Sequence[Line],
    matcher: SourceMatcher,
    suffixes: tuple[str, ...],
    *,
    counts: Sequence[str] = (),
    several_labels: bool = False,
) -> Entries:
    """Find the columns in the `lines` of the list `path`. Several labels on a line are joined by spaces."""
    if not lines:
        raise BinfeedError(f"{printable(path)} is empty. Give a list with a line for each {matcher.noun}.")
    if lines[0][1].lstrip().startswith(("{", '["', "[{", "[[", "<")) or lines[0][1].strip() == "[":
        raise BinfeedError(f"{printable(path)} is JSON or XML. Give a list such as val.txt, or a CSV file.")
    bare = bare_labels(lines)
    if bare and (matcher.matches(image_name(1)) or not any(matcher.matches(cell) for _, cell in bare[:20])):
        names = [image_name(position) for position in range(1, len(bare) + 1)]
        return Entries([line for line, _ in bare], names, *wordnet_ids(path, matcher.root, bare))
    more_labels: dict[int, str] = {}
    if several_labels:  # a table's rows are of one width
        cut = [(number, *_cut_after(line, len(counts) + 1)) for number, line in lines]
        lines, more_labels = [row[:2] for row in cut], {number: rest for number, _, rest in cut}
    table = parse_table(path, lines, lambda cell: matcher.rate(cell, suffixes))
    if table is None:
        raise UnmatchedListError(
            f"{printable(path)} names no {matcher.noun} in {printable(matcher.root)}. "
            f"Line {lines[-1][0]:,} is: {printable(lines[-1][1][:100])}\n"
        )
    cause = f"where the others have {table.width}; quote a name that holds the separator"
    faults = {
        line: Fault(BAD_ENTRY, f"has {count} fields, {cause}") for line, count in table.overlong.items()
    }
    if not (counts or several_labels):
        name = _name_column(path, table)
        label = _label_column(path, table, name)
        return Entries(
            table.lines, table.column(name), None if label is None else table.column(label), faults
        )
    name_cells, *columns = map(table.column, _columns_in_order(path, table, counts))
    rows = zip(*columns[len(counts) :], (more_labels.get(line, "") for line in table.lines), strict=True)
    labels = [" ".join(filter(None, cells)) for cells in rows]
    counted = dict(zip(counts, columns, strict=False))
    return Entries(table.lines, name_cells, labels if any(labels) else None, faults, counted)


def _cut_after(line: str, count: int) -> tuple[str, str]:
    """Cut the line after `count` of the numbers that end it."""
    last = _LAST_NUMBERS.search(line)
    numbers = list(re.finditer(r"[-\d.]+", last[0])) if last else []
    end = last.start() + numbers[count - 1].end() if last and len(numbers) > count else len(line)
    return line[:end], line[end:]


def _columns_in_order(path: Path, table: Table, counts: Sequence[str]) -> list[int]:
    """Find the columns of the name, the counts and the labels: by their titles, or else in that order."""
    titles = [title_key(title).rstrip("0123456789") for title in table.header]
    patterns = [*(_COUNT_TITLES[count] for count in counts), _LABEL_TITLE]
    *counted, labels = ([c for c, title in enumerate(titles) if one.fullmatch(title)] for one in patterns)
    name = min(_titled_names(table) or table.name_columns) if titles else 0
    if labels and all(len(columns) == 1 for columns in counted):
        return [name, *(column for [column] in counted), *labels]
    in_place = all(columns in ([], [place]) for place, columns in enumerate(counted, name + 1))
    if not in_place or any(column <= name + len(counts) for column in labels):
        raise BinfeedError(
            f"Cannot tell the columns of {printable(path)}: {some_names(table.header, 8)}. "
            f"Put them in the order {', '.join(['path', *counts, 'label'])}, or give them those titles."
        )
    return list(range(name, max(table.width, name + 1 + len(counts))))


def _titled_names(table: Table) -> list[int]:
    return [c for c in table.name_columns if (title := _title(table, c)) and _NAME_TITLE.fullmatch(title)]


def _name_column(path: Path, table: Table) -> int:
    """Find the column of file names.

    Where files are named by number, row numbers and labels fit files too. Then the header decides.
    """
    columns = table.name_columns
    if len(columns) == 1 or any("." in cell for cell in table.column(columns[0])[:20]):
        return columns[0]
    if len(titled := _titled_names(table)) == 1:
        return titled[0]
    if table.width == 2 and not table.header:
        return 0
    raise BinfeedError(
        f"In {printable(path)}, several columns could name the files: {_described(table, columns)}. "
        "Add a header that calls one path."
    )


def _label_column(path: Path, table: Table, name_column: int) -> int | None:
    """Find the column that is titled as a label, or else the only one that can be a label."""
    columns = [c for c in range(table.width) if c != name_column]
    if columns == [0] and not table.header and len(table.lines) > 2 and _rises(table.column(0)):
        raise BinfeedError(
            f"In {printable(path)}, {_described(table, columns)} could hold row numbers or labels. "
            "Add a header that calls it index or label."
        )
    titled = [c for c in columns if _LABEL_TITLE.fullmatch(_title(table, c))]
    candidates = titled or [c for c in columns if _may_hold_labels(table, c, name_column)]
    if len(candidates) > 1 and titled:
        candidates = _number_of_named_class(table, titled) or titled
    elif len(candidates) == 1 + _BOX_NUMBERS and is_wnid(table.column(candidates[0])[0]):
        candidates = candidates[:1]
    elif columns and not candidates:
        for line, cells in table.above_header:
            if len(cells) == table.width and any(_LABEL_TITLE.fullmatch(title_key(cell)) for cell in cells):
                raise BinfeedError(
                    f"{printable(path)} has a header at line {line:,}, and another row of titles or units "
                    "below it. Remove that row."
                )
        note(
            f"{printable(path)} is read for its file names alone, as this is no label: "
            f"{_described(table, columns)}. If it is, add a header that calls it label."
        )
    if len(candidates) > 1:
        raise BinfeedError(
            f"In {printable(path)}, several columns could be the label: {_described(table, candidates)}. "
            "Remove the others, or give the file a header in which only one is called label or class."
        )
    if candidates and table.header and not titled:
        note(f"The labels in {printable(path)} are taken from {_described(table, candidates)}.")
    return candidates[0] if candidates else None


def _may_hold_labels(table: Table, column: int, name_column: int) -> bool:
    cells, title = table.column(column), _title(table, column)
    values = {cell.lower() for cell in cells}
    if not any(values) or _OTHER_TITLE.fullmatch(title) or (values <= _SPLITS and len(values) > 1):
        return False
    if len(values) == len(cells) > _MOST_CLASSES_IN_A_ROW and _rises(cells):
        return False
    if table.header:
        return not _ROW_NUMBER_TITLE.fullmatch(title) or (column > name_column and len(values) < len(cells))
    return column > 0 or table.width == 2 or not _rises(cells)


def _rises(cells: Sequence[str]) -> bool:
    """Whether the cells are rising numbers, as row numbers are even after rows were filtered out."""
    return all(map(str.isdecimal, cells)) and all(float(a) < float(b) for a, b in pairwise(cells))


def _number_of_named_class(table: Table, columns: Sequence[int]) -> list[int]:
    """Find the one column of numbers, if the others name the same classes row by row."""
    cells = [table.column(column) for column in columns]
    numeric = [c for c, values in zip(columns, cells, strict=True) if whole_number(values[0]) is not None]
    classes = len(set(zip(*cells, strict=True)))
    return numeric if len(numeric) == 1 and all(len(set(values)) == classes for values in cells) else []


def _title(table: Table, column: int) -> str:
    return title_key(table.header[column]) if column < len(table.header) else ""


def _described(table: Table, columns: Sequence[int]) -> str:
    names = [
        f"{table.header[c] if _title(table, c) else f'column {c + 1}'} ({table.column(c)[0]})"
        for c in columns
    ]
    return f"{some_names(names, 6)} at line {table.lines[0]:,}"
