"""changed.csv: the changed predictions, for a spreadsheet."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from binfeed.evaluate.comparison.result import Change
from binfeed.text import printable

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
