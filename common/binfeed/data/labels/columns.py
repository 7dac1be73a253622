"""Chooses a table's columns and rows: as the options say, or else where only one choice makes sense."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from binfeed.batches.class_names import is_wnid
from binfeed.core.doubts import left_out, unsettled
from binfeed.core.errors import BinfeedError
from binfeed.core.names import folded
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, shell_word, some_names
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.table import Table, is_number, title_key, whole_number
from binfeed.data.labels.tree import IMAGE_SUFFIXES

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
_SPLIT_TITLE = re.compile(
    r"split|set|subset|partition|phase|usage|fold|is(valid|val|train|training|test)(image|set)?"
)
_BOX_TITLE = re.compile(r"(roi|b?box)?[xy](min|max|[12])")
_OTHER_TITLE = re.compile(
    rf"{_SPLIT_TITLE.pattern}|{_BOX_TITLE.pattern}|caption|description|text|prompt|url"
    r"|(image|img|file)?(width|height|size|bytes|format)|md5(sum)?|sha\d*|hash|checksum|date|time|timestamp"
    r"|pred|predicted|prediction|score|confidence"
)
_TARGET_TITLE = re.compile(r"mask|label|target|truth|seg|ann|clean|sharp|^(gt|hr|high)")
_BOX_NUMBERS = 4
_CELLS_LOOKED_AT = 100
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# One image for each of ImageNet's classes, in order, looks just like row numbers.
_MOST_CLASSES_IN_A_ROW = 1001


@dataclass(frozen=True)
class Entries:
    """A list by column. `labels` is None for a list of names alone, and `faults` are by line number.

    `counts` are the columns between a name and its label, such as "total_frames". `own_classes` name the
    labels' numbers. `unchosen` are the labels in rows that --where left out. `unit` is what `lines` count.
    Unless the list `is_unicode`, its characters beyond ASCII are a guess.
    """

    lines: Sequence[int]
    names: Sequence[str]
    labels: Sequence[str] | None
    faults: Mapping[int, Fault] = field(default_factory=dict)
    counts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    own_classes: Sequence[str] = ()
    unchosen: Collection[str] = ()
    unit: str = "line"
    is_unicode: bool = True


def entries_of(
    path: Path,
    table: Table,
    labelling: Labelling,
    counts: Sequence[str] = (),
    *,
    several_labels: bool = False,
) -> Entries:
    """Take the entries from the table of the list `path`. Several labels in a row are joined by spaces."""
    conditions: dict[int, list[str]] = {}
    for word in labelling.where:
        title, _, value = word.partition("=")
        conditions.setdefault(_find_column(path, table, "--where", title), []).append(value)
    in_order = bool(counts or several_labels)
    labelling = labelling if in_order else _with_pair_columns(path, table, labelling)
    if labelling.file_column:
        name = _find_column(path, table, "--file-column", labelling.file_column)
    elif in_order:
        name = min(_titled_names(table) or table.name_columns) if table.header else 0
    else:
        name = _name_column(path, table)
    numbers = _count_columns(path, table, name, counts)
    free = [c for c in range(table.width) if c != name and c not in numbers.values()]
    numbered = _numbered_label_columns(table, name)
    titled = [c for c in free if c in numbered and _LABEL_TITLE.fullmatch(_title(table, c))]
    conditioned = [c for c in free if c in conditions and c not in titled]
    free = [c for c in free if c not in conditioned]
    cause = f"where the others have {table.width}; quote a name that holds the separator"
    faults = {line: Fault(BAD_ENTRY, f"has {n} fields, {cause}") for line, n in table.overlong.items()}
    entries = Entries(table.lines, table.column(name), None, faults, unit=table.unit)
    entries = replace(entries, counts={count: table.column(column) for count, column in numbers.items()})

    if labelling.label_column:
        labels = [_find_column(path, table, "--label-column", labelling.label_column)]
        if labels == [name]:
            raise BinfeedError(
                f"In {printable(path)}, {_described(table, labels)} names the files. "
                "Give another --label-column, or the right --file-column."
            )
    elif labels := _class_columns(table, free, conditioned, titled, several=several_labels and not numbered):
        entries = _with_marked_classes(path, table, entries, labels)
    elif in_order:
        labels = numbered or [c for c in free if c > name and not _is_split(table, c)]
    else:
        labels = _label_column(path, table, name, free, titled, file_is_named=bool(labelling.file_column))
    if len(labels) == 1:
        cells, own_classes = table.column(labels[0]), table.class_names.get(labels[0], ())
        entries = replace(
            entries, labels=cells if any(cells) or not in_order else None, own_classes=own_classes
        )
    elif labels and not entries.own_classes:
        cells = [" ".join(filter(None, row)) for row in zip(*map(table.column, labels), strict=True)]
        entries = replace(entries, labels=cells if any(cells) else None)

    rows = _chosen_rows(path, table, conditions)
    for column in set(free) - set(labels):
        _require_one_split(path, table, column, rows)
    entries = _with_rows(entries, rows) if conditions else entries
    has_boxes = any(_BOX_TITLE.fullmatch(_title(table, column)) for column in free)
    if has_boxes and len(set(entries.names)) < len(entries.names):
        raise BinfeedError(
            f"{printable(path)} lists boxes for detection, several to a picture, and binfeed takes one label "
            "for each. Leave --labels out to go without labels."
        )
    return entries


def names_pictures(cells: Sequence[str]) -> bool:
    """Whether most of a column's first cells are the names of image files."""
    some = cells[:_CELLS_LOOKED_AT]
    return 2 * sum(cell.lower().endswith(IMAGE_SUFFIXES) for cell in some) > len(some)


