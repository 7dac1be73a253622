"""A run as the terminal shows it."""

from collections.abc import Sequence
from pathlib import Path

from binfeed.evaluate import report
from binfeed.evaluate.gpu_report import GPU_LEGEND
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_reader import MARKDOWN
from binfeed.text import printable


def run_summary(run: Run, folder: Path) -> str:
    gpu_table = report.gpu_table(run)
    lines = [
        f"Model:    {report.model_title(run)}",
        f"Backend:  {report.runtime_title(run)}",
        f"Set:      {report.set_title(run)}",
        "",
        *aligned(report.results_table(run)),
        "",
        *([*aligned(gpu_table), "", *GPU_LEGEND] if gpu_table else []),
        *report.table_legend(run),
        *report.caveats(run),
        f"Report: {folder / MARKDOWN}",
    ]
    return "\n".join(map(printable, lines))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
