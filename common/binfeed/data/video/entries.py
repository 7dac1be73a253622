"""Reads the list of an mmaction2 dataset: in mmaction2's own forms, or else as any other list."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.data.labels.columns import Entries
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.read import UnmatchedListError, read_entries, require_some_files
from binfeed.data.labels.table import is_number
from binfeed.data.labels.text import Line, NumberedLines, read_list_text
from binfeed.recipes.openmmlab.video_config import FRAMES, MisplacedError

VIDEO_SUFFIXES = (
    ".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".ts", ".webm", ".wmv",
)  # fmt: skip

_SAMPLE_LINES = 100


class DiskMatcher(SourceMatcher):
    """Finds a dataset's videos by asking the disk for each, since its folder may hold millions of frames."""

    def __init__(self, dataset: Mapping[str, Any], list_text: str = "") -> None:
        super().__init__(Path(dataset["prefix"]), ())
        self._prefix, self._text, self._frames = dataset["prefix"], list_text, dataset["type"] == FRAMES
        self.noun = "folder of frames" if self._frames else "video"

    @cached_property
    def hash_names(self) -> tuple[str, ...]:
        """The names that begin with #, as some of HMDB51's do. A missing one must not pass for a comment."""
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
        if not (self._frames or os.path.splitext(name)[1]):
            spellings.insert(0, f"{slashed}.mp4")  # as DecordInit does
        exists = os.path.isdir if self._frames else os.path.isfile
        found = (one for one in dict.fromkeys(spellings) if exists(os.path.join(self._prefix, one)))
        return [first] if (first := next(found, None)) else []


def read_video_entries(dataset: Mapping[str, Any], labelling: Labelling) -> Entries:
    """Read the ann_file of one of `VideoConfig.parts`."""
    path = Path(dataset["ann_file"])
    text, is_unicode = read_list_text(path)
    return replace(_entries_in(path, text, dataset, labelling), is_unicode=is_unicode)


def _entries_in(path: Path, text: str, dataset: Mapping[str, Any], labelling: Labelling) -> Entries:
    counts: tuple[str, ...] = ()
    if dataset["type"] == FRAMES:
        counts = ("offset", "total_frames") if dataset["with_offset"] else ("total_frames",)
    if path.suffix.lower() == ".json":
        labelling.refuse_columns(f"{printable(path)} has mmaction2's own keys")
        return _from_json(path, text, counts)
    matcher = DiskMatcher(dataset, text)
    lines = NumberedLines(path, text, not_comments=matcher.hash_names)
    try:
        require_some_files(path, lines, matcher, VIDEO_SUFFIXES, labelling)
        if not labelling.names_columns and (entries := _as_mmaction_reads(lines, dataset, counts, matcher)):
            return entries
        return read_entries(
            path,
            lines,
            matcher,
            VIDEO_SUFFIXES,
            labelling,
            counts=counts,
            several_labels=dataset["multi_class"],
        )
    except UnmatchedListError as error:
        remedy = (
            "Give the folder that its paths start from with --data-root, or another list with --ann-file."
        )
        raise MisplacedError(error.fault, remedy) from error


def _as_mmaction_reads(
    lines: Sequence[Line], dataset: Mapping[str, Any], counts: Sequence[str], matcher: DiskMatcher
) -> Entries | None:
    """Split the lines as mmaction2 does, if all of them are in its form. Then there is no column to guess."""
    delimiter = dataset.get("delimiter", " ")
    delimiter = None if delimiter == " " else delimiter
    tried = lines[:: max(1, len(lines) // _SAMPLE_LINES)]
    if not any(matcher.matches(line.strip().split(delimiter)[0]) for _, line in tried):
        return None
    rows = [line.strip().split(delimiter) for _, line in lines]
    widths = {len(cells) - 1 - len(counts) for cells in rows}
    fits = min(widths, default=-1) >= 0 if dataset["multi_class"] else widths in ({0}, {1})
    if not (fits and all(is_number(cell.strip()) for cells in rows for cell in cells[1:])):
        return None
    names = [cells[0] for cells in rows]
    doubtful = names if len(rows[0]) == 1 else [name for name in names if name.startswith(('"', "'"))]
    if not all(matcher.matches(name) or name.endswith(VIDEO_SUFFIXES) for name in doubtful):
        return None  # a header, or names in quotes
    labels = [" ".join(cells[1 + len(counts) :]).strip() for cells in rows]
    columns = {count: [cells[column].strip() for cells in rows] for column, count in enumerate(counts, 1)}
    return Entries([number for number, _ in lines], names, labels if any(labels) else None, counts=columns)


def _from_json(path: Path, text: str, counts: Sequence[str]) -> Entries:
    """Read a JSON list of 0.x. Its `lines` count the objects."""
    key = "frame_dir" if counts else "filename"
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BinfeedError(f"{printable(path)} is not valid JSON: {error}. Correct it.") from error
    if not (items and isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise BinfeedError(
            f"{printable(path)} must hold a list of objects, each with {', '.join([key, *counts, 'label'])}."
        )
    given = (item.get("label", "") for item in items)
    labels = [" ".join(map(str, label)) if isinstance(label, list) else str(label) for label in given]
    unexpected = Fault(BAD_ENTRY, "has an offset, so the config needs with_offset=True")
    return Entries(
        range(1, len(items) + 1),
        [str(item.get(key, "")) for item in items],
        labels if any(labels) else None,
        {number: unexpected for number, item in enumerate(items, 1) if "offset" in item.keys() - counts},
        {count: [str(item.get(count, "")) for item in items] for count in counts},
        unit="entry",
    )