def _with_pair_columns(path: Path, table: Table, labelling: Labelling) -> Labelling:
    """Choose the columns in a list of pairs: the pictures, and their masks or targets."""
    files = [c for c in range(table.width) if names_pictures(table.column(c))]
    others = [c for c in range(table.width) if c not in files and not _is_split(table, c)]
    titled = [c for c in files if _TARGET_TITLE.search(_title(table, c))]
    has_classes = any(_LABEL_TITLE.fullmatch(_title(table, c)) for c in others) or (others and not titled)
    if len(files) != 2 or labelling.file_column or labelling.label_column or has_classes:
        return labelling
    if table.header and len(titled) != 1:
        raise BinfeedError(
            f"{printable(path)} has two columns of files, and either may hold the labels: "
            f"{_described(table, files)}. Give --file-column and --label-column."
        )
    picture, target = files[::-1] if titled == files[:1] else files
    if not titled:
        note(f"In {printable(path)}, a line's first file is the picture, and its second the mask or target.")
    return replace(labelling, file_column=str(picture + 1), label_column=str(target + 1))


def may_matter(title: str, position: int | None, labelling: Labelling) -> bool:
    """Whether a column could choose or label samples, for formats whose other columns are costly to read."""
    named = [labelling.label_column, *(word.partition("=")[0] for word in labelling.where)]
    key = title_key(title)
    is_named = any(title_key(each) in (key, str(position)) for each in named if each)
    # `x` tells whether `y` is a coordinate.
    return is_named or key == "x" or bool(_LABEL_TITLE.fullmatch(key) or _SPLIT_TITLE.fullmatch(key))


def _find_column(path: Path, table: Table, flag: str, title: str) -> int:
    """Find the column that an option names: by its title, else by its number from 1."""
    columns = range(len(table.header))
    found = [c for c in columns if table.header[c] == title] or [
        c for c in columns if _title(table, c) == title_key(title) != ""
    ]
    if not found and 0 < (number := whole_number(title) or 0) <= table.width:
        found = [number - 1]
    if len(found) != 1:
        raise BinfeedError(
            f"{printable(path)} has {'several columns' if found else 'no column'} {printable(title)}. Give "
            f"{flag} a title, or a number from 1 to {table.width}: {_described(table, range(table.width))}."
        )
    return found[0]


def _chosen_rows(path: Path, table: Table, conditions: Mapping[int, Sequence[str]]) -> Sequence[int]:
    """Find the rows that have one of the wanted values in every column, whatever their case or form."""
    rows: Sequence[int] = range(len(table.lines))
    for column, values in conditions.items():
        cells = table.column(column)
        present = {cell: _comparable(cell) for cell in dict.fromkeys(cells[row] for row in rows)}
        for value in values:
            if _comparable(value) not in present.values():
                raise BinfeedError(
                    f"No {'' if len(rows) == len(cells) else 'chosen '}row of {printable(path)} has "
                    f"{_option_word(table, column)}={printable(value)}. "
                    f"Give --where one of its values: {some_names(list(present), 8)}."
                )
        accepted = set(map(_comparable, values))
        before = len(rows)
        # A row with too many fields stays, to be refused: its value may be in another column.
        rows = [row for row in rows if present[cells[row]] in accepted or table.lines[row] in table.overlong]
        if others := [cell or '""' for cell, value in present.items() if value not in accepted]:
            left_out(
                f"--where leaves out {before - len(rows):,} of {counted(before, 'row')}, whose "
                f"{'' if table.header else 'column '}{_option_word(table, column)} is "
                f"{some_names(others, 8)}."
            )
    return rows


