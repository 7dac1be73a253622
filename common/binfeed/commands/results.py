"""What bench, compare and validate return: the main figures. The folders' JSON files hold the rest."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import files_sha256
from binfeed.reports.run import run_summary
from binfeed.verdict.comparison.result import Comparison
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import REPORT
from binfeed.verdict.tasks.statistics import Verdict


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a run measured at one batch size. None was not measured.

    Attributes:
        figures: The task's, by their names in report.json. An accuracy is a fraction.
        throughput: Samples a second.
        latency_ms: A batch's median time.
    """

    batch_size: int
    figures: Mapping[str, float]
    throughput: float | None
    latency_ms: float | None

    @property
    def top1(self) -> float | None:
        return self.figures.get("top1")

    @property
    def top5(self) -> float | None:
        return self.figures.get("top5")


@dataclass(frozen=True, kw_only=True)
class RunResult(Figures):
    """A run, with the figures of its first batch size. `str` gives what the command prints."""

    samples: int
    folder: Path
    by_batch_size: Mapping[int, Figures] = field(repr=False)
    warnings: tuple[str, ...]
    _given_folder: Path = field(repr=False)
    _summary: str = field(repr=False)
    _report_sha256: str = field(repr=False)

    def __str__(self) -> str:
        return self._summary


@dataclass(frozen=True, kw_only=True)
class ComparisonResult:
    """Two runs, judged. It is true only for a PASS, and `str` gives what the command prints.

    The figures are named after the gates and have their units: `drop` is that of --max-drop, and `agreement`
    a percentage. Each is the worst of any batch size and output, or None where there is none.
    `remarks` are the printed lines that are not about the comparison, such as the dataset's check.
    """

    verdict: Verdict
    task: str
    drop: float | None
    agreement: float | None
    error: float | None
    cosine: float | None
    slowdown: float | None
    reference: RunResult = field(repr=False)
    run: RunResult = field(repr=False)
    folder: Path | None
    warnings: tuple[str, ...] = field(repr=False)
    remarks: str = field(repr=False)
    _summary: str = field(repr=False)
    _comparison: Comparison = field(repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "PASS"

    @property
    def exit_code(self) -> int:
        """The command's: 0 for PASS, 1 for FAIL and 3 for INCONCLUSIVE."""
        return self._comparison.exit_code

    def to_json(self) -> dict[str, Any]:
        """Give what --json prints."""
        return self._comparison.to_json()

    def __str__(self) -> str:
        return self._summary


def run_result(run: Run, folder: Path) -> RunResult:
    figures = [
        Figures(
            batch_size=each.batch_size,
            figures={name: figure.value for name, figure in each.figures.items()},
            throughput=each.throughput,
            latency_ms=each.latency_ms.p50 if each.latency_ms else None,
        )
        for each in run.results
    ]
    return RunResult(
        **vars(figures[0]),
        samples=run.batch_set.samples,
        folder=folder.absolute(),
        by_batch_size={each.batch_size: each for each in figures},
        warnings=tuple(dict.fromkeys([*run.warnings, *run.doubts, *map(str, run.caveats)])),
        _given_folder=folder,
        _summary=run_summary(run, folder),
        _report_sha256=files_sha256([folder / REPORT]),
    )


def path_of(given: object) -> Path:
    """Give the path of a dataset, a batch set or a run, which a Python caller may give as an object."""
    if isinstance(given, BatchSet):
        return given.path
    if isinstance(given, RunResult):
        return _folder_of(given)
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise UsageError(f"Samples and runs are read from disk. Give a path, not {given!r:.40}.")
    return Path(given)


def _folder_of(run: RunResult) -> Path:
    """Give a result's folder, if that still holds the run. It goes into reports, so it is as it was given."""
    report = run.folder / REPORT
    if report.is_file() and files_sha256([report]) != run._report_sha256:
        raise BinfeedError(f"A later run has replaced the one in {run.folder}. Give each its own out=.")
    is_still_there = run._given_folder.absolute() == run.folder
    return run._given_folder if is_still_there else Path(os.path.relpath(run.folder))


def comparison_result(
    comparison: Comparison, summary: str, remarks: str = "", warnings: Sequence[str] = ()
) -> ComparisonResult:
    reference, run = (
        run_result(side.record, Path(side.path)) for side in (comparison.reference, comparison.run)
    )
    outputs = [each for row in comparison.rows for each in row.each_output]
    paired = [row.figure for row in comparison.rows if row.figure]
    differences = [each.difference for each in outputs if each.difference]
    return ComparisonResult(
        verdict=comparison.verdict,
        task=comparison.task,
        drop=max((0 - each.kind.scale * each.difference for each in paired), default=None),
        agreement=min((100 * each.agreement.share for each in outputs if each.agreement), default=None),
        error=max((each.worst_error for each in differences), default=None),
        cosine=min((1 - each.worst_cosine for each in differences), default=None),
        slowdown=max((1 / each.ratio for each in comparison.speed_ups), default=None),
        reference=reference,
        run=run,
        folder=comparison.folder and comparison.folder.absolute(),
        warnings=tuple(dict.fromkeys([*warnings, *reference.warnings, *run.warnings])),
        _summary=summary,
        _comparison=comparison,
        remarks=remarks,
    )
