"""A comparison as the terminal shows it."""

from binfeed.cli.bench_summary import aligned
from binfeed.evaluate.comparison import words
from binfeed.evaluate.comparison.result import Comparison
from binfeed.evaluate.run_reader import MARKDOWN
from binfeed.text import printable, reason_table


def comparison_summary(comparison: Comparison) -> str:
    tables = words.accuracy_table(comparison), words.outputs_table(comparison), words.speed_table(comparison)
    differing = [(each.what, f"{each.reference} -> {each.run}") for each in comparison.differences]
    paragraphs = [
        [
            f"Reference: {words.side_title(comparison.reference)}",
            f"Run:       {words.side_title(comparison.run)}",
        ],
        *(aligned(table) for table in tables if table),
        ["What differs:", *reason_table(differing).split("\n")] if differing else [],
        [*words.legend(comparison), *comparison.notes],
        [*words.conclusion(comparison), *_next_step(comparison)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def _next_step(comparison: Comparison) -> list[str]:
    if comparison.folder:
        return [f"Report: {comparison.folder / MARKDOWN}"]
    changed = any(row.changed for row in comparison.rows)
    return ["Add -o DIR for a report with the changed samples."] if changed else []
