"""compare: two runs to a verdict, and a report to hand over."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from binfeed.batches.reader import BatchSet, require_outside_sets
from binfeed.commands.keywords import AnyPath, CompareKeywords
from binfeed.commands.results import ComparisonResult, RunResult, comparison_result, path_of
from binfeed.commands.run_samples import find_set
from binfeed.commands.settings import gates_of
from binfeed.core.doubts import accepting
from binfeed.core.flags import flag_words
from binfeed.core.options import read_options
from binfeed.core.publishing import drafting
from binfeed.core.text import shell_command, shell_word
from binfeed.reports import run_differences
from binfeed.reports.changed import Evidence
from binfeed.reports.comparison import comparison_summary
from binfeed.reports.page import Port, write_page
from binfeed.reports.publish import publish_comparison
from binfeed.reports.run import class_title
from binfeed.verdict.comparison.align import Pairing, pair_runs
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.judge import judge
from binfeed.verdict.comparison.looks import share_of_risk
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, Comparison, Side
from binfeed.verdict.comparison.verdict import apply_gates
from binfeed.verdict.run import now, software_versions
from binfeed.verdict.run_folder import StoredRun, read_run
from binfeed.verdict.tasks import CLASSIFICATION
from binfeed.verdict.tasks.statistics import spending

_NO_GATES = Gates()


def compare(
    reference: AnyPath | RunResult, run: AnyPath | RunResult, **options: Unpack[CompareKeywords]
) -> ComparisonResult:
    """Judge a run against a reference, sample by sample. A FAIL is returned, not raised.

    Args:
        reference: A run's folder, or a result of `bench`.
        run: The same for the port.
        options: The gates, and the folder for the report.
    """
    values = read_options(CompareKeywords, options)
    with accepting(values["accept"]):
        comparison = compare_runs(path_of(reference), path_of(run), gates_of(values), out=values["out"])
    return comparison_result(comparison, comparison_summary(comparison))


def compare_runs(
    reference: Path,
    run: Path,
    gates: Gates = _NO_GATES,
    *,
    out: Path | None = None,
    made_by: str = "compare",
    page: Path | None = None,
    batch_set: BatchSet | None = None,
) -> Comparison:
    """Judge `run` against `reference`, with reports in the folder `out` and the HTML `page` if given.

    `made_by` is the command that those belong to. `batch_set` is the set of both runs, if it is at hand.
    """
    if out:
        require_outside_sets(out, "-o")
    kind = COMPARISON_FOLDER.of(made_by)
    with drafting(kind, out) if out else nullcontext() as draft:
        if out:
            kind.withdraw(out)  # so that a failure leaves no earlier PASS
        stored = read_run(reference)
        comparison, evidence = judge_runs(stored, read_run(run), gates, batch_set)
        if out and made_by == "compare":
            comparison = replace(comparison, command=f"{comparison.command} -o {shell_word(out)}")
        comparison = replace(comparison, folder=out)
        if page:
            write_page(page, stored, [Port(comparison, evidence)], made_by)
        return publish_comparison(draft, comparison, evidence) if draft else comparison


def paired(reference: StoredRun, run: StoredRun, gates: Gates) -> Pairing:
    by_agreement, by_psnr = gates.min_agreement is not None, gates.min_psnr is not None
    return pair_runs(reference, run, gates.task, by_agreement=by_agreement, by_psnr=by_psnr)


def judge_runs(
    reference: StoredRun, run: StoredRun, gates: Gates, batch_set: BatchSet | None = None
) -> tuple[Comparison, Evidence]:
    """Give the verdict on each batch size, and also the samples behind the figures."""
    with spending(share_of_risk(reference.run, run.run)):
        return _judge_runs(reference, run, gates, batch_set)


def _judge_runs(
    reference: StoredRun, run: StoredRun, gates: Gates, batch_set: BatchSet | None
) -> tuple[Comparison, Evidence]:
    pairing = paired(reference, run, gates)
    before, after = (
        Side(path=str(stored.folder), checksums=stored.checksums, record=stored.run)
        for stored in (reference, run)
    )
    judged = {size: judge(pairing, size) for size in pairing.run.outputs}
    evidence = Evidence(pairing, judged, lambda stored: batch_set or find_set(stored))
    speed_ups = run_differences.speed_ups(before.record, after.record)

    def title(label: int) -> str:
        is_a_label = pairing.task.name == CLASSIFICATION or pairing.reference.labels is None
        return class_title(label, evidence.class_name(label) if is_a_label else "")

    rows, results = [], []
    for row, findings, *_ in judged.values():
        named = [replace(loss, name=evidence.class_name(loss.label)) for loss in row.class_losses]
        row = replace(row, class_losses=named)
        row, row_results = apply_gates(gates, pairing, row, findings, speed_ups, title)
        rows.append(row)
        results += row_results
    comparison = Comparison(
        reference=before,
        run=after,
        task=pairing.task.name,
        samples=len(pairing.order),
        distinct_samples=int(pairing.distinct.sum()),
        max_drop=pairing.task.max_drop if gates.max_drop is None else gates.max_drop,
        gates=results,
        rows=rows,
        speed_ups=speed_ups,
        differences=run_differences.differences(before.record, after.record),
        qualifiers=run_differences.qualifiers(before.record, after.record),
        caveats=run_differences.both_caveats(before.record, after.record),
        notes=run_differences.notes(pairing, rows, speed_ups),
        command=shell_command(["binfeed", "compare", reference.folder, run.folder, *flag_words(gates)]),
        created=now(),
        versions=software_versions("numpy"),
    )
    return comparison, evidence
