"""The samples behind a comparison's figures: those that changed or differ most, as a list and as pictures."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Sample
from binfeed.core.sections import Captioned, Pictures, Section
from binfeed.core.text import counted, printable
from binfeed.reports.comparison import has_predictions
from binfeed.reports.contact_sheet import Picture
from binfeed.reports.pictures import sample_pictures, spread
from binfeed.reports.run import class_title
from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.judge import Judged
from binfeed.verdict.comparison.result import SHEET, WORST, Comparison
from binfeed.verdict.run_folder import StoredRun
from binfeed.verdict.tasks.class_scorer import class_name
from binfeed.verdict.tasks.task import Change

_IMAGES_DRAWN, _STRIPS_DRAWN = 32, 8
_OUTCOMES = ("lost", "gained", "both wrong", "changed")
_CLASSES = ("label", "reference", "run")
_HEADINGS = ("source", "batch_size", "outcome", *_CLASSES, *(f"{each}_name" for each in _CLASSES))
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_VALUE = re.compile(r"\s*(true|false|#.*|'.*|(?=.*\d)[-+\d\s.,:/%$()e]+)", re.IGNORECASE)


def spreadsheet_text(name: str) -> str:
    """Put an apostrophe before what a spreadsheet would run, or turn into a number."""
    text = printable(name)
    guarded = _FORMULA_START.sub(r"\1'", text)
    return f"'{text}" if guarded == text and _VALUE.fullmatch(text) else guarded


def write_changed_csv(
    path: Path, changes: Iterable[tuple[int, Change]], name_of: Callable[[int | None], str]
) -> None:
    """Write changes, each with its batch size, after the byte order mark that Excel needs for UTF-8."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_HEADINGS)
        for batch_size, change in changes:
            classes = change.label, change.reference, change.run
            names = (spreadsheet_text(name_of(each)) for each in classes)
            writer.writerow([spreadsheet_text(change.source), batch_size, change.outcome, *classes, *names])


class Evidence:
    """What judging found at each batch size, with class names and pictures where a run's set can be found.

    The run's set comes first, since a fault in its preprocessing may show in its pictures.
    """

    def __init__(
        self, pairing: Pairing, judged: Mapping[int, Judged], find_set: Callable[[StoredRun], BatchSet | None]
    ) -> None:
        self.judged, self._pairing, self._find_set = judged, pairing, find_set

    @cached_property
    def _sets(self) -> list[tuple[BatchSet, int]]:
        """Each set that is there, and what turns a label of the reference's into its own."""
        sides = (self._pairing.run, self._pairing.label_shift), (self._pairing.reference, 0)
        return [(found, shift) for stored, shift in sides if (found := self._find_set(stored))]

    def class_name(self, label: int | None) -> str:
        """Give a class's name, which is empty where no set has one."""
        if label is None:
            return ""
        if own := self._pairing.reference.run.class_names or self._pairing.run.run.class_names:
            return class_name(own, label)
        names = (class_name(batch_set.class_names, label + shift) for batch_set, shift in self._sets)
        return next(filter(None, names), "background" if label < 0 else "")

    def sections(self, comparison: Comparison) -> tuple[Comparison, list[Section]]:
        """Give the task's own sections and the pictures, and the comparison with a note if those are gone."""
        worst = comparison.worst
        _, findings, errors, _ = self.judged[worst.batch_size]
        sections = list(findings.sections(lambda label: class_title(label, self.class_name(label))))
        try:
            if row := next((each for each in (worst, *comparison.rows) if each.changed), None):
                shown = self._changed_samples(row.batch_size)
                title = f"{len(shown)} of {counted(row.changed, 'change')} at batch size {row.batch_size}"
                sections.append(Pictures(title, shown, SHEET))
            if errors.any() and not (worst.figure and worst.figure.verdict and has_predictions(comparison)):
                title = f"The samples whose outputs differ most at batch size {worst.batch_size}"
                sections.append(
                    Pictures(title, self._worst_samples(worst.batch_size), WORST, findings.drawn_side)
                )
        except BinfeedError as error:
            comparison = replace(comparison, notes=[*comparison.notes, f"No contact sheet: {error}"])
        return comparison, sections

    def _changed_samples(self, batch_size: int) -> list[Captioned]:
        """Choose some of the changes, the lost ones first."""
        ordered = sorted(
            self.judged[batch_size].findings.changes, key=lambda each: _OUTCOMES.index(each.outcome)
        )
        is_video = self._pairing.run.run.batch_set.is_video
        shown = [
            ordered[place] for place in spread(len(ordered), _STRIPS_DRAWN if is_video else _IMAGES_DRAWN)
        ]
        pictures = self._pictures([change.source for change in shown])
        return [
            Captioned(picture, self._caption(change))
            for (picture, _), change in zip(pictures, shown, strict=True)
        ]

    def _worst_samples(self, batch_size: int) -> list[Captioned]:
        """Choose the samples whose outputs differ most, each with its task's pictures of the two."""
        _, findings, errors, _ = self.judged[batch_size]
        rows = [row for row in np.argsort(-errors, kind="stable")[:_STRIPS_DRAWN].tolist() if errors[row]]
        sources = self._pairing.reference.sources
        shown = []
        for row, (picture, sample) in zip(rows, self._pictures([sources[row] for row in rows]), strict=True):
            lines = [f"error {errors[row]:.3g}", printable(sources[row])]
            shown.append(
                findings.draw(row, picture[0], sample) if findings.draw else Captioned(picture, lines)
            )
        return shown

    def _caption(self, change: Change) -> list[str]:
        classes = {
            "true": (change.label, None),
            "ref": (change.reference, change.reference_confidence),
            "new": (change.run, change.run_confidence),
        }
        lines = [
            f"{role}: {class_title(label, self.class_name(label))}" + (f" ({sure:.0%})" if sure else "")
            for role, (label, sure) in classes.items()
            if label is not None
        ]
        return list(map(printable, [change.outcome, *lines, change.source]))

    def _pictures(self, sources: Sequence[str]) -> list[tuple[Picture, Sample]]:
        sets = [stored.run.batch_set for stored in (self._pairing.run, self._pairing.reference)]
        paths, if_streamed = dict.fromkeys(each.path for each in sets), ""
        if any(each.streamed for each in sets):
            if_streamed = " A streamed dataset must be unchanged, and its config a shipped one."
        fault = BinfeedError(
            f"the runs' samples are no longer at {' or '.join(paths)}. Put them back, or run compare from "
            f"the folder where the runs were made.{if_streamed}"
        )
        for batch_set, _ in self._sets:
            rows = {source: row for row, source in enumerate(batch_set.sources)}
            try:
                if rows.keys() >= set(sources):
                    chosen = [rows[source] for source in sources]
                    pictures = sample_pictures(batch_set, chosen)
                    return list(zip(pictures, map(batch_set.sample_at, chosen), strict=True))
            except BinfeedError as error:
                fault = error
        raise fault
