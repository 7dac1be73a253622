"""compare: two runs to a verdict, and a report to hand over."""

import os
import shlex
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from binfeed.batches.reader import is_batch_set
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_lines
from binfeed.evaluate.comparison import run_differences as context
from binfeed.evaluate.comparison.align import pair_runs
from binfeed.evaluate.comparison.folder import (
    CHANGED,
    SHEET,
    drafting_comparison,
    replaceable_files,
    write_record,
)
from binfeed.evaluate.comparison.judge import Judge
from binfeed.evaluate.comparison.result import Comparison, Side
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN, load_report
from binfeed.reports.changed import FoundSets, write_changed_csv
from binfeed.reports.comparison import comparison_markdown
from binfeed.reports.comparison_figure import save_comparison_figure


def compare(reference: Path, run: Path, *, max_drop: float = 1.0, out: Path | None = None) -> Comparison:
    """`max_drop` is in points of top-1. With `out`, the report is written there."""
    if out:
        _require_outside_sets(out)
        replaceable_files(out)
    pairing = pair_runs(reference, run)
    judge = Judge(pairing)
    before = Side(
        path=str(reference), checksums=load_report(reference)["checksums"], record=pairing.reference.run
    )
    after = Side(path=str(run), checksums=load_report(run)["checksums"], record=pairing.run.run)
    rows = judge.rows(max_drop / 100)
    speed_ups = context.speed_ups(before.record, after.record)
    comparison = Comparison(
        reference=before,
        run=after,
        samples=len(pairing.order),
        max_drop=max_drop,
        rows=rows,
        speed_ups=speed_ups,
        differences=context.differences(before.record, after.record),
        no_verdict_reason=judge.no_verdict_reason,
        qualifiers=_qualifiers(before, after) + context.weak_reference(pairing, rows, max_drop / 100),
        notes=context.notes(pairing, speed_ups),
        command=_command(reference, run, max_drop, out),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={"binfeed": version("binfeed"), "python": python_version(), "numpy": version("numpy")},
        folder=out,
    )
    return _write(comparison, judge, FoundSets(comparison, pairing.label_shift), out) if out else comparison


def _qualifiers(reference: Side, run: Side) -> list[str]:
    is_itself = (reference.record, reference.checksums) == (run.record, run.checksums)  # a copy too
    is_demo = reference.record.batch_set.demo or run.record.batch_set.demo
    return ["a run compared with itself"] * is_itself + ["only a demonstration"] * is_demo


def _write(comparison: Comparison, judge: Judge, sets: FoundSets, out: Path) -> Comparison:
    sizes = [row.batch_size for row in comparison.rows if row.changed]
    with drafting_comparison(out) as draft:
        changes = ((size, change) for size in sizes for change in judge.changes(size))
        write_changed_csv(draft / CHANGED, changes, sets.class_name)
        if sizes:
            size = comparison.worst.batch_size if comparison.worst.changed else sizes[0]
            if fault := sets.draw(list(judge.changes(size)), size, draft / SHEET):
                comparison = replace(comparison, notes=[*comparison.notes, f"No contact sheet: {fault}"])
        save_comparison_figure(comparison, draft / FIGURE)
        write_lines(draft / MARKDOWN, comparison_markdown(comparison, has_sheet=(draft / SHEET).exists()))
        write_record(comparison, draft)
    return comparison


def _require_outside_sets(out: Path) -> None:
    real = Path(os.path.realpath(out))
    if holder := next(filter(is_batch_set, (real, *real.parents)), None):
        raise BinfeedError(
            f"{out} lies in the batch set {holder}, where vendor tools would read the report as an input. "
            "Give -o a folder outside it."
        )


def _command(reference: Path, run: Path, max_drop: float, out: Path | None) -> str:
    paths = (f"./{path}" if str(path).startswith("-") else str(path) for path in (reference, run))
    words = ["binfeed", "compare", *paths, "--max-drop", str(max_drop)]
    return shlex.join(words + (["-o", str(out)] if out else []))
