"""Writes the reports of a run or a comparison into its draft, and publishes it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from binfeed.core.files import write_lines
from binfeed.core.publishing import Draft
from binfeed.core.sample import Sample
from binfeed.core.sections import Pictures, Section
from binfeed.reports import contact_sheet
from binfeed.reports.changed import Evidence, write_changed_csv
from binfeed.reports.comparison import comparison_sections
from binfeed.reports.markdown import markdown
from binfeed.reports.plots import report_image
from binfeed.reports.run import run_sections
from binfeed.verdict.comparison.result import CHANGED, Comparison, write_comparison
from binfeed.verdict.run import Run
from binfeed.verdict.run_folder import FIGURE, MARKDOWN, write_run


def publish_run(
    draft: Draft,
    run: Run,
    samples: Sequence[Sample],
    first_copy: NDArray[np.int64],
    *,
    with_reports: bool = True,
) -> None:
    if with_reports:
        _write_reports(draft, run_sections(run))
    write_run(draft, run, samples, first_copy)
    draft.publish()


def publish_comparison(draft: Draft, comparison: Comparison, evidence: Evidence) -> Comparison:
    """Publish a comparison, and give it back with any note on its report."""
    listed = ((size, change) for size, each in evidence.judged.items() for change in each.findings.changes)
    write_changed_csv(draft.file(CHANGED), listed, evidence.class_name)
    comparison, shown = evidence.sections(comparison)
    _write_reports(draft, comparison_sections([comparison], [shown]))
    write_comparison(draft, comparison)
    draft.publish()
    return comparison


def _write_reports(draft: Draft, sections: Sequence[Section]) -> None:
    write_lines(draft.file(MARKDOWN), [markdown(sections)])
    report_image(sections).save(draft.file(FIGURE), "PNG", compress_level=1)
    for section in sections:
        if isinstance(section, Pictures) and section.samples and section.file:
            pictures = [each.picture for each in section.samples]
            captions = ["\n".join(each.lines) for each in section.samples]
            contact_sheet.draw(
                pictures, captions, draft.file(section.file), title=section.title, side=section.side
            )
