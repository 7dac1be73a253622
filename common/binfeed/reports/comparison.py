"""The sections of a report on one or more runs, each judged against the same reference."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from binfeed.core.sections import ABSENT, Bar, Heading, Plot, Section, Table, Text
from binfeed.core.text import counted, some_names
from binfeed.reports import run as of_runs
from binfeed.reports.run import bar_label, class_title, each_once, fact_table, figure_text
from binfeed.reports.run_differences import run_names
from binfeed.reports.terminal import terminal_text
from binfeed.verdict.comparison.result import CHANGED, MAX_DROP, Comparison, Row, Side
from binfeed.verdict.run_folder import MARKDOWN
from binfeed.verdict.tasks.figures import PairedDifference

_Ports = Mapping[str, Comparison]
"""Each run's comparison with the reference, by the run's name."""

_EXACT_BELOW = 1000
_FEWEST_OF_A_CLASS = 3
_MOST_ROWS_ON_THE_SHEET = 6
_IN_THE_SETUP = ("model", "backend", "device", "precision")


def comparison_sections(
    comparisons: Sequence[Comparison], shown: Sequence[Sequence[Section]], said: Collection[str] = ()
) -> list[Section]:
    """Give the report on some ports of one reference.

    Args:
        comparisons: One for each port.
        shown: For each, the sections that need its samples or outputs.
        said: Caveats to leave out, since the reader has seen them.
    """
    in_order = [comparisons[0].reference, *(each.run for each in comparisons)]
    sides = dict(zip(run_names(in_order), in_order, strict=True))
    reference, *names = sides
    ports = dict(zip(names, comparisons, strict=True))
    runs = {name: side.record for name, side in sides.items()}
    subject = runs[names[0] if len(ports) == 1 else reference]
    sections: list[Section] = [Heading(f"{of_runs.run_title(subject)}, {comparisons[0].created[:10]}")]
    for name, port in ports.items():
        lines = [*conclusion(port), *_cautions(port)]
        sections.append(Text(f"{name} against {reference}", lines, port.verdict))
    sections += [of_runs.caveat_list(runs, said), *_setup(sides, comparisons[0].task), *_figures(runs, ports)]
    for (name, port), own in zip(ports.items(), shown, strict=True):
        sections += [Heading(f"How {name} differs"), *_details(port, own)]
    return [*sections, *(replace(each, in_terminal=False) for each in _record(sides, comparisons[0]))]


def comparison_summary(comparison: Comparison, *, results: Sequence[str] | None = None) -> str:
    """Give a comparison for a terminal.

    A command that has just made the runs gives the port's further `results`. It has said their warnings.
    """
    runs = (comparison.reference.record, comparison.run.record) if results is not None else ()
    sections = comparison_sections([comparison], [[]], said=[line for run in runs for line in run.warnings])
    next_step = []
    if comparison.folder:
        next_step.append(f"Report: {comparison.folder / MARKDOWN}")
    elif any(row.changed for row in comparison.rows):
        next_step.append("Add -o DIR for a report with the changed samples.")
    return terminal_text([*sections, Text("", results or []), Text("", next_step, "caveats")])


def conclusion(comparison: Comparison) -> list[str]:
    """Give the verdict and its grounds, a sentence a line."""
    samples = counted(comparison.samples, "sample")
    rows = {each.batch_size: each for each in comparison.rows}
    several = len(rows) > 1
    qualifiers = f" ({'; '.join(comparison.qualifiers)})" if comparison.qualifiers else ""
    lines: list[str] = []
    for gate in comparison.deciding_gates:
        lead = f"{gate.gate} gives {gate.verdict}" if lines else comparison.verdict + qualifiers
        if gate.gate != MAX_DROP or (figure := rows[gate.batch_size].figure) is None:
            where = f" (batch size {gate.batch_size})" if several else ""
            lines.append(f"{lead}{where}: {gate.finding}.")
            continue
        where = f" at batch size {gate.batch_size}, the worst" if several else ""
        amount = f"{_signed(figure.difference * figure.kind.scale)} {figure.kind.difference_unit}".rstrip()
        lines += [
            f"{lead}: {gate.finding}.",
            f"The difference is {amount} (95% interval {_interval_text(figure, gate.limit)}) over "
            f"{samples}{where}.",
        ]
        if figure.verdict_at(gate.limit / figure.kind.scale) == "INCONCLUSIVE":
            lines.append(_what_would_settle(figure, gate.limit))
    return lines


def _cautions(comparison: Comparison) -> list[str]:
    """Say what the figures hide at the batch size that decides."""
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
                f"ends of its range, {own}, where the reference's runs from {theirs}. "
                "A quantised output does that if its scale was chosen for other values."
            )
    return [*lines, *row.cautions]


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


def _signed(amount: float, decimals: int = 2) -> str:
    return f"{amount:+.{decimals}f}" if amount else "0.00"


def _interval_text(figure: PairedDifference, max_drop: float) -> str:
    """Write a difference's interval, with more decimals where two would hide an end's side of the limit."""
    ends = [end * figure.kind.scale for end in figure.interval]

    def is_clear(decimals: int) -> bool:
        return all(abs(end + max_drop) > 10**-decimals / 2 for end in ends)

    decimals = next(filter(is_clear, range(2, 6)), 6)
    return " to ".join(_signed(end, decimals) for end in ends)


def _shared(facts: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {what: value for what, value in facts[0].items() if all(each.get(what) == value for each in facts)}


def _setup(sides: Mapping[str, Side], task: str) -> list[Section]:
    """Say once what all the runs share, and the rest in a row for each."""
    facts = [of_runs.setup(side.record) | {"folder": side.path} for side in sides.values()]
    shared = _shared(facts)
    rows = [
        {"run": name} | {what: value or ABSENT for what, value in own.items() if what not in shared}
        for name, own in zip(sides, facts, strict=True)
    ]
    rows[0]["run"] += ", the reference"
    lines = of_runs.fact_lines(shared | {"task": task})
    return [Text("What was run", lines), Table("Runs", rows, text_columns=len(rows[0]))]


def _figures(runs: of_runs.Runs, ports: _Ports) -> list[Section]:
    """Give the tables, notes and plots. What would not fit on the first sheet follows under a heading."""
    tables, notes = _tables(runs, ports), Text("Notes", _notes(ports))
    plots = [*_difference_plots(ports), of_runs.throughput_plot(runs)]
    if sum(len(run.results) for run in runs.values()) > _MOST_ROWS_ON_THE_SHEET:
        brief = [replace(each, in_terminal=False) for each in _tables(_with_fewer_sizes(runs, ports), ports)]
        return [*brief, notes, Heading("Every batch size"), *tables, *plots]
    if len(ports) > 1:
        return [*tables, notes, Heading("Side by side"), *plots]
    return [*tables, notes, *plots]


def _tables(runs: of_runs.Runs, ports: _Ports) -> list[Table]:
    """Give the tables of the batch sizes that `runs` have."""
    results = of_runs.results_table(runs)
    speed_ups = {
        (name, str(speed.batch_size)): f"{'~' if speed.unstable else ''}{figure_text(speed.ratio)}x"
        for name, port in ports.items()
        for speed in port.speed_ups
    }
    speeds = [{**row, "speed-up": speed_ups.get((row["run"], row["batch"]), ABSENT)} for row in results.rows]
    paired, outputs = [], []
    for name, port in ports.items():
        own = {result.batch_size: result for result in runs[name].results}
        for row in (row for row in port.rows if row.batch_size in own):
            start = {"run": name if len(ports) > 1 else ABSENT, "batch": _size_text(row)}
            if cells := _paired_cells(row, port, own[row.batch_size].figures):
                paired.append(start | cells)
            if not row.figure:
                outputs += [start | cells for cells in _output_cells(row)]
    names = 1 if len(ports) > 1 else 0
    return [
        replace(results, rows=speeds),
        Table("Against the reference", paired, _legend(ports), names),
        Table("Outputs", outputs, text_columns=names),
    ]


def _with_fewer_sizes(runs: of_runs.Runs, ports: _Ports) -> of_runs.Runs:
    """Keep only each run's deciding and fastest batch sizes."""
    reference, *_ = runs
    deciding = {name: {port.worst.batch_size} for name, port in ports.items()}
    deciding[reference] = {port.worst.reference_batch_size for port in ports.values()}
    fewer = {}
    for name, run in runs.items():
        fastest = max(run.results, key=lambda result: result.throughput or 0)
        kept = [each for each in run.results if each is fastest or each.batch_size in deciding[name]]
        fewer[name] = replace(run, results=kept)
    return fewer


