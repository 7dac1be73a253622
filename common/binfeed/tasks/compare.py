"""compare: two runs to a verdict, and a report to hand over."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from binfeed.batches.reader import require_outside_sets
from binfeed.batches.stream import StreamedSet
from binfeed.core.flags import flag_words
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command
from binfeed.evaluate.comparison.align import Pairing, pair_runs
from binfeed.evaluate.comparison.gates import DEFAULT_MAX_DROP, Gates, apply_gates
from binfeed.evaluate.comparison.judge import judge
from binfeed.evaluate.comparison.result import COMPARISON_FOLDER, Comparison, Side
from binfeed.evaluate.run import now, software_versions
from binfeed.evaluate.run_folder import read_run
from binfeed.reports import run_differences
from binfeed.reports.changed import Evidence
from binfeed.reports.page import Port, write_page
from binfeed.reports.publish import publish_comparison
from binfeed.tasks.run_samples import find_set

_NO_GATES = Gates()


def compare(
    reference: Path,
    run: Path,
    gates: Gates = _NO_GATES,
    *,
    out: Path | None = None,
    must_judge: bool = False,
    page: Path | None = None,
    streamed: StreamedSet | None = None,
) -> Comparison:
    """Judge `run` against `reference`, with reports in the folder `out` and the HTML `page` if given.

    `must_judge` gives a verdict by --max-error where no gate is named and there is no top-1.
    `streamed` is the set of both runs, if it is at hand.
    """
    if out:
        require_outside_sets(out, "-o")
    with drafting(COMPARISON_FOLDER, out) if out else nullcontext() as draft:
        if out:
            COMPARISON_FOLDER.withdraw(out)  # so that a failure leaves no earlier PASS
        pairing = pair_runs(read_run(reference), read_run(run))
        comparison, evidence = judge_runs(
            pairing, gates.with_default(pairing, must_judge=must_judge), out, streamed
        )
        if page:
            write_page(page, pairing.reference, [Port(comparison, evidence)])
        return publish_comparison(draft, comparison, evidence) if draft else comparison


def judge_runs(
    pairing: Pairing, gates: Gates, out: Path | None = None, streamed: StreamedSet | None = None
) -> tuple[Comparison, Evidence]:
    """Apply `gates` at each batch size, and also give the samples behind the figures."""
    before, after = (
        Side(path=str(stored.folder), checksums=stored.checksums, record=stored.run)
        for stored in (pairing.reference, pairing.run)
    )
    judged = {size: judge(pairing, size) for size in pairing.run.outputs}
    evidence = Evidence(pairing, judged, lambda stored: streamed or find_set(stored))
    speed_ups = run_differences.speed_ups(before.record, after.record)
    rows, results = [], []
    for row, *_ in evidence.judged.values():
        named = [replace(loss, name=evidence.class_name(loss.label)) for loss in row.class_losses]
        row, row_results = apply_gates(gates, pairing, replace(row, class_losses=named), speed_ups)
        rows.append(row)
        results += row_results
    is_itself = (before.record, before.checksums) == (after.record, after.checksums)  # a copy too
    qualifiers = {
        "a run compared with itself": is_itself,
        "only a demonstration": before.record.batch_set.demo or after.record.batch_set.demo,
        "speed alone": bool(results) and not gates.judge_outputs,
    }
    folders = pairing.reference.folder, pairing.run.folder
    comparison = Comparison(
        reference=before,
        run=after,
        samples=len(pairing.order),
        distinct_samples=int(pairing.distinct.sum()),
        max_drop=DEFAULT_MAX_DROP if gates.max_drop is None else gates.max_drop,
        gates=results,
        rows=rows,
        speed_ups=speed_ups,
        differences=run_differences.differences(before.record, after.record),
        no_verdict_reason=None if results else pairing.no_top1_reason,
        qualifiers=list(filter(qualifiers.get, qualifiers)),
        notes=run_differences.notes(pairing, rows, speed_ups),
        command=shell_command(
            ["binfeed", "compare", *folders, *flag_words(gates), *(("-o", out) if out else ())]
        ),
        created=now(),
        versions=software_versions("numpy"),
        folder=out,
    )
    return comparison, evidence
