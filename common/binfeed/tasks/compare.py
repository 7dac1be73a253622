"""compare: two runs to a verdict, and a report to hand over."""

import shlex
from contextlib import nullcontext
from pathlib import Path

from binfeed.batches.reader import require_outside_sets
from binfeed.core.publishing import drafting
from binfeed.evaluate.comparison.align import pair_runs
from binfeed.evaluate.comparison.judge import judge, no_verdict_reason
from binfeed.evaluate.comparison.result import COMPARISON_FOLDER, Comparison, Side
from binfeed.evaluate.run import now, software_versions
from binfeed.reports import run_differences
from binfeed.reports.publish import publish_comparison


def compare(reference: Path, run: Path, *, max_drop: float = 1.0, out: Path | None = None) -> Comparison:
    """Judge `run` against `reference`. `max_drop` is in points of top-1. A report goes to `out`, if given."""
    if out:
        require_outside_sets(out, "-o")
    with drafting(COMPARISON_FOLDER, out) if out else nullcontext() as draft:
        pairing = pair_runs(reference, run)
        before, after = (
            Side(path=str(stored.folder), checksums=stored.checksums, record=stored.run)
            for stored in (pairing.reference, pairing.run)
        )
        judged = [judge(pairing, size, max_drop / 100) for size in pairing.run.outputs]
        rows = [row for row, _ in judged]
        speed_ups = run_differences.speed_ups(before.record, after.record)
        comparison = Comparison(
            reference=before,
            run=after,
            samples=len(pairing.order),
            max_drop=max_drop,
            rows=rows,
            speed_ups=speed_ups,
            differences=run_differences.differences(before.record, after.record),
            no_verdict_reason=no_verdict_reason(pairing),
            qualifiers=_qualifiers(before, after)
            + run_differences.weak_reference(pairing, rows, max_drop / 100),
            notes=run_differences.notes(pairing, speed_ups),
            command=_command(reference, run, max_drop, out),
            created=now(),
            versions=software_versions("numpy"),
            folder=out,
        )
        changes = {row.batch_size: findings.changes for row, findings in judged if row.changed}
        return publish_comparison(draft, comparison, changes, pairing.label_shift) if draft else comparison


def _qualifiers(reference: Side, run: Side) -> list[str]:
    is_itself = (reference.record, reference.checksums) == (run.record, run.checksums)  # a copy too
    is_demo = reference.record.batch_set.demo or run.record.batch_set.demo
    return ["a run compared with itself"] * is_itself + ["only a demonstration"] * is_demo


def _command(reference: Path, run: Path, max_drop: float, out: Path | None) -> str:
    paths = (f"./{path}" if str(path).startswith("-") else str(path) for path in (reference, run))
    words = ["binfeed", "compare", *paths, "--max-drop", str(max_drop)]
    return shlex.join(words + (["-o", str(out)] if out else []))