def _size_text(row: Row) -> str:
    other = row.reference_batch_size
    return str(row.batch_size) + (f" vs {other}" if other != row.batch_size else "")


def _paired_cells(row: Row, comparison: Comparison, listed: Collection[str]) -> dict[str, str]:
    """Give the difference, and the two values too unless the run's own table has `listed` that figure."""
    changed = {"changed": f"{row.changed:,}"} if has_predictions(comparison) else {}
    if (figure := row.figure) is None:
        # Rounded down, so that 100% means all.
        agreement = (comparison.samples - row.changed) * 10_000 // comparison.samples
        return changed | {"agreement": f"{agreement / 100:.2f}%"} if changed else {}
    kind, star = figure.kind, "*" if comparison.qualifiers else ""
    return {
        f"reference {kind.title}": ABSENT if kind.name in listed else kind.text(figure.reference),
        f"run {kind.title}": ABSENT if kind.name in listed else kind.text(figure.run),
        f"{kind.difference_unit or 'difference'} of {kind.title}": _signed(figure.difference * kind.scale),
        "95% interval": _interval_text(figure, comparison.max_drop),
        **changed,
        **{what: f"{count:,}" for what, count in figure.counts.items()},
        "verdict": figure.verdict + star if figure.verdict else ABSENT,
    }


