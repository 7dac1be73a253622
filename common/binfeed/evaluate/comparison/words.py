"""A comparison in words, for the terminal, report.md and report.png alike."""

import math
from collections.abc import Sequence

from binfeed.evaluate.comparison.result import Comparison, Row, Side, Top1
from binfeed.evaluate.report import figure_text, model_title, runtime_title
from binfeed.text import counted

Table = list[Sequence[str]]
"""The headings and the rows, or nothing."""

_EXACT_BELOW = 1000


def side_title(side: Side) -> str:
    return f"{side.path} ({model_title(side.record)}, {runtime_title(side.record)})"


def headline(comparison: Comparison) -> str:
    """The verdict, never without its qualifiers."""
    qualifiers = f" ({'; '.join(comparison.qualifiers)})" if comparison.qualifiers else ""
    return (comparison.verdict or "No verdict") + qualifiers


def conclusion(comparison: Comparison) -> list[str]:
    """The verdict and its grounds, a sentence a line."""
    row, samples = comparison.worst, counted(comparison.samples, "sample")
    where = f" at batch size {row.batch_size}, the worst" if len(comparison.rows) > 1 else ""
    if row.top1 is None:
        return [
            f"{headline(comparison)}: {comparison.no_verdict_reason}.",
            f"Predictions agree on {comparison.samples - row.changed:,} of {samples}{where}.",
        ]
    finding = {"PASS": "ruled out", "FAIL": "established"}.get(
        row.top1.verdict, "neither ruled out nor established"
    )
    allowed = f"{comparison.max_drop:g} point{'s' * (comparison.max_drop != 1)}"
    lines = [
        f"{headline(comparison)}: a top-1 drop of more than {allowed} is {finding}.",
        f"The difference is {points(row.top1.difference)} points (95% interval "
        f"{interval_text(row.top1, comparison.max_drop)}) over {samples}{where}.",
    ]
    if row.top1.verdict == "INCONCLUSIVE":
        lines.append(_what_would_settle(row.top1, comparison.max_drop))
    return lines


def _what_would_settle(top1: Top1, max_drop: float) -> str:
    if (needed := top1.samples_to_settle) is None:
        return (
            "The drop is at or very near the limit, and if it stays there no practical number of samples "
            "settles it. Four times the samples would about halve the interval."
        )
    step = 1 if needed < _EXACT_BELOW else 10 ** (len(str(needed)) - 2)
    outcome = "PASS" if top1.difference > -max_drop / 100 else "FAIL"
    condition = "the shares lost and gained hold" if top1.lost or top1.gained else "still none is lost"
    about = math.ceil(needed / step) * step
    return f"About {about:,} samples in all would settle it, as {outcome} if {condition}."


def points(fraction: float, decimals: int = 2) -> str:
    return f"{fraction * 100:+.{decimals}f}" if fraction else "0.00"


def interval_text(top1: Top1, max_drop: float) -> str:
    """With more decimals where two would hide which side of the limit an end is on."""

    def is_clear(decimals: int) -> bool:
        return all(abs(end * 100 + max_drop) > 10**-decimals / 2 for end in top1.interval)

    decimals = next(filter(is_clear, range(2, 6)), 6)
    return " to ".join(points(end, decimals) for end in top1.interval)


def size_text(row: Row) -> str:
    other = row.reference_batch_size
    return str(row.batch_size) + (f" vs {other}" if other != row.batch_size else "")


def accuracy_table(comparison: Comparison) -> Table:
    if comparison.verdict is None:
        agreeing = [
            [size_text(row), f"{row.changed:,}", _agreement(row.changed, comparison.samples)]
            for row in comparison.rows
        ]
        return [["batch", "changed", "agreement"], *agreeing]
    rows = [
        [
            size_text(row),
            f"{top1.reference:.2%}",
            f"{top1.run:.2%}",
            points(top1.difference),
            interval_text(top1, comparison.max_drop),
            *(f"{count:,}" for count in (row.changed, top1.lost, top1.gained)),
            top1.verdict + "*" * bool(comparison.qualifiers),
        ]
        for row in comparison.rows
        if (top1 := row.top1)
    ]
    headings = [
        "batch",
        "reference top-1",
        "run top-1",
        "points",
        "95% interval",
        "changed",
        "lost",
        "gained",
    ]
    return [[*headings, "verdict"], *rows]


def _agreement(changed: int, samples: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{(samples - changed) * 10_000 // samples / 100:.2f}%"


def outputs_table(comparison: Comparison) -> Table:
    rows = [
        [
            size_text(row),
            *(f"{value:.3g}" for value in (apart.largest, apart.worst_cosine, apart.mean_cosine)),
        ]
        for row in comparison.rows
        if (apart := row.outputs)
    ]
    return (
        [["batch", "largest output difference", "worst 1 - cosine", "mean 1 - cosine"], *rows] if rows else []
    )


def speed_table(comparison: Comparison) -> Table:
    rows = [
        [
            str(speed.batch_size),
            figure_text(speed.reference),
            figure_text(speed.run),
            f"{'~' * speed.unstable}{figure_text(speed.ratio)}x",
        ]
        for speed in comparison.speed_ups
    ]
    return [["batch", "reference samples/s", "run samples/s", "speed-up"], *rows] if rows else []


def differences_table(comparison: Comparison) -> Table:
    rows = [[each.what, each.reference, each.run] for each in comparison.differences]
    return [["differs", "reference", "run"], *rows] if rows else []


def legend(comparison: Comparison) -> list[str]:
    lines = []
    if comparison.qualifiers and comparison.verdict:
        lines.append(f"* Read with care: {'; '.join(comparison.qualifiers)}.")
    if any(row.batch_size != row.reference_batch_size for row in comparison.rows):
        lines.append("'vs' gives the reference's first batch size, used where it lacks the run's.")
    if any(speed.unstable for speed in comparison.speed_ups):
        lines.append("~ marks unstable timings.")
    if not comparison.differences:
        lines.append("Model, batch set, recipe, backend, device and precision are the same.")
    return lines
