"""A listed dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import UnusableSamplesError
from binfeed.core.text import counted, printable, reason_table

MISSING = "missing"

_FAULTS_SHOWN = 50


@dataclass(frozen=True)
class Dataset:
    """Samples in order. A source is a POSIX path under `root`, and a label indexes `class_names`.

    `ignored` counts what was left out, by a singular phrase that suits `text.counted`.
    `demo` marks the sample photos, whose accuracy means nothing.
    `faults` are a label file's wrong entries. `records` has each file that exists once, perhaps unlabelled.
    """

    root: Path
    records: Sequence[Record]
    class_names: tuple[str, ...]
    ignored: Mapping[str, int]
    demo: bool
    faults: Sequence[Skipped] = ()


def refuse_faults(label_file: Path | None, faults: Sequence[Skipped]) -> None:
    if not faults:
        return
    # So that thousands of missing files do not hide the one wrong label.
    ordered = (
        sorted(faults, key=lambda fault: fault.kind == MISSING) if len(faults) > _FAULTS_SHOWN else faults
    )
    table = reason_table([(fault.source, fault.reason) for fault in ordered], _FAULTS_SHOWN)
    way_out = "Correct the list, or name those files in --exclude FILE."
    if any(fault.kind == MISSING for fault in faults):
        way_out += " --on-error skip leaves missing files out."
    count = counted(len(faults), "entry", "entries")
    raise UnusableSamplesError(
        f"{printable(label_file)} has {count} that cannot be used:\n{table}\n{way_out}"
    )
