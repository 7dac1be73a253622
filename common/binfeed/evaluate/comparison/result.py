"""What a comparison records. docs/compare.md describes it as comparison.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from binfeed.evaluate.metrics.statistics import Verdict
from binfeed.evaluate.run import Run

_EXIT_CODES = {None: 0, "PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}


@dataclass(frozen=True, kw_only=True)
class Side:
    """One of the two runs. `checksums` are those of its samples and outputs."""

    path: str
    checksums: dict[str, str]
    record: Run


@dataclass(frozen=True, kw_only=True)
class Top1:
    """Fractions. `difference` is the run's minus the reference's, and `interval` Tango's at 95%."""

    reference: float
    run: float
    lost: int
    gained: int
    difference: float
    interval: tuple[float, float]
    verdict: Verdict
    samples_to_settle: int | None


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """`largest` is of any one value. A sample's cosine difference is 1 minus the cosine of its outputs."""

    largest: float
    worst_cosine: float
    mean_cosine: float


@dataclass(frozen=True, kw_only=True)
class Row:
    """A batch size of the run, against one of the reference. None: it cannot be said."""

    batch_size: int
    reference_batch_size: int
    changed: int
    top1: Top1 | None
    outputs: OutputDifference | None


@dataclass(frozen=True, kw_only=True)
class SpeedUp:
    """`reference` and `run` are samples a second."""

    batch_size: int
    reference: float
    run: float
    ratio: float
    unstable: bool


@dataclass(frozen=True)
class Difference:
    what: str
    reference: str
    run: str


class Change(NamedTuple):
    """A changed prediction. Classes are numbered as the reference's labels, and -1 is a background class."""

    source: str
    label: int | None
    reference: int
    run: int

    @property
    def outcome(self) -> str:
        if self.label is None:
            return "changed"
        return (
            "lost" if self.reference == self.label else "gained" if self.run == self.label else "both wrong"
        )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`max_drop` is in points. `qualifiers` go wherever the verdict goes. `folder` holds the report."""

    reference: Side
    run: Side
    samples: int
    max_drop: float
    rows: list[Row]
    speed_ups: list[SpeedUp]
    differences: list[Difference]
    no_verdict_reason: str | None
    qualifiers: list[str]
    notes: list[str]
    command: str
    created: str
    versions: dict[str, str]
    folder: Path | None = field(default=None, compare=False)

    @property
    def worst(self) -> Row:
        """The row that decides."""
        return max(self.rows, key=_badness)

    @property
    def verdict(self) -> Verdict | None:
        return self.worst.top1.verdict if self.worst.top1 else None

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]


def _badness(row: Row) -> tuple[int, float, int]:
    if row.top1 is None:
        return 0, 0, row.changed
    return ("PASS", "INCONCLUSIVE", "FAIL").index(row.top1.verdict), -row.top1.interval[0], row.changed
