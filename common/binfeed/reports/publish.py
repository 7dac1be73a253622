"""Writes the reports of a run or a comparison into its draft, and publishes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from binfeed.core.files import write_lines
from binfeed.core.publishing import Draft
from binfeed.evaluate.comparison.result import CHANGED, SHEET, Comparison, write_comparison
from binfeed.evaluate.metrics.metric import Change
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN, write_run
from binfeed.reports.changed import FoundSets, write_changed_csv
from binfeed.reports.comparison import comparison_markdown
from binfeed.reports.comparison_figure import comparison_figure
from binfeed.reports.figures import run_figure, save_figure
from binfeed.reports.run import markdown_report


def publish_run(draft: Draft, run: Run, sources: Sequence[str], labels: NDArray[np.int64] | None) -> None:
    write_lines(draft.file(MARKDOWN), markdown_report(run))
    save_figure(lambda: run_figure(run), draft.file(FIGURE))
    write_run(draft, run, sources, labels)
    draft.publish()


def publish_comparison(
    draft: Draft, comparison: Comparison, changes: Mapping[int, Sequence[Change]], label_shift: int
) -> Comparison:
    """Publish a comparison, and give it back with any note on its report. `changes` are by batch size."""
    sets = FoundSets(comparison, label_shift)
    listed = ((size, change) for size, each in changes.items() for change in each)
    write_changed_csv(draft.file(CHANGED), listed, sets.class_name)
    if changes:
        size = comparison.worst.batch_size if comparison.worst.changed else next(iter(changes))
        if fault := sets.draw(changes[size], size, draft.file(SHEET)):
            comparison = replace(comparison, notes=[*comparison.notes, f"No contact sheet: {fault}"])
    save_figure(lambda: comparison_figure(comparison), draft.file(FIGURE))
    write_lines(draft.file(MARKDOWN), comparison_markdown(comparison, has_sheet=SHEET in draft.names()))
    write_comparison(draft, comparison)
    draft.publish()
    return comparison
