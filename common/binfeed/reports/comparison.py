"""A comparison in words and tables, for the terminal and report.md."""

import json
import math
from collections.abc import Iterator, Sequence

from binfeed.core.text import counted, markdown_text, printable, reason_table, some_names
from binfeed.evaluate.comparison.result import CHANGED, MAX_DROP, SHEET, WORST, Comparison, Row, Side
from binfeed.evaluate.metrics.figures import PairedDifference
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN
from binfeed.reports.run import (
    Table,
    aligned,
    class_title,
    figure_text,
    markdown_command,
    markdown_list,
    markdown_section,
    model_title,
    record,
    runtime_title,
)

_EXACT_BELOW = 1000
_FEWEST_OF_A_CLASS = 3


def side_title(side: Side) -> str:
    return f"{side.path} ({model_title(side.record)}, {runtime_title(side.record)})"


def headline(comparison: Comparison) -> str:
    """The verdict, never without its qualifiers."""
    qualifiers = f" ({'; '.join(comparison.qualifiers)})" if comparison.qualifiers else ""
    return comparison.verdict + qualifiers


def conclusion(comparison: Comparison) -> list[str]:
    """Give the verdict and its grounds, a sentence a line."""
    samples = counted(comparison.samples, "sample")
    rows = {each.batch_size: each for each in comparison.rows}
    several = len(rows) > 1
    lines: list[str] = []
    for gate in comparison.deciding_gates:
        where = f" at batch size {gate.batch_size}, the worst" if several else ""
        lead = f"{gate.gate} gives {gate.verdict}" if lines else headline(comparison)
        if gate.gate != MAX_DROP or (figure := rows[gate.batch_size].figure) is None:
            lines.append(f"{lead}{where and f' (batch size {gate.batch_size})'}: {gate.finding}.")
            continue
        amount = f"{signed(figure.difference * figure.kind.scale)} {figure.kind.difference_unit}".rstrip()
        lines += [
            f"{lead}: {gate.finding}.",
            f"The difference is {amount} (95% interval {interval_text(figure, gate.limit)}) over "
            f"{samples}{where}.",
        ]
        if figure.verdict_at(gate.limit / figure.kind.scale) == "INCONCLUSIVE":
            lines.append(_what_would_settle(figure, gate.limit))
    return lines


def cautions(comparison: Comparison) -> list[str]:
    """Say what the figures hide at the batch size that decides, and what the runs accepted or left out."""
    row = comparison.worst
    lines = []
    if lost := [
        each for each in row.class_losses if each.reference_right >= _FEWEST_OF_A_CLASS and not each.run_right
    ]:
        named = [
            f"{class_title(each.label, each.name)} ({each.reference_right:,} of {each.samples:,})"
            for each in lost
        ]
        lines.append(f"The run has lost every sample that the reference gets right of {some_names(named)}.")
    for output in row.each_output:
        if (apart := output.difference) and apart.clipped:
            own, theirs = (
                " to ".join(f"{end:.4g}" for end in ends) for ends in (apart.run_range, apart.reference_range)
            )
            lines.append(
                f"The output {output.name} looks clipped: {counted(apart.clipped, 'value')} stop at the "
                f"ends of its range, {own}, where the reference's runs from {theirs}."
            )
    return [*lines, *row.cautions, *comparison.caveats]


def has_predictions(comparison: Comparison) -> bool:
    agreement = comparison.worst.each_output[0].agreement
    return agreement is not None and agreement.unit == "predictions"


def _what_would_settle(figure: PairedDifference, max_drop: float) -> str:
    if (needed := figure.samples_to_settle) is None:
        return (
            "The drop is at or very near the limit, and if it stays there no practical number of samples "
            "settles it. Four times the samples would about halve the interval."
        )
    step = 1 if needed < _EXACT_BELOW else 10 ** (len(str(needed)) - 2)
    outcome = "PASS" if figure.difference * figure.kind.scale > -max_drop else "FAIL"
    about = math.ceil(needed / step) * step
    return f"About {about:,} samples in all would settle it, as {outcome} if {figure.premise}."


def signed(amount: float, decimals: int = 2) -> str:
    return f"{amount:+.{decimals}f}" if amount else "0.00"


def interval_text(figure: PairedDifference, max_drop: float) -> str:
    """Write a difference's interval, with more decimals where two would hide an end's side of the limit."""
    ends = [end * figure.kind.scale for end in figure.interval]

    def is_clear(decimals: int) -> bool:
        return all(abs(end + max_drop) > 10**-decimals / 2 for end in ends)

    decimals = next(filter(is_clear, range(2, 6)), 6)
    return " to ".join(signed(end, decimals) for end in ends)


def size_text(row: Row) -> str:
    other = row.reference_batch_size
    return str(row.batch_size) + (f" vs {other}" if other != row.batch_size else "")


def accuracy_table(comparison: Comparison) -> Table:
    rows = [cells for row in comparison.rows if (cells := _accuracy_cells(row, comparison))]
    return [list(rows[0]), *(list(cells.values()) for cells in rows)] if rows else []


def _accuracy_cells(row: Row, comparison: Comparison) -> dict[str, str]:
    changed = {"changed": f"{row.changed:,}"} if has_predictions(comparison) else {}
    if (figure := row.figure) is None:
        agreement = _agreement(row.changed, comparison.samples)
        return changed and {"batch": size_text(row), **changed, "agreement": agreement}
    kind, star = figure.kind, "*" if comparison.qualifiers else ""
    return {
        "batch": size_text(row),
        f"reference {kind.title}": kind.text(figure.reference),
        f"run {kind.title}": kind.text(figure.run),
        kind.difference_unit or "difference": signed(figure.difference * kind.scale),
        "95% interval": interval_text(figure, comparison.max_drop),
        **changed,
        **{what: f"{count:,}" for what, count in figure.counts.items()},
        "verdict": figure.verdict + star if figure.verdict else "-",
    }