def _output_cells(row: Row) -> Iterator[dict[str, str]]:
    for output in row.each_output:
        if apart := output.difference:
            yield {
                "output": output.name if len(row.each_output) > 1 else ABSENT,
                "largest output difference": f"{apart.largest:.3g}",
                "worst relative error": f"{apart.worst_error:.3g}",
                "worst 1 - cosine": f"{apart.worst_cosine:.3g}",
                "mean 1 - cosine": f"{apart.mean_cosine:.3g}",
            }


def _legend(ports: _Ports) -> list[str]:
    lines = []
    for each in ports.values():
        if each.qualifiers and each.worst.figure and each.worst.figure.verdict:
            lines.append("* Read with care: see the caveats.")
        if any(row.batch_size != row.reference_batch_size for row in each.rows):
            lines.append("'vs' gives the reference's first batch size, used where it lacks the run's.")
    return list(dict.fromkeys(lines))


def _notes(ports: _Ports) -> list[str]:
    """Give the task's own figures at the batch size that decides, and what bears on reading the others."""
    lines = {}
    for name, port in ports.items():
        shares = [
            f"{output.name}: {', '.join(f'{share:.2%} {what}' for what, share in output.shares.items())}."
            for output in port.worst.each_output
            if output.shares
        ]
        if psnr := port.worst.each_output[0].psnr:
            shares.append(
                f"PSNR against the reference: {psnr.mean:.2f} dB, and at worst {psnr.value:.2f} dB."
            )
        lines[name] = [*shares, *port.notes]
        if not port.differences:
            lines[name].append("Model, batch set, recipe, backend, device and precision are the same.")
    return each_once(lines)


def _difference_plots(ports: _Ports) -> Iterator[Plot]:
    """Plot each row's paired figure with its interval, or else its largest relative error."""
    paired, errors = [], []
    for name, port in ports.items():
        for row in port.rows:
            label = bar_label(name, _size_text(row))
            if figure := row.figure:
                kind, text = figure.kind, _interval_text(figure, port.max_drop)
                ends = [end * kind.scale for end in figure.interval]
                paired.append(Bar(label, figure.difference * kind.scale, text, ends, figure.verdict))
            elif worst := [each.difference.worst_error for each in row.each_output if each.difference]:
                errors.append(Bar(label, max(worst), f"{max(worst):.3g}"))
    limits = {gate.gate: gate.limit for port in ports.values() for gate in port.gates}
    if paired:
        title = f"Difference in {kind.title}, 95% interval in {kind.difference_unit or 'its own unit'}"
        yield Plot(title, paired, -limits[MAX_DROP] if MAX_DROP in limits else None)
    yield Plot("Relative error of the worst sample and output", errors, limits.get("--max-error"))


def _details(comparison: Comparison, shown: Sequence[Section]) -> Iterator[Section]:
    differences = [
        {"differs": each.what, "reference": each.reference, "run": each.run}
        for each in comparison.differences
        if each.what not in _IN_THE_SETUP
    ]
    yield Table("What else differs", differences, text_columns=3)
    outputs = [
        {"batch": _size_text(row)} | cells
        for row in comparison.rows
        if row.figure  # or else they are on the first sheet
        for cells in _output_cells(row)
    ]
    yield Table("Outputs", outputs)
    losses = [
        {
            "class": class_title(each.label, each.name),
            "samples": f"{each.samples:,}",
            "right in the reference": f"{each.reference_right:,}",
            "right in the run": f"{each.run_right:,}",
        }
        for each in comparison.worst.class_losses
    ]
    yield Table("Classes that lost most", losses, text_columns=1, in_terminal=False)
    yield from shown
    method = [comparison.worst.figure.method] if comparison.worst.figure else []
    if any(row.changed for row in comparison.rows):
        method.append(f"In the comparison's folder, {CHANGED} lists every changed sample.")
    yield Text("Method", method, in_terminal=False)
    yield Text("To repeat the comparison", [comparison.command], "commands", in_terminal=False)


def _record(sides: Mapping[str, Side], first: Comparison) -> Iterator[Section]:
    facts = [
        of_runs.record(side.record) | {f"Checksum of {file}": value for file, value in side.checksums.items()}
        for side in sides.values()
    ]
    shared = _shared(facts)
    for (name, side), own in zip(sides.items(), facts, strict=True):
        yield Heading(f"The run of {name}")
        yield from of_runs.run_details(side.record)
        if side is first.reference:
            yield of_runs.worst_classes(side.record)
        yield fact_table("Record", {what: value for what, value in own.items() if what not in shared})
        yield Text("To repeat the run", [side.record.command], "commands")
    versions = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    yield Heading("Every run")
    yield fact_table("Record", shared | {"Compared with": versions})
