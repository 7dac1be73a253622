"""What a search for the fastest passing candidate records. docs/formats.md describes it as tune.json."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from binfeed.core.checked_json import from_json, parsing
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json
from binfeed.core.ownership import require_replaceable
from binfeed.verdict.comparison.result import EXIT_CODES, Comparison
from binfeed.verdict.run_folder import FORMAT, load_record
from binfeed.verdict.tasks.statistics import Verdict

RECORD = "tune.json"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One way to run a model. None was not measured.

    Attributes:
        name: That of its folder under `candidates`, where it has been judged.
        precision: What it computes in, as a run names that.
        model: Its file, or the name of a model that runs in PyTorch.
        throughput: Samples a second. `latency_ms` is a batch's median time.
        finding: The grounds of its verdict, or why it has none.
        figure: The title of the task's first figure. `difference` and `interval` are in its points or unit.
        samples_to_pass: How many in all would turn INCONCLUSIVE into PASS, if they were like these.
        command: What repeats its run.
    """

    name: str
    backend: str
    device: str
    precision: str
    batch_size: int
    model: str
    model_sha256: str = ""
    throughput: float | None = None
    latency_ms: float | None = None
    verdict: Verdict | None = None
    finding: str = ""
    figure: str | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    samples_to_pass: int | None = None
    command: str | None = None

    def judged(self, comparison: Comparison) -> Self:
        finding = comparison.deciding_gates[0].finding
        own = replace(
            self, verdict=comparison.verdict, finding=finding, command=comparison.run.record.command
        )
        if (paired := comparison.worst.figure) is None:
            return own
        scale, (low, high) = paired.kind.scale, paired.interval
        may_pass = paired.difference * scale > -comparison.max_drop
        return replace(
            own,
            figure=f"{paired.kind.title}, in {paired.kind.difference_unit or 'its own unit'}",
            difference=paired.difference * scale,
            interval=(low * scale, high * scale),
            samples_to_pass=paired.samples_to_settle if may_pass else None,
        )


@dataclass(frozen=True)
class Tuning:
    """The candidates, the fastest first. `key` changes with whatever would change their results."""

    key: str
    candidates: Sequence[Candidate]
    is_finished: bool = False

    @property
    def winner(self) -> Candidate | None:
        return next((each for each in self.candidates if each.verdict == "PASS"), None)

    @property
    def verdict(self) -> Verdict:
        """The best of any candidate."""
        found = {each.verdict for each in self.candidates}
        return "PASS" if "PASS" in found else "INCONCLUSIVE" if "INCONCLUSIVE" in found else "FAIL"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def having(self, candidate: Candidate) -> "Tuning":
        """Add a candidate, or replace the one of its name."""
        others = [each for each in self.candidates if each.name != candidate.name]
        ordered = sorted([*others, candidate], key=lambda each: (-(each.throughput or 0), each.name))
        return replace(self, candidates=ordered)

    def to_json(self) -> dict[str, Any]:
        return {
            "winner": self.winner and asdict(self.winner),
            "candidates": list(map(asdict, self.candidates)),
        }

    def write(self, folder: Path) -> None:
        header = {"format": FORMAT, "written_by": f"binfeed {version('binfeed')}", "key": self.key}
        write_json(folder / RECORD, header | {"finished": self.is_finished} | self.to_json())


def withdraw_tuning(folder: Path) -> Tuning | None:
    """Give the folder's search if it was interrupted, and delete a finished one. Refuse a foreign file."""
    path = folder / RECORD
    if not require_replaceable([path], _read, what="a record of tune's", way_out="Give -o another folder."):
        return None
    if (earlier := _read(path)) and not earlier.is_finished:
        return earlier
    path.unlink()
    return None


def _read(path: Path) -> Tuning | None:
    with suppress(BinfeedError), parsing(path, ""):
        record = load_record(path, "")
        return Tuning(record["key"], from_json(list[Candidate], record["candidates"]), record["finished"])
    return None
