"""What a comparison records. docs/formats.md describes it as comparison.json."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from binfeed.core.checked_json import from_json, parsing
from binfeed.core.files import write_json
from binfeed.core.publishing import Draft, ResultFolder
from binfeed.evaluate.metrics.statistics import Top1, Verdict
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN, load_record, record_header

RECORD = "comparison.json"
CHANGED = "changed.csv"
SHEET = "changed.png"

_EXIT_CODES = {None: 0, "PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}


@dataclass(frozen=True, kw_only=True)
class Side:
    """One of the two runs. `checksums` are those of its samples and outputs."""

    path: str
    checksums: dict[str, str]
    record: Run


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """How far apart two outputs are. `largest` is of any one value. Cosines are given as 1 - cosine."""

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
    """Two runs, judged. `max_drop` is in points. `qualifiers` go wherever the verdict goes."""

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


def write_comparison(draft: Draft, comparison: Comparison) -> None:
    """Write the record, after the other files, which it lists."""
    header = record_header() | {
        "verdict": comparison.verdict,
        "worst_batch_size": comparison.worst.batch_size,
    }
    body = {name: value for name, value in asdict(comparison).items() if name != "folder"}
    write_json(draft.file(RECORD), header | body | {"files": sorted([RECORD, *draft.names()])})


def _listed_files(folder: Path) -> list[str]:
    record = load_record(folder / RECORD, "")
    with parsing(folder / RECORD, ""):
        return from_json(list[str], record["files"])


_NAMES = (RECORD, CHANGED, SHEET, FIGURE, MARKDOWN)

COMPARISON_FOLDER = ResultFolder(
    noun="comparison",
    record=RECORD,
    listed=_listed_files,
    names=re.compile("|".join(map(re.escape, _NAMES))),
    fixed_names=_NAMES,
    exclusive=False,
)