@lru_cache(maxsize=1 << 10)
def _comparable(cell: str) -> str | int:
    """Give one form to `1`, `1.0` and `True`, as a spreadsheet or pandas may write any."""
    text = folded(cell.strip())
    return {"false": 0, "true": 1}.get(text, text) if (number := whole_number(text)) is None else number


def _with_rows(entries: Entries, rows: Sequence[int]) -> Entries:
    labels = entries.labels and [entries.labels[row] for row in rows]
    return replace(
        entries,
        lines=[entries.lines[row] for row in rows],
        names=[entries.names[row] for row in rows],
        labels=labels,
        counts={count: [cells[row] for row in rows] for count, cells in entries.counts.items()},
        unchosen=set(entries.labels or ()) - set(labels or ()),
    )


def _is_split(table: Table, column: int) -> bool:
    is_titled = bool(_SPLIT_TITLE.fullmatch(_title(table, column)))
    return is_titled or all(cell.lower() in _SPLITS for cell in table.column(column))


def _require_one_split(path: Path, table: Table, column: int, rows: Sequence[int]) -> None:
    cells = table.column(column)
    if not _is_split(table, column):
        return
    values = sorted({_comparable(cell): cell for cell in sorted({cells[row] for row in rows})}.values())
    if len(values) > 1:
        word = _option_word(table, column)
        unsettled(
            f"{printable(path)} mixes splits: {'' if table.header else 'column '}{word} is "
            f"{some_names(values, 8)}. Choose one with --where {word}=VALUE, and repeat that to take several."
        )


def _class_columns(
    table: Table, free: Sequence[int], conditioned: Sequence[int], titled: Sequence[int], *, several: bool
) -> list[int]:
    """Find the titled columns of 0 and 1, if there is one for each class.

    A class may be called `date`, `no` or `Y`. Neither a typing error in its column nor --where, which names
    the `conditioned` columns, may shift the later classes.
    """
    rows = len(table.lines)
    columns = [
        column
        for column in sorted([*free, *conditioned])
        if column < len(table.header)
        and table.header[column].strip()
        and not (_ROW_NUMBER_TITLE.fullmatch(title := _title(table, column)) and _rises(table.column(column)))
        and not (title.startswith("is") and _SPLIT_TITLE.fullmatch(title))
        and 2 * sum(_comparable(cell) in (0, 1) for cell in table.column(column)) > rows
    ]
    columns = [c for c in columns if c not in conditioned or not _is_flag(table, c, columns, several)]
    if len(columns) < (3 if titled else 2) or not set(titled) <= set(columns):
        return []
    if several:
        return columns
    cells = zip(*map(table.column, columns), strict=True)
    marked_once = sum(list(map(_comparable, row)).count(1) == 1 for row in cells)
    return columns if marked_once > (0.9 if titled else 0.5) * rows else []


def _is_flag(table: Table, column: int, columns: Sequence[int], several: bool) -> bool:
    """Whether one of the 0/1 columns is no class, such as `fold` or `easy`. It is never a row's only mark."""
    marked = [row for row, cell in enumerate(table.column(column)) if _comparable(cell) == 1]
    others = [table.column(other) for other in columns if other != column]
    is_never_alone = all(any(_comparable(cells[row]) == 1 for cells in others) for row in marked)
    return is_never_alone and (_is_split(table, column) or (bool(marked) and not several))


def _with_marked_classes(path: Path, table: Table, entries: Entries, columns: Sequence[int]) -> Entries:
    for line, cells in table.above_header:
        if len(cells) == table.width:
            raise BinfeedError(
                f"{printable(path)} has two rows of titles, from line {line:,}, and either could name the "
                "classes. Remove the other."
            )
    classes = [table.header[column] for column in columns]
    note(f"{printable(path)} has a column for each class, in this order: {some_names(classes, 8)}.")
    labels, faults = [], dict(entries.faults)
    for line, row in zip(table.lines, zip(*map(table.column, columns), strict=True), strict=True):
        bits = list(map(_comparable, row))
        labels.append(" ".join(str(number) for number, bit in enumerate(bits) if bit == 1))
        if odd := [name for name, bit in zip(classes, bits, strict=True) if bit not in (0, 1)]:
            faults.setdefault(line, Fault(BAD_ENTRY, f"has neither 0 nor 1 for {odd[0]}"))
    return replace(entries, labels=labels, faults=faults, own_classes=classes)


