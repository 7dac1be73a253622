"""The samples whose prediction changed, as changed.csv and as a contact sheet."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.reader import BatchSet, open_batches
from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, printable
from binfeed.evaluate.comparison.result import Comparison, Side
from binfeed.evaluate.metrics.metric import Change
from binfeed.evaluate.views import is_video_set
from binfeed.labels.imagenet import readable_name
from binfeed.reports import contact_sheet
from binfeed.reports.pictures import sample_pictures, spread

_CLASSES = ("label", "reference", "run")
_HEADINGS = ("source", "batch_size", "outcome", *_CLASSES, *(f"{each}_name" for each in _CLASSES))
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_VALUE = re.compile(
    rf"\s*(true|false|#.*|'.*|(?=.*\d)([-+\d\s.,:/%$()e]|[ap]m|{_MONTH}(?![a-z]))+)", re.IGNORECASE
)


def spreadsheet_text(name: str) -> str:
    """With an apostrophe before what a spreadsheet would run, or turn into a number or a date."""
    text = printable(name)
    guarded = _FORMULA_START.sub(r"\1'", text)
    return f"'{text}" if guarded == text and _VALUE.fullmatch(text) else guarded


def write_changed_csv(
    path: Path, changes: Iterable[tuple[int, Change]], class_name: Callable[[int | None], str]
) -> None:
    """`changes` have their batch size. Excel reads UTF-8 only after a byte order mark."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_HEADINGS)
        for batch_size, change in changes:
            classes = change.label, change.reference, change.run
            names = (spreadsheet_text(class_name(each)) for each in classes)
            writer.writerow([spreadsheet_text(change.source), batch_size, change.outcome, *classes, *names])


_IMAGES_DRAWN, _VIDEOS_DRAWN = 32, 8
_OUTCOMES = ("lost", "gained", "both wrong", "changed")


class _Found(NamedTuple):
    """`label_shift` turns a label of the reference's into this set's."""

    batch_set: BatchSet
    label_shift: int


class FoundSets:
    """The run's set comes first, since a fault in its preprocessing may show in its pictures."""

    def __init__(self, comparison: Comparison, label_shift: int) -> None:
        sides = (comparison.run, label_shift), (comparison.reference, 0)
        self._paths = list(dict.fromkeys(side.record.batch_set.path for side, _ in sides))
        self._found = [_Found(found, shift) for side, shift in sides if (found := _find(side))]

    def class_name(self, label: int | None) -> str:
        """Empty where no set has a name for it."""
        if label is None:
            return ""
        for batch_set, shift in self._found:
            names = batch_set.class_names
            if 0 <= label + shift < len(names) and names[label + shift] != str(label + shift):
                return readable_name(names[label + shift])
        return "background" if label < 0 else ""

    def draw(self, changes: Sequence[Change], batch_size: int, path: Path) -> str | None:
        """Returns why there is no sheet, if there is none."""
        fault = (
            f"the runs' batches are no longer at {' or '.join(self._paths)}. Put them back, or run compare "
            "from the folder where the runs were made."
        )
        ordered = sorted(changes, key=lambda change: _OUTCOMES.index(change.outcome))
        for batch_set, _ in self._found:
            most = _VIDEOS_DRAWN if is_video_set(batch_set) else _IMAGES_DRAWN
            shown = [ordered[place] for place in spread(len(ordered), most)]
            rows = {source: row for row, source in enumerate(batch_set.sources)}
            try:
                pictures = sample_pictures(batch_set, [rows[change.source] for change in shown])
            except BinfeedError as error:
                fault = str(error)
                continue
            title = f"{len(shown)} of {counted(len(changes), 'change')} at batch size {batch_size}"
            captions = list(map(self._caption, shown))
            contact_sheet.draw(pictures, captions, path, title=f"{title}, from {batch_set.path}")
            return None
        return fault

    def _caption(self, change: Change) -> str:
        classes = {"true": change.label, "ref": change.reference, "new": change.run}
        lines = [
            f"{role}: {each} {self.class_name(each)}" for role, each in classes.items() if each is not None
        ]
        return "\n".join(map(printable, [change.outcome, *lines, change.source]))


def _find(side: Side) -> BatchSet | None:
    """A relative path was so to wherever the run was made: here, or most likely a folder above the run."""
    facts = side.record.batch_set
    for base in (Path(), *Path(os.path.realpath(side.path)).parents):
        with suppress(BinfeedError, OSError):
            batch_set = open_batches(base / facts.path)
            if batch_set.identity == facts.identity and batch_set.sources:  # which reads and checks them
                return batch_set
    return None