def _agreement(changed: int, samples: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{(samples - changed) * 10_000 // samples / 100:.2f}%"


def outputs_table(comparison: Comparison) -> Table:
    several = len(comparison.worst.each_output) > 1
    rows = [
        [
            size_text(row),
            *[output.name] * several,
            *(f"{v:.3g}" for v in (apart.largest, apart.worst_error, apart.worst_cosine, apart.mean_cosine)),
        ]
        for row in comparison.rows
        for output in row.each_output
        if (apart := output.difference)
    ]
    figures = ["largest output difference", "worst relative error", "worst 1 - cosine", "mean 1 - cosine"]
    return [["batch", *["output"] * several, *figures], *rows] if rows else []


def share_lines(comparison: Comparison) -> list[str]:
    """Give the task's own figures, at the batch size that decides."""
    return [
        f"{output.name}: {', '.join(f'{share:.2%} {what}' for what, share in output.shares.items())}."
        for output in comparison.worst.each_output
        if output.shares
    ]


def class_table(comparison: Comparison) -> Table:
    rows = [
        [
            class_title(each.label, each.name),
            *(f"{n:,}" for n in (each.samples, each.reference_right, each.run_right)),
        ]
        for each in comparison.worst.class_losses
    ]
    return [["class", "samples", "right in the reference", "right in the run"], *rows] if rows else []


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
    if comparison.qualifiers and comparison.worst.figure and comparison.worst.figure.verdict:
        lines.append(f"* Read with care: {'; '.join(comparison.qualifiers)}.")
    if any(row.batch_size != row.reference_batch_size for row in comparison.rows):
        lines.append("'vs' gives the reference's first batch size, used where it lacks the run's.")
    if any(speed.unstable for speed in comparison.speed_ups):
        lines.append("~ marks unstable timings.")
    if not comparison.differences:
        lines.append("Model, batch set, recipe, backend, device and precision are the same.")
    return lines


def comparison_markdown(comparison: Comparison, files: Sequence[str]) -> Iterator[str]:
    reference, run = comparison.reference, comparison.run
    yield f"# {markdown_text(headline(comparison))}\n"
    yield f"- Reference: {markdown_text(side_title(reference))}"
    yield f"- Run: {markdown_text(side_title(run))}"
    yield f"- Task: {comparison.task}\n"
    finding, *grounds = map(markdown_text, conclusion(comparison))
    yield f"**{finding}** {' '.join(grounds)}\n"
    yield markdown_list(cautions(comparison))
    yield f"![The comparison at each batch size]({FIGURE})\n"
    yield from markdown_section("Predictions", accuracy_table(comparison))
    if figure := comparison.worst.figure:
        yield f"{figure.method}\n"
    yield from markdown_section("Classes that lost most", class_table(comparison))
    yield from markdown_section("Outputs", outputs_table(comparison))
    yield markdown_list(share_lines(comparison))
    yield from markdown_section("Speed", speed_table(comparison))
    yield from markdown_section("What differs", differences_table(comparison), "---")
    if remarks := [*legend(comparison), *comparison.notes]:
        yield "## Notes\n"
        yield markdown_list(remarks)
    if any(row.changed for row in comparison.rows):
        yield f"## Changed samples\n\n[{CHANGED}]({CHANGED}) lists them all.\n"
    if WORST in files:
        yield f"## Worst samples\n\n![The samples whose outputs differ most]({WORST})\n"
    if SHEET in files:
        yield f"![Changed samples]({SHEET})\n"
    before, after = _record(reference), _record(run)
    rows = [
        [name, ours.get(name, "-"), theirs.get(name, "-")]
        for ours, theirs in zip(before, after, strict=True)
        for name in ours | theirs
    ]
    yield from markdown_section("Record", [["What", "Reference", "Run"], *rows], "---")
    versions = ", ".join(f"{name} {version}" for name, version in comparison.versions.items())
    yield f"Compared at {comparison.created} with {markdown_text(versions)}. To repeat the comparison:\n"
    yield markdown_command(comparison.command) + "\n"
    for name, side in (("reference", reference), ("run", run)):
        yield f"The {name} was made by:\n\n{markdown_command(side.record.command)}\n"


def _record(side: Side) -> list[dict[str, str]]:
    return [*record(side.record), {f"Checksum of {name}": value for name, value in side.checksums.items()}]


def comparison_summary(comparison: Comparison, *, results: Sequence[str] = ()) -> str:
    """Give a comparison for a terminal. With the run's own `results`, the two sides differ by design."""
    tables = accuracy_table(comparison), outputs_table(comparison), speed_table(comparison)
    differing = [(each.what, f"{each.reference} -> {each.run}") for each in comparison.differences]
    paragraphs = [
        [
            f"Reference: {side_title(comparison.reference)}",
            f"Run:       {side_title(comparison.run)}",
            f"Task:      {comparison.task}",
        ],
        list(results),
        *(aligned(table) for table in tables if table),
        ["What differs:", *reason_table(differing).split("\n")] if differing and not results else [],
        [*share_lines(comparison), *legend(comparison), *comparison.notes],
        [*conclusion(comparison), *cautions(comparison), *_next_step(comparison)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def comparison_json(comparison: Comparison) -> str:
    return json.dumps(comparison.to_json(), indent=1)


def _next_step(comparison: Comparison) -> list[str]:
    if comparison.folder:
        return [f"Report: {comparison.folder / MARKDOWN}"]
    changed = any(row.changed for row in comparison.rows)
    return ["Add -o DIR for a report with the changed samples."] if changed else []