def _numbered_label_columns(table: Table, name: int) -> list[int]:
    """Find the columns that are titled as labels, where there may be several: label1, label2.

    `y` is a coordinate beside `x` if both hold numbers, and so is `y1` beside `x1`.
    """
    titles = {c: _title(table, c) for c in range(table.width) if c != name}
    numeric = {
        title
        for c, title in titles.items()
        if title.startswith(("x", "y")) and any(map(is_number, table.column(c)))
    }
    coordinates = {f"y{title[1:]}" for title in numeric if title.startswith("x")} & numeric
    return [
        column
        for column, title in titles.items()
        if _LABEL_TITLE.fullmatch(title.rstrip("0123456789")) and title not in coordinates
    ]


def _count_columns(path: Path, table: Table, name: int, counts: Sequence[str]) -> dict[str, int]:
    """Find the column of each count: by their titles, or else in that order after the name."""
    found = [
        [c for c in range(table.width) if _COUNT_TITLES[one].fullmatch(_title(table, c))] for one in counts
    ]
    if all(len(columns) == 1 for columns in found):
        return {count: column for count, [column] in zip(counts, found, strict=True)}
    in_place = all(columns in ([], [place]) for place, columns in enumerate(found, name + 1))
    if not in_place or any(column <= name + len(counts) for column in _numbered_label_columns(table, name)):
        raise BinfeedError(
            f"Cannot tell the columns of {printable(path)}: {some_names(table.header, 8)}. "
            f"Put them in the order {', '.join(['path', *counts, 'label'])}, or give them those titles."
        )
    return {count: place for place, count in enumerate(counts, name + 1)}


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
        "Name one with --file-column."
    )


def _label_column(
    path: Path, table: Table, name: int, free: list[int], titled: list[int], *, file_is_named: bool
) -> list[int]:
    """Find the column that is titled as a label, or else the only one that can be a label, if any."""
    candidates = titled or [column for column in free if _may_hold_labels(table, column, name)]
    if candidates == free == [0] and not table.header and len(table.lines) > 2 and _rises(table.column(0)):
        if not file_is_named:
            raise BinfeedError(
                f"In {printable(path)}, {_described(table, free)} could hold row numbers or labels. For row "
                f"numbers, pass --file-column {name + 1} alone. For labels, pass --label-column 1."
            )
        candidates = []
    if len(candidates) > 1 and titled:
        candidates = _number_of_named_class(table, titled) or titled
    elif len(candidates) == 1 + _BOX_NUMBERS and is_wnid(table.column(candidates[0])[0]):
        candidates = candidates[:1]
    elif free and not candidates:
        for line, cells in table.above_header:
            if len(cells) == table.width and any(_LABEL_TITLE.fullmatch(title_key(cell)) for cell in cells):
                raise BinfeedError(
                    f"{printable(path)} has a header at line {line:,}, and another row of titles or units "
                    "below it. Remove that row, or give the label's number as --label-column."
                )
        note(
            f"{printable(path)} is read for its file names alone, as this is no label: "
            f"{_described(table, free)}. If it is, name it with --label-column."
        )
    if len(candidates) > 1:
        raise BinfeedError(
            f"In {printable(path)}, several columns could be the label: {_described(table, candidates)}. "
            "If one of them holds each sample's class, name it with --label-column, or remove the others."
        )
    if candidates and not titled and (table.header or table.width > 2):
        note(
            f"The labels in {printable(path)} are taken from {_described(table, candidates)}. "
            "--label-column names another."
        )
    return candidates


def _titled_names(table: Table) -> list[int]:
    return [c for c in table.name_columns if (title := _title(table, c)) and _NAME_TITLE.fullmatch(title)]


def _may_hold_labels(table: Table, column: int, name_column: int) -> bool:
    cells, title = table.column(column), _title(table, column)
    values = {cell.lower() for cell in cells}
    if not any(values) or _OTHER_TITLE.fullmatch(title) or (values <= _SPLITS and len(values) > 1):
        return False
    if cells[0].startswith(('{"', "[{")):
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
        f"{table.header[c] if _title(table, c) else f'column {c + 1}'}"
        + (f" ({cell[:40]})" if (cell := table.column(c)[0]) else "")
        for c in columns
    ]
    return f"{some_names(names, 8)} at {table.unit} {table.lines[0]:,}"


def _option_word(table: Table, column: int) -> str:
    """Give what names a column on a command line."""
    return shell_word(table.header[column]) if _title(table, column) else str(column + 1)
