"""A listed dataset, and the rules for each entry of a list: a file, once, with a label in range."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import MISSING, UnusableSamplesError
from binfeed.core.sample import Target
from binfeed.core.text import counted, printable, reason_table

BAD_ENTRY, LISTED_TWICE, OUT_OF_RANGE = "bad-entry", "listed-twice", "label-out-of-range"
MAX_CLASSES = 1_000_000

_FAULTS_SHOWN = 50


@dataclass(frozen=True)
class Dataset:
    """Samples in order. A source is a POSIX path under `root`, and a label indexes `class_names`.

    `ignored` counts what was left out, by a singular phrase that suits `text.counted`.
    `demo` marks the sample photos, whose accuracy means nothing.
    `faults` are a label file's wrong entries. `records` has each file that exists once, perhaps unlabelled.
    `class_ids` are each label's category id, where the labels are COCO's JSON.
    """

    root: Path
    records: Sequence[Record]
    class_names: tuple[str, ...]
    ignored: Mapping[str, int]
    demo: bool
    faults: Sequence[Skipped] = ()
    class_ids: tuple[int, ...] = ()


class Fault(NamedTuple):
    """What is wrong with one entry of a list. `kind` is for programs, and `cause` for people."""

    kind: str
    cause: str


class LabelRange(NamedTuple):
    """The labels from 0 to `classes` - 1. `why` says where that number comes from: "num_classes is 400"."""

    classes: int = MAX_CLASSES
    why: str = ""

    def check(self, number: int, offset: int | None = None) -> int | Fault:
        """Add `offset` to a number, and check the sum. It is None where --label-offset does not apply."""
        label = number + (offset or 0)
        if 0 <= label < self.classes:
            return label
        cause = f"label {label}{f' ({number} with --label-offset {offset})' if offset else ''}"
        cause += f" is outside 0 to {self.classes - 1:,}{f', since {self.why}' if self.why else ''}"
        if offset == 0 and number == self.classes:
            cause += "; if the list counts from 1, pass --label-offset -1"
        return Fault(OUT_OF_RANGE, cause)


def stat_record(path: str | Path, source: str, *, frames: bool = False) -> Record | Fault:
    """Make the unlabelled record of a file or, with `frames`, of the files in a folder together."""
    try:
        status = os.stat(path)
        if not (stat.S_ISDIR if frames else stat.S_ISREG)(status.st_mode):
            return Fault(BAD_ENTRY, "is not a folder of frames" if frames else "is not a file")
        if not frames:
            return Record(source, None, status.st_size, status.st_mtime_ns)
        with os.scandir(path) as found:
            files = [one.stat() for one in found if not one.name.startswith(".") and one.is_file()]
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return Fault(MISSING, f"no such {'folder' if frames else 'file'}")
    except OSError:
        files = []  # still a sample, so that reading it reports why it cannot be read
    size, mtime_ns = sum(one.st_size for one in files), max((one.st_mtime_ns for one in files), default=0)
    return Record(source, None, size, mtime_ns)


class RecordCollector:
    """Turns a list's entries into a record for each file, and at most one fault for each entry."""

    def __init__(self, unit: str = "line") -> None:
        self._unit = unit
        self.records: list[Record] = []
        self.faults: list[Skipped] = []
        self._places: list[int | str] = []  # of the records
        self._indices: dict[str, int] = {}

    def __contains__(self, source: str) -> bool:
        return source in self._indices

    def add(
        self,
        place: int | str,
        source: str,
        file: Record | Fault,
        label: Target | Fault | None,
        *,
        malformed: Fault | None = None,
        may_repeat: bool = False,
    ) -> None:
        """Add the entry at `place`, which is a line's number or a phrase such as "sample 3".

        `malformed` is a fault of the whole line, which explains any other. `may_repeat` allows a file to be
        listed again, though not with another label.
        """
        fault, number = (label, None) if isinstance(label, Fault) else (None, label)
        if isinstance(file, Fault):
            fault = file
        elif (index := self._indices.get(source)) is None:
            self._indices[source] = len(self.records)
            self._places.append(place)
            self.records.append(Record(source, None if malformed else number, file.size, file.mtime_ns))
        else:
            cause, first = (
                f"listed before, at {self._in_words(self._places[index])}",
                self.records[index].class_label,
            )
            if first != number and None not in (first, number):
                fault = Fault(LISTED_TWICE, f"{cause}, with label {first} there and {number} here")
            elif not may_repeat:
                fault = Fault(LISTED_TWICE, cause)
        if fault := malformed or fault:
            self.faults.append(Skipped(source, fault.kind, f"{self._in_words(place)}: {fault.cause}"))

    def _in_words(self, place: int | str) -> str:
        return f"{self._unit} {place:,}" if isinstance(place, int) else place


def refuse_faults(label_file: Path | None, faults: Sequence[Skipped]) -> None:
    """Raise one error for all of a list's wrong entries, if there are any."""
    if not faults:
        return
    if len(faults) > _FAULTS_SHOWN:  # thousands of missing files must not hide the one wrong label
        faults = sorted(faults, key=lambda fault: fault.kind == MISSING)
    table = reason_table([(fault.source, fault.reason) for fault in faults], _FAULTS_SHOWN)
    way_out = "Correct the list, or name those files in a preprocess command's --exclude FILE."
    if any(fault.kind == MISSING for fault in faults):
        way_out += " --on-error skip leaves missing files out."
    count = counted(len(faults), "entry", "entries")
    raise UnusableSamplesError(
        f"{printable(label_file)} has {count} that cannot be used:\n{table}\n{way_out}"
    )
