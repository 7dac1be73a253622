"""Writes the reports of a run or a comparison into its draft, and publishes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.sample import Sample
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_lines
from binfeed.core.publishing import Draft
from binfeed.core.text import counted
from binfeed.evaluate.comparison.result import CHANGED, SHEET, WORST, Comparison, write_comparison
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN, write_run
from binfeed.reports import contact_sheet
from binfeed.reports.changed import Evidence, Shown, write_changed_csv
from binfeed.reports.comparison import comparison_markdown, has_predictions
from binfeed.reports.comparison_figure import comparison_figure
from binfeed.reports.figures import run_figure, save_figure
from binfeed.reports.run import markdown_report


def publish_run(
    draft: Draft,
    run: Run,
    samples: Sequence[Sample],
    first_copy: NDArray[np.int64],
    *,
    figure: bool = True,
) -> None:
    write_lines(draft.file(MARKDOWN), markdown_report(run))
    if figure:
        save_figure(lambda: run_figure(run), draft.file(FIGURE))
    write_run(draft, run, samples, first_copy)
    draft.publish()


def publish_comparison(draft: Draft, comparison: Comparison, evidence: Evidence) -> Comparison:
    """Publish a comparison, and give it back with any note on its report."""
    listed = ((size, change) for size, each in evidence.judged.items() for change in each.findings.changes)
    write_changed_csv(draft.file(CHANGED), listed, evidence.class_name)
    worst = comparison.worst
    try:
        if row := next((each for each in (worst, *comparison.rows) if each.changed), None):
            shown = evidence.changed_samples(row.batch_size)
            title = f"{len(shown)} of {counted(row.changed, 'change')} at batch size {row.batch_size}"
            _draw(shown, draft.file(SHEET), title)
        if (
            not (worst.figure and worst.figure.verdict and has_predictions(comparison))
            and evidence.judged[worst.batch_size].errors.any()
        ):
            title = f"The samples whose outputs differ most at batch size {worst.batch_size}"
            _draw(evidence.worst_samples(worst.batch_size), draft.file(WORST), title)
    except BinfeedError as error:
        comparison = replace(comparison, notes=[*comparison.notes, f"No contact sheet: {error}"])
    save_figure(lambda: comparison_figure(comparison), draft.file(FIGURE))
    write_lines(draft.file(MARKDOWN), comparison_markdown(comparison, draft.names()))
    write_comparison(draft, comparison)
    draft.publish()
    return comparison


def _draw(shown: Sequence[Shown], path: Path, title: str) -> None:
    captions = ["\n".join(each.lines) for each in shown]
    contact_sheet.draw([each.picture for each in shown], captions, path, title=title)
