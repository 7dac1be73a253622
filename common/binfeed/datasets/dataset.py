"""A listed dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from binfeed.batches.format import Record, Skipped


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
