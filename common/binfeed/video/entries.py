"""Reads a list of videos or frame folders into entries, with their numbers as they are written."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable, some_names
from binfeed.labels.match import SourceMatcher
from binfeed.labels.read import read_entries
from binfeed.labels.table import Table, is_number, parse_table, title_key
from binfeed.labels.text import Line, lines_of, read_text
from binfeed.video.config import FRAMES, MisplacedError

VIDEO_SUFFIXES = (
    ".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".ts", ".webm", ".wmv",
)  # fmt: skip

_SAMPLE_LINES = 100
_TITLES = {
    "name": re.compile(r"(video|clip|frames?)?(path|name|file|filename|id|dir|directory|folder)|video|clip"),
    "offset": re.compile(r"offset|(start|first)(frame|index)?"),
    "total_frames": re.compile(r"(total|num|n|numberof)?frames|(frame)?count|length"),
    "label": re.compile(r"(gt)?(label|class|category|target|action)(e?s)?(id|idx|index)?s?\d*"),
}
_SEPARATORS = re.compile(r"[\s,;|\[\]]+")
_LAST_NUMBERS = re.compile(r"(?<![\s,;|])(?:[\s,;|]+-?\d+(?:\.0+)?){1,1000}[\s,;|]*$")


class Entry(NamedTuple):
    """`numbers` are those of `counts(dataset)`, and then the labels. `place` is such as "line 3"."""

    place: str
    name: str
    numbers: Sequence[str]
    fault: str = ""


def counts(dataset: Mapping[str, Any]) -> tuple[str, ...]:
    """The numbers that come between a name and its labels."""
    if dataset["type"] != FRAMES:
        return ()
    return ("offset", "total_frames") if dataset["with_offset"] else ("total_frames",)


class Finder(SourceMatcher):
    """Asks the disk for each name, since the folder may hold millions of frames, or be the current one."""

    def __init__(self, prefix: str, text: str = "", *, folders: bool) -> None:
        super().__init__(Path(prefix), ())
        self._prefix, self._text, self._folders = prefix, text, folders

    @cached_property
    def hash_names(self) -> tuple[str, ...]:
        """Some of HMDB51's names begin with #. One that is missing must not pass for a comment."""
        entries = re.findall(r"(?m)^[ \t]*(#[^\s,;]+)([ \t,;\d]*$)?", self._text)
        return tuple(
            word
            for word, numbers in entries
            if self.matches(word) or (numbers and not self.matches(word[1:]))
        )

    def matches(self, name: str) -> list[str]:
        if not name:
            return []
        slashed = name.replace("\\", "/")
        spellings = [name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
        if not (self._folders or os.path.splitext(name)[1]):
            spellings.insert(0, f"{slashed}.mp4")  # as DecordInit does
        exists = os.path.isdir if self._folders else os.path.isfile
        found = (one for one in dict.fromkeys(spellings) if exists(os.path.join(self._prefix, one)))
        return [first] if (first := next(found, None)) else []


def read_video_entries(dataset: Mapping[str, Any]) -> list[Entry]:
    path, prefix, folders = Path(dataset["ann_file"]), dataset["prefix"], dataset["type"] == FRAMES
    text = read_text(path)
    if path.suffix == ".json":
        return _from_json(path, text, dataset)
    finder = Finder(prefix, text, folders=folders)
    if not (lines := lines_of(text, not_comments=finder.hash_names)):
        raise BinfeedError(f"{printable(path)} is empty. Give a list with a line for each video.")
    if entries := _as_mmaction_reads(lines, dataset, finder):
        return entries
    if folders or dataset["multi_class"]:
        return _with_several_numbers(path, lines, dataset, finder)
    read = read_entries(path, Path(prefix), finder, VIDEO_SUFFIXES)
    labels = read.labels or [""] * len(read.names)
    return [
        Entry(f"line {line:,}", name, [label] if label else [], read.faults.get(line, ("", ""))[1])
        for line, name, label in zip(read.lines, read.names, labels, strict=True)
    ]


def _as_mmaction_reads(lines: Sequence[Line], dataset: Mapping[str, Any], finder: Finder) -> list[Entry]:
    """Nothing, unless the whole list is in mmaction2's own form. Then there is no column to guess."""
    delimiter = dataset.get("delimiter", " ")
    rows = [(number, line.strip().split(None if delimiter == " " else delimiter)) for number, line in lines]
    widths = {len(cells) - 1 - len(counts(dataset)) for _, cells in rows}
    fits = min(widths) >= 0 if dataset["multi_class"] else widths in ({0}, {1})
    if not (fits and all(is_number(cell.strip()) for _, cells in rows for cell in cells[1:])):
        return []
    doubtful = rows if len(rows[0][1]) == 1 else [row for row in rows if row[1][0][0] in "\"'"]
    sample = rows[:: max(1, len(rows) // _SAMPLE_LINES)]
    if not any(finder.matches(cells[0]) for _, cells in sample):
        return []
    if not all(finder.matches(cells[0]) or cells[0].endswith(VIDEO_SUFFIXES) for _, cells in doubtful):
        return []  # a header, or names in quotes
    return [Entry(f"line {number:,}", cells[0], [c.strip() for c in cells[1:]]) for number, cells in rows]


def _with_several_numbers(
    path: Path, lines: Sequence[Line], dataset: Mapping[str, Any], finder: Finder
) -> list[Entry]:
    fields = counts(dataset)
    more_labels: dict[int, list[str]] = {}
    if dataset["multi_class"]:  # a table's rows are of one width
        cut = [(number, *_cut_after(line, len(fields) + 1)) for number, line in lines]
        lines, more_labels = [row[:2] for row in cut], {number: rest for number, _, rest in cut}
    table = parse_table(path, lines, lambda cell: finder.rate(cell, VIDEO_SUFFIXES))
    if table is None:
        raise MisplacedError(
            f"{printable(path)} names no {'folder of frames' if fields else 'video'} in "
            f"{printable(dataset['prefix'] or '.')}. "
            f"Line {lines[-1][0]:,} is: {printable(lines[-1][1][:100])}\n",
            "Give the folder that its paths start from with --data-root, or another list with --ann-file.",
        )
    name_column, *columns = map(table.column, _columns(path, table, fields))
    entries = []
    for row, (line, name) in enumerate(zip(table.lines, name_column, strict=True)):
        cells = [column[row] for column in columns]
        labels = [cell for cell in cells[len(fields) :] if cell]
        if dataset["multi_class"]:
            labels = [word for cell in labels for word in _SEPARATORS.split(cell) if word] + more_labels[line]
        width = table.overlong.get(line)
        fault = f"has {width} fields, where the others have {table.width}" if width else ""
        entries.append(Entry(f"line {line:,}", name, cells[: len(fields)] + labels, fault))
    return entries


def _cut_after(line: str, count: int) -> tuple[str, list[str]]:
    """The line with only `count` of the numbers that end it, and the others."""
    last = _LAST_NUMBERS.search(line)
    numbers = list(re.finditer(r"[-\d.]+", last[0])) if last else []
    if not last or len(numbers) <= count:
        return line, []
    return line[: last.start() + numbers[count - 1].end()], [number[0] for number in numbers[count:]]


def _columns(path: Path, table: Table, fields: Sequence[str]) -> list[int]:
    """Those of the name, the counts and the labels: by their titles, or else in mmaction2's order."""
    titles = list(map(title_key, table.header))
    titled = {
        field: [column for column, title in enumerate(titles) if pattern.fullmatch(title)]
        for field, pattern in _TITLES.items()
    }
    # Where folders are named by number, counts and labels fit folders too.
    named = [column for column in titled["name"] if column in table.name_columns]
    name = min(named or table.name_columns) if titles else 0
    after = list(range(name + 1, table.width))
    if titled["label"] and all(len(titled[field]) == 1 for field in fields):
        return [name, *(titled[field][0] for field in fields), *titled["label"]]
    expected = dict(zip(after, [*fields, *["label"] * len(after)], strict=False))
    misplaced = any(expected.get(column) != field for field in (*fields, "label") for column in titled[field])
    if misplaced:
        raise BinfeedError(
            f"Cannot tell the columns of {printable(path)}: {some_names(table.header, 8)}. "
            f"Put them in the order {', '.join(['path', *fields, 'label'])}, or give them those titles."
        )
    return [name, *range(name + 1, max(table.width, name + 1 + len(fields)))]


def _from_json(path: Path, text: str, dataset: Mapping[str, Any]) -> list[Entry]:
    key = "frame_dir" if dataset["type"] == FRAMES else "filename"
    fields = counts(dataset)
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BinfeedError(f"{printable(path)} is not valid JSON: {error}. Correct it.") from error
    if not (items and isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise BinfeedError(
            f"{printable(path)} must hold a list of objects, each with {', '.join([key, *fields, 'label'])}."
        )
    entries = []
    for number, item in enumerate(items, 1):
        labels = item.get("label", [])
        numbers = [
            *(item.get(field, "") for field in fields),
            *(labels if isinstance(labels, list) else [labels]),
        ]
        fault = (
            "has an offset, so the config needs with_offset=True" if "offset" in item.keys() - fields else ""
        )
        entries.append(Entry(f"entry {number:,}", str(item.get(key, "")), list(map(str, numbers)), fault))
    return entries
