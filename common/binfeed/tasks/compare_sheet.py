"""Class names and pictures for changed samples, from the runs' batch sets where they can still be found."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from binfeed import contact_sheet
from binfeed.batches.reader import BatchSet, open_batches
from binfeed.datasets.imagenet import readable_name
from binfeed.errors import BinfeedError
from binfeed.evaluate.comparison.result import Change, Comparison, Side
from binfeed.evaluate.views import is_video_set
from binfeed.recipes.pictures import sample_pictures
from binfeed.tasks.inspect_values import spread
from binfeed.text import counted, printable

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
