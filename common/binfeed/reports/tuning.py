"""The sections of tune's report: the winner, and each candidate's accuracy against its speed."""

from collections.abc import Sequence

from binfeed.core.sections import ABSENT, Bar, Heading, Plot, Section, Table, Text
from binfeed.core.text import counted
from binfeed.reports.run import figure_text
from binfeed.verdict.tuning import Candidate, Tuning


def tuning_sections(tuning: Tuning, title: str, remarks: Sequence[str], limit: float | None) -> list[Section]:
    """Give the report. `remarks` follow the winner, and `limit` is the largest drop allowed."""
    candidates, winner = tuning.candidates, tuning.winner
    judged = [each for each in candidates if each.verdict]
    lines = [f"{tuning.verdict}: there is no winner, since no candidate has passed."]
    if winner:
        lines = [
            f"PASS: the winner is {_title(winner)}, with {figure_text(winner.throughput or 0)} samples/s.",
            f"For it, {winner.finding}.",
            f"Its model: {winner.model}",
        ]
    undecided = [
        f"{_title(each)}: {each.finding}."
        + (
            f" About {counted(each.samples_to_pass, 'sample')} might clear it."
            if each.samples_to_pass
            else ""
        )
        for each in judged
        if each.verdict == "INCONCLUSIVE"
    ]
    others = [
        f"{_title(each)}: {each.finding.rstrip('.')}."
        for each in candidates
        if each.finding and each.verdict in (None, "FAIL")
    ]
    speeds = [
        Bar(_title(each), each.throughput, figure_text(each.throughput), verdict=each.verdict)
        for each in candidates
        if each.throughput
    ]
    differences = [
        Bar(
            _title(each),
            each.difference or 0,
            f"{figure_text(each.throughput)}/s",
            each.interval,
            each.verdict,
        )
        for each in judged
        if each.interval and each.throughput
    ]
    figure = next((each.figure for each in judged if each.figure), "")
    return [
        Heading(title),
        Text("The fastest that passes", [*lines, *remarks], tuning.verdict),
        Text("To run it", [winner.command] if winner and winner.command else [], "commands"),
        Table("Candidates", [_row(each) for each in candidates if each.throughput], text_columns=3),
        Text("Faster, but undecided" if winner else "Undecided", undecided),
        Text("Ruled out", others),
        Plot(f"Difference in {figure}, the fastest first", differences, None if limit is None else -limit),
        Plot("Samples a second", speeds),
    ]


def _title(candidate: Candidate) -> str:
    precision = candidate.precision.partition(" ")[0]
    return f"{candidate.backend} {precision} on {candidate.device} at batch size {candidate.batch_size}"


def _row(candidate: Candidate) -> dict[str, str]:
    interval = candidate.interval
    return {
        "backend": candidate.backend,
        "device": candidate.device,
        "precision": candidate.precision,
        "batch": str(candidate.batch_size),
        "samples/s": figure_text(candidate.throughput or 0),
        "median ms": figure_text(candidate.latency_ms or 0),
        "difference": f"{candidate.difference:+.2f}" if interval else ABSENT,
        "95% interval": f"{interval[0]:+.2f} to {interval[1]:+.2f}" if interval else ABSENT,
        "verdict": candidate.verdict or ABSENT,
    }
