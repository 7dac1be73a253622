"""A run as the terminal shows it."""

from pathlib import Path

from binfeed.evaluate import report
from binfeed.evaluate.run import Run
from binfeed.evaluate.run_reader import MARKDOWN
from binfeed.text import printable


def run_summary(run: Run, folder: Path) -> str:
    rows = [report.HEADINGS, *map(report.table_row, run.results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Model:    {report.model_title(run)}",
        f"Backend:  {report.runtime_title(run)}",
        f"Set:      {report.set_title(run)}",
        "",
        *("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows),
        "",
        *report.table_legend(run),
        *report.caveats(run),
        f"Report: {folder / MARKDOWN}",
    ]
    return "\n".join(map(printable, lines))
