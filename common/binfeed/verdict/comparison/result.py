"""What a comparison records. docs/formats.md describes it as comparison.json."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from binfeed.core.checked_json import from_json, parsing
from binfeed.core.files import write_json
from binfeed.core.publishing import Draft, ResultFolder
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import FIGURE, MARKDOWN, load_record, record_header, run_record
from binfeed.verdict.tasks import TASKS
from binfeed.verdict.tasks.choose import task_named
from binfeed.verdict.tasks.figures import PairedDifference
from binfeed.verdict.tasks.statistics import Agreement, Verdict
from binfeed.verdict.tasks.task import ClassLoss, LowestPsnr

MAX_DROP = "--max-drop"
RECORD = "comparison.json"
CHANGED = "changed.csv"
SHEET = "changed.png"
WORST = "worst.png"

Role = Literal["predictions", "main", "other"]
"""An output is a decoder's predictions, one that the task reads, or another."""

_BEST_FIRST = ("PASS", "INCONCLUSIVE", "FAIL")
EXIT_CODES = {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}


@dataclass(frozen=True, kw_only=True)
class Side:
    """One of the two runs. `checksums` are those of its samples and outputs."""

    path: str
    checksums: dict[str, str]
    record: Run


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """How far apart two outputs are. `largest` is of any one value. Cosines are given as 1 - cosine.

    A sample's error is the norm of its difference over the norm of the reference's. `kinds` are the two
    sides' where they differ, such as logits and probabilities. `clipped` counts the values at an end of the
    run's range where the reference goes on. `small_error` is that of the channels that others dwarf, such as
    a detector's scores beside its boxes, over all samples. `channel_error` is the largest difference in any
    channel, as a share of that channel's largest value. The reference `varies` unless all samples have one
    output.
    """

    largest: float
    worst_cosine: float
    mean_cosine: float
    worst_error: float
    worst_error_source: str
    worst_cosine_source: str
    kinds: list[str]
    clipped: int
    reference_range: tuple[float, float]
    run_range: tuple[float, float]
    small_error: float | None
    channel_error: float
    varies: bool


@dataclass(frozen=True, kw_only=True)
class OutputComparison:
    """One output of both runs. `shares` are its task's figures, and `fault` is why it has no difference.

    Predictions have no difference, and `is_equal` stands in for it.
    """

    name: str
    role: Role = "other"
    is_equal: bool = False
    difference: OutputDifference | None = None
    agreement: Agreement | None = None
    psnr: LowestPsnr | None = None
    shares: dict[str, float] = field(default_factory=dict)
    fault: str | None = None
    holds_class_numbers: bool = False


@dataclass(frozen=True)
class GateResult:
    """One gate, by its flag, at one batch size. `finding` gives the grounds in words."""

    gate: str
    limit: float
    batch_size: int
    verdict: Verdict
    finding: str


@dataclass(frozen=True, kw_only=True)
class Row:
    """A batch size of the run, against one of the reference.

    `figure` is the task's first, if both have it, and `outputs` the main output's difference.
    """

    batch_size: int
    reference_batch_size: int
    changed: int
    figure: PairedDifference | None
    outputs: OutputDifference | None
    each_output: list[OutputComparison]
    class_losses: list[ClassLoss]
    cautions: list[str]


@dataclass(frozen=True, kw_only=True)
class SpeedUp:
    """Two runs' throughput at one batch size, in samples a second."""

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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two runs, judged. `max_drop` is in the figure's points or unit.

    `qualifiers` go wherever the verdict goes, and `caveats` spell out what the runs accepted or left out.
    """

    reference: Side
    run: Side
    task: str
    samples: int
    distinct_samples: int
    max_drop: float
    gates: list[GateResult]
    rows: list[Row]
    speed_ups: list[SpeedUp]
    differences: list[Difference]
    qualifiers: list[str]
    caveats: list[str]
    notes: list[str]
    command: str
    created: str
    versions: dict[str, str]
    folder: Path | None = field(default=None, compare=False)

    @property
    def deciding_gates(self) -> list[GateResult]:
        """Each gate at its worst batch size, with the worst gate first."""
        rows = {row.batch_size: row for row in self.rows}
        worst: dict[str, GateResult] = {}
        for gate in sorted(self.gates, key=lambda each: _badness(rows[each.batch_size]), reverse=True):
            if gate.gate not in worst or _rank(gate) > _rank(worst[gate.gate]):
                worst[gate.gate] = gate
        return sorted(worst.values(), key=_rank, reverse=True)

    @property
    def worst(self) -> Row:
        """The row that decides."""
        return next(row for row in self.rows if row.batch_size == self.deciding_gates[0].batch_size)

    @property
    def verdict(self) -> Verdict:
        return self.deciding_gates[0].verdict

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_json(self) -> dict[str, Any]:
        is_open = self.verdict == "INCONCLUSIVE"
        summary = {
            "verdict": self.verdict,
            "worst_batch_size": self.worst.batch_size,
            "no_verdict_reason": self.deciding_gates[0].finding if is_open else None,
        }
        record: dict[str, Any] = summary | asdict(self)
        del record["folder"]
        for name, side in (("reference", self.reference), ("run", self.run)):
            record[name]["record"] = run_record(side.record)
        absent = {kind.name: None for task in map(task_named, TASKS) for kind in task.figure_kinds[:1]}
        for stored, row in zip(record["rows"], self.rows, strict=True):
            del stored["figure"]
            stored |= absent | ({row.figure.kind.name: row.figure.to_json()} if row.figure else {})
        return record


def worst_exit_code(comparisons: Iterable[Comparison]) -> int:
    verdicts = (comparison.verdict for comparison in comparisons)
    return EXIT_CODES[max(verdicts, key=_BEST_FIRST.index)]


def _rank(gate: GateResult) -> int:
    return _BEST_FIRST.index(gate.verdict)


def _badness(row: Row) -> tuple[float, int, float]:
    return (
        -row.figure.interval[0] if row.figure else 0,
        row.changed,
        row.outputs.worst_error if row.outputs else 0,
    )


def write_comparison(draft: Draft, comparison: Comparison) -> None:
    """Write the record, after the other files, which it lists."""
    files = sorted([RECORD, *draft.names()])
    write_json(draft.file(RECORD), record_header(draft) | comparison.to_json() | {"files": files})


def _listed_files(folder: Path) -> tuple[str | None, list[str]]:
    record = load_record(folder / RECORD, "")
    with parsing(folder / RECORD, ""):
        return record.get("made_by"), from_json(list[str], record["files"])


_NAMES = (RECORD, CHANGED, SHEET, WORST, FIGURE, MARKDOWN)

COMPARISON_FOLDER = ResultFolder(
    noun="comparison",
    record=RECORD,
    listed=_listed_files,
    names=re.compile("|".join(map(re.escape, _NAMES))),
    fixed_names=_NAMES,
    exclusive=False,
    made_by="compare",
)
