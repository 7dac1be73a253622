"""What verify-dataset and validate say of a dataset's check."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from binfeed.core.text import counted, printable, reason_table

if TYPE_CHECKING:
    from binfeed.commands.verify_dataset import Report
    from binfeed.data.sources.source import Finding

_BROKEN_SHOWN = 10
_NOTES_SHOWN = 3


def verify_summary(report: "Report") -> str:
    checked = " and ".join(counted(count, noun) for noun, count in report.checked.items())
    broken = len({finding.source for finding in report.broken})
    verdict = f"{broken:,} broken" if broken else "nothing is broken" if report.ok else "no file is broken"
    lines = [f"Checked {checked} in {printable(report.target)}: {verdict}."]
    if report.layout_fault:
        lines.append(f"The layout is wrong: {report.layout_fault}")
    lines += _section("Broken", report.broken, _BROKEN_SHOWN)
    lines += _section("Notes", report.notes, _NOTES_SHOWN)
    if report.ignored:
        lines.append(ignored_line(report.ignored))
    if report.out_path:
        lines.append(f"The broken files are listed in {printable(report.out_path)}.")
    return "\n".join([*lines, *report.ways_out])


def _section(title: str, findings: Sequence["Finding"], shown_of_a_kind: int) -> list[str]:
    """List a few findings of each kind, so that a flood of one cannot hide another."""
    if not findings:
        return []
    counts: Counter[str] = Counter()
    rows = []
    for source, kind, reason in findings:
        counts[kind] += 1
        if counts[kind] <= shown_of_a_kind:
            rows.append((source, reason))
    tally = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    lines = [f"{title} ({tally}):", reason_table(rows, len(rows))]
    if len(rows) < len(findings):
        lines.append(f"  ... and {len(findings) - len(rows):,} more, which --json gives")
    return lines


def ignored_line(counts: Mapping[str, int]) -> str:
    return "Ignored: " + ", ".join(counted(count, kind) for kind, count in counts.items())
