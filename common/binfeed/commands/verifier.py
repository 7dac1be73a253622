"""validate's check of its samples, which stops it unless the broken ones are to be skipped."""

from dataclasses import replace
from pathlib import Path

from binfeed.commands.broken_list import BROKEN_FILES
from binfeed.commands.verify_dataset import verify
from binfeed.commands.verify_summary import verify_summary
from binfeed.core.errors import BinfeedError, UnusableSamplesError
from binfeed.core.text import counted, printable
from binfeed.data.sources.source import Source


class Verifier:
    """Checks a source at most once, and lists its broken files in the folder `out`.

    Attributes:
        summary: What verify-dataset would print. It is empty until the source has been checked.
        skipped: The broken samples, which are to be left out.
    """

    def __init__(self, out: Path) -> None:
        self._out, self.summary, self._is_checked = out, "", False
        self.skipped: set[str] = set()

    def watch(self, source: Source, on_error: str | None) -> None:
        """Take the source to check. `on_error` is None where no sample can be left out."""
        self._source, self._on_error = source, on_error

    def found_whole(self, count: int) -> None:
        """Take it that so many samples are intact, since they have been decoded."""
        checked = f"Checked {counted(count, self._source.unit)} in {printable(self._source.name)}"
        self.summary = self.summary or f"{checked}: nothing is broken."

    def check(self) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        report = verify(self._source, out_path=self._out / BROKEN_FILES)
        self.summary = verify_summary(replace(report, ways_out=()) if self._on_error else report)
        broken = {finding.source for finding in report.broken}
        if report.layout_fault:
            cause = f"the layout of {self._source.name} gives no sure labels"
            raise BinfeedError(f"Nothing was measured, because {cause}.\n{self.summary}")
        if broken and self._on_error != "skip":
            way_out = "\nFix them, or pass --on-error skip to leave them out." if self._on_error else ""
            cause = f"the data has {counted(len(broken), 'broken file')}"
            raise UnusableSamplesError(f"Nothing was measured: {cause}.\n{self.summary}{way_out}")
        self.skipped = broken
