"""Reads a label file into entries: a line number, a file's name and a label, as they are written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import printable, some_names
from binfeed.labels.imagenet import is_wnid
from binfeed.labels.match import SourceMatcher
from binfeed.labels.table import DELIMITERS, Table, is_number, parse_table, title_key, unquoted, whole_number
from binfeed.labels.text import Line, read_lines

_FIRST_DEVKIT_ID = 490
_DEVKIT_NAME = re.compile(r"ground.?truth", re.IGNORECASE)
_DEVKIT_FOLDERS = (".", "data", "ILSVRC2012_devkit_t12/data")


def image_name(position: int) -> str:
    return f"ILSVRC2012_val_{position:08d}"


def bare_labels(lines: Sequence[Line]) -> list[Line]:
    """The lines below any title, if they are only numbers or only WordNet ids."""
    beginning = [_cell(line) for _, line in lines[:20]]
    first = next((index for index, cell in enumerate(beginning) if _is_label(cell)), None)
    if first is None or not all(map(_is_label, beginning[first:])):
        return []
    return [(number, cell) for number, line in lines[first:] if (cell := _cell(line))]


def is_devkit_file(path: Path, labels: Sequence[Line]) -> bool:
    return bool(_DEVKIT_NAME.search(path.name)) or whole_number(labels[0][1]) == _FIRST_DEVKIT_ID


def devkit_wnids(path: Path, root: Path) -> dict[int, str]:
    """The WordNet id of each devkit id, from the meta.mat that lies near the label file or the images."""
    near = (path.parent, path.resolve().parent, root, root.absolute().parent, root.resolve().parent)
    places = (folder / inside / "meta.mat" for folder in near for inside in _DEVKIT_FOLDERS)
    meta = next((place for place in places if place.is_file()), None)
    if meta is None:
        raise BinfeedError(
            f"{printable(path)} holds the devkit's ids, which are not in a model's class order, and "
            "meta.mat, which translates them, is not beside it. Copy it from ILSVRC2012_devkit_t12/data, "
            "or use val.txt or LOC_val_solution.csv."
        )
    from scipy.io import loadmat

    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"]
        wnids = {int(s["ILSVRC2012_ID"]): str(s["WNID"]) for s in synsets if not s["num_children"]}
    except Exception as error:  # scipy reports damage as almost any exception
        raise BinfeedError(
            f"{printable(meta)} is not the 2012 devkit's list of classes ({printable(error)}). "
            "Copy it again from ILSVRC2012_devkit_t12/data."
        ) from error
    note(f"{printable(path)} holds the devkit's ids, which {printable(meta)} translates.")
    return wnids


def _is_label(cell: str) -> bool:
    """`7,1` is a file and its label."""
    return (is_number(cell) and "," not in cell) or is_wnid(cell)


def _cell(line: str) -> str:
    return unquoted(line.strip(DELIMITERS + " "))


_NAME_TITLE = re.compile(r"(image|img|video|file|rel|relative|full)*(path|name|file|id)?s?")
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
_BOX_NUMBERS = 4
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# One image for each of ImageNet's classes, in order, looks just like row numbers.
_MOST_CLASSES_IN_A_ROW = 1001


@dataclass(frozen=True)
class Entries:
    """Parallel lists. `labels` is None for a list of names alone. `faults` are kinds and causes, by line."""

    lines: Sequence[int]
    names: Sequence[str]
    labels: Sequence[str] | None
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)


def read_entries(path: Path, root: Path, matcher: SourceMatcher, suffixes: tuple[str, ...]) -> Entries:
    lines = read_lines(path, not_comments=matcher.hash_names)
    if not lines:
        raise BinfeedError(f"{printable(path)} is empty. Give a list with a line for each file.")
    if lines[0][1].lstrip().startswith(("{", '["', "[{", "[[", "<")) or lines[0][1].strip() == "[":
        raise BinfeedError(f"{printable(path)} is JSON or XML. Give a list such as val.txt, or a CSV file.")
    bare = bare_labels(lines)
    if bare and (matcher.matches(image_name(1)) or not any(matcher.matches(cell) for _, cell in bare[:20])):
        return _by_position(path, root, bare)
    table = parse_table(path, lines, lambda cell: matcher.rate(cell, suffixes))
    if table is None:
        raise BinfeedError(
            f"{printable(path)} names no file in {printable(root)}. Line {lines[-1][0]:,} is: "
            f"{printable(lines[-1][1][:100])}\nGive the folder that its paths start from, or another list."
        )
    name_column = _name_column(path, table)
    label_column = _label_column(path, table, name_column)
    cause = f"where the others have {table.width}; quote a name that holds the separator"
    faults = {line: ("bad-entry", f"has {count} fields, {cause}") for line, count in table.overlong.items()}
    labels = None if label_column is None else table.column(label_column)
    return Entries(table.lines, table.column(name_column), labels, faults)


def _by_position(path: Path, root: Path, bare: Sequence[Line]) -> Entries:
    lines, labels = [line for line, _ in bare], [cell for _, cell in bare]
    names = [image_name(position) for position in range(1, len(bare) + 1)]
    if is_wnid(labels[0]):
        return Entries(lines, names, labels)
    if not is_devkit_file(path, bare):
        raise BinfeedError(
            f"{printable(path)} has numbers and no file names, so neither the images nor the class order "
            "is known. Put each file's name before its label. If these are the devkit's ids, call the file "
            "ILSVRC2012_validation_ground_truth.txt, and put meta.mat beside it."
        )
    wnids = devkit_wnids(path, root)
    translated = [wnids.get(whole_number(cell) or 0, "") for cell in labels]
    faults = {
        line: ("label-out-of-range", f"{cell} is not the devkit's id of a class")
        for (line, cell), wnid in zip(bare, translated, strict=True)
        if not wnid
    }
    return Entries(lines, names, translated, faults)


def _name_column(path: Path, table: Table) -> int:
    """Where files are named by number, row numbers and labels fit files too. Then the header decides."""
    columns = table.name_columns
    if len(columns) == 1 or any("." in cell for cell in table.column(columns[0])[:20]):
        return columns[0]
    titled = [c for c in columns if (title := _title(table, c)) and _NAME_TITLE.fullmatch(title)]
    if len(titled) == 1:
        return titled[0]
    if table.width == 2 and not table.header:
        return 0
    raise BinfeedError(
        f"In {printable(path)}, several columns could name the files: {_described(table, columns)}. "
        "Add a header that calls one path."
    )


def _label_column(path: Path, table: Table, name_column: int) -> int | None:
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
    """Row numbers do, even after rows were filtered out."""
    return all(map(str.isdecimal, cells)) and all(float(a) < float(b) for a, b in pairwise(cells))


def _number_of_named_class(table: Table, columns: Sequence[int]) -> list[int]:
    """The one column of numbers, if the others name the same classes row by row."""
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
