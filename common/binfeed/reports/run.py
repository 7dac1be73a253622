"""A run in words and tables, for the terminal and report.md."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from binfeed.backends.timing import calls_needed
from binfeed.core.text import byte_size, counted, markdown_text, printable
from binfeed.evaluate.metrics.choose import task_named
from binfeed.evaluate.metrics.figures import FigureKind
from binfeed.evaluate.run import Result, Run
from binfeed.evaluate.run_folder import FIGURE, MARKDOWN
from binfeed.recipes.recipe import VideoRecipe, recipe_title

Table = list[Sequence[str]]
"""The headings and the rows, or nothing."""

GPU_HEADINGS = (
    ("batch", "H2D ms", "compute ms", "D2H ms", "enqueue ms", "CUDA graph", "peak memory"),
    ("in trtexec", "H2D Latency", "GPU Compute Time", "D2H Latency", "Enqueue Time", "", ""),
)
_GPU_LEGEND = (
    "These are medians. p50, p90 and p99 are of H2D + compute + D2H: trtexec's Latency, with its copies on."
)
_OVERLAPPED_LEGEND = (
    "samples/s is with two batches in flight, from pinned memory: trtexec's Throughput times the batch size."
)
_SERIAL_LEGEND = "samples/s is for one batch at a time, from pageable memory, by the host's clock."
IN_TRTEXEC = "To measure the same in trtexec:"
LOAD_LEGEND = "VALID means only that LoadGen's test met these settings. This is not an MLPerf result."
SPEED_HEADINGS = ("samples/s", "p50 ms", "p90 ms", "p99 ms", "calls")
_INTERVAL = "95% interval"
_SPEED_LEGEND = "p50, p90 and p99 are percentiles of the time for one batch."
_ABSENT = "-"
_UNSTABLE = "~"


def model_title(run: Run) -> str:
    return run.model.name + (" (untrained)" if run.model.untrained else "")


def run_title(run: Run) -> str:
    return model_title(run) + (", on a subset" if run.batch_set.subset else "")


def runtime_title(run: Run) -> str:
    named = run.device_name not in ("", run.device)
    return f"{run.backend} on {run.device}{f' ({run.device_name})' if named else ''}, {run.precision}"


def set_title(run: Run) -> str:
    skipped = f", {run.batch_set.skipped:,} skipped" if run.batch_set.skipped else ""
    subset = "a subset of " if run.batch_set.subset else ""
    streamed = "" if run.batch_set.streamed is None else ", streamed"
    return f"{run.batch_set.path} ({subset}{counted(run.batch_set.samples, 'sample')}{skipped}{streamed})"


def class_title(label: int, name: str) -> str:
    return f"{label} {name}".rstrip()


def figure_text(value: float | None) -> str:
    """Write a number with at least three significant digits, and never an exponent."""
    if value is None:
        return _ABSENT
    decimals = sum(value < limit for limit in (100, 10, 1, 0.1))
    return f"{value:,.{decimals}f}"


def measured_kinds(*runs: Run) -> list[FigureKind]:
    """List the figures that any of these runs has, with the one that gates act on first."""
    kinds = (
        kind
        for run in runs
        for kind in task_named(run.task).figure_kinds
        if any(kind.name in result.figures for result in run.results)
    )
    return list(dict.fromkeys(kinds))


def summary_columns(*runs: Run) -> list[str]:
    """Name the figures' columns in a summary: the first one's interval too, and for videos the others."""
    shown = ("always", "report") if _is_video(runs[0]) else ("always",)
    titles = [kind.title for kind in measured_kinds(*runs) if kind.shown in shown]
    return [*titles[:1], *(f"{title} {_INTERVAL}" for title in titles[:1]), *titles[1:]]


def results_table(run: Run) -> Table:
    """Give the table for a terminal: the headings, and a row for each batch size."""
    return _columns(run, ["batch", *summary_columns(run), *(SPEED_HEADINGS if _is_timed(run) else ())])


def _columns(run: Run, names: Sequence[str]) -> Table:
    rows = [result_cells(run, result) for result in run.results]
    names = [name for name in names if name in rows[0]]
    headings = [_INTERVAL if name.endswith(_INTERVAL) else name for name in names]
    return [headings, *([cells[name] for name in names] for cells in rows)]


def result_cells(run: Run, result: Result) -> dict[str, str]:
    """Give one batch size's cells, by their columns' names. A figure that it lacks has none."""
    cells = {"batch": str(result.batch_size)}
    for kind in task_named(run.task).figure_kinds:
        if figure := result.figures.get(kind.name):
            cells[kind.title] = kind.text(figure.value)
            if figure.interval:
                cells[f"{kind.title} {_INTERVAL}"] = " to ".join(map(kind.text, figure.interval))
    latency = result.latency_ms
    percentiles = (latency.p50, latency.p90, latency.p99) if latency else (None, None, None)
    speed = [
        (_UNSTABLE if latency and latency.unstable else "") + figure_text(result.throughput),
        *map(figure_text, percentiles),
        f"{latency.calls:,}" if latency else _ABSENT,
    ]
    return cells | dict(zip(SPEED_HEADINGS, speed, strict=True))


def _is_video(run: Run) -> bool:
    return VideoRecipe.from_json(run.batch_set.recipe) is not None


def _is_timed(run: Run) -> bool:
    return any(result.throughput is not None or result.latency_ms for result in run.results)


def gpu_table(run: Run) -> Table:
    """Give two rows of headings and a row for each batch size, or nothing where no GPU was timed."""
    rows = [
        [
            str(result.batch_size),
            *map(figure_text, gpu.medians[:3]),
            figure_text(gpu.enqueue_ms.median if gpu.enqueue_ms else None),
            "yes" if gpu.cuda_graph else "no",
            byte_size(gpu.state.peak_memory_bytes) if gpu.state.peak_memory_bytes else _ABSENT,
        ]
        for result in run.results
        if (gpu := result.gpu)
    ]
    return [*GPU_HEADINGS, *rows] if rows else []


def load_table(run: Run) -> Table:
    """Give LoadGen's figures: the headings and a row for each batch size, or nothing without a scenario."""
    rows = [
        {
            "batch": str(result.batch_size),
            "scenario": load.scenario,
            **({"samples/s": figure_text(load.throughput)} if load.scenario in ("server", "offline") else {}),
            **({f"p{load.percentile} ms": figure_text(load.latency_ms)} if load.percentile else {}),
            **({"limit ms": f"{load.max_latency_ms:g}"} if load.max_latency_ms else {}),
            "samples": f"{load.samples:,}",
            "LoadGen": "VALID" if load.valid else "INVALID",
        }
        for result in run.results
        if (load := result.under_load)
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []


def accuracy_legend(run: Run) -> list[str]:
    """Give the figures that are sentences, which would only distract in a demonstration."""
    figures = run.results[0].figures
    return [
        kind.legend.format(kind.text(figures[kind.name].value))
        for kind in measured_kinds(run)
        if kind.shown == "sentence" and not run.batch_set.demo
    ]


def worst_class_table(run: Run) -> Table:
    rows = [
        [class_title(each.label, each.name), f"{each.samples:,}", f"{each.right / each.samples:.2%}"]
        for each in run.results[0].worst_classes
    ]
    return [["class", "samples", "right"], *rows] if rows else []


def gpu_legend(run: Run) -> list[str]:
    if not (timed := [result.gpu for result in run.results if result.gpu]):
        return []
    legend = [_GPU_LEGEND, _OVERLAPPED_LEGEND if timed[0].overlapped else _SERIAL_LEGEND]
    if any(None in (gpu.state.throttled_by, gpu.state.other_processes) for gpu in timed):
        legend.append("The driver does not tell whether the GPU was throttled or shared.")
    return legend


def trtexec_commands(run: Run) -> list[str]:
    return [result.gpu.trtexec for result in run.results if result.gpu and result.gpu.trtexec]


def table_legend(run: Run) -> list[str]:
    latencies = [result.latency_ms for result in run.results if result.latency_ms]
    legend = []
    if any(latency.p99 is None for latency in latencies) and run.time_budget_s != 0:
        way_out = ": --time-budget buys more" if run.timed_by == "binfeed" else ""
        legend.append(f"p90 needs {calls_needed(90)} calls and p99 {calls_needed(99)}{way_out}.")
    if any(latency.unstable for latency in latencies):
        legend.append(f"{_UNSTABLE} marks unstable timings.")
    return legend


def caveats(run: Run) -> list[str]:
    """List what a reader must know before quoting the figures."""
    lines = [f"Mismatch allowed in {mismatch}." for mismatch in run.mismatches]
    if run.no_accuracy_reason:
        lines.append(f"No accuracy: {run.no_accuracy_reason}.")
    lines += [*run.doubts, *map(str, run.caveats)]
    if run.conflicting_samples:
        samples = counted(run.conflicting_samples, "sample")
        lines.append(f"Equal tensors have different labels ({samples}). verify-dataset names such files.")
    if run.emulated:
        lines.append("The precision is emulated, so the speed is not its own.")
    if subset := run.batch_set.subset:
        lines.append(f"The figures are for a {subset}. Do not quote them as the whole dataset's.")
    if run.batch_set.demo:
        photos = "sample photos, and their labels are model-labelled"
        lines.append(
            f"Only a demonstration: these are {'a few generated clips' if _is_video(run) else photos}."
        )
    return lines


def markdown_report(run: Run) -> Iterator[str]:
    yield f"# {markdown_text(run_title(run))}\n"
    yield f"Ran with {markdown_text(runtime_title(run))}, over {markdown_text(set_title(run))}.\n"
    for caveat in caveats(run):
        yield f"**{markdown_text(caveat)}**\n"
    if kinds := [kind for kind in measured_kinds(run) if kind.shown != "sentence"]:
        yield "## Accuracy\n"
        names = [name for kind in kinds for name in (kind.title, f"{kind.title} {_INTERVAL}")]
        yield from markdown_table(_columns(run, ["batch", *names]))
        legend = [*(kind.legend for kind in kinds if kind.legend), *accuracy_legend(run)]
        yield markdown_text(" ".join(legend)) + "\n"
    yield from markdown_section("Worst classes", worst_class_table(run))
    yield "## Speed\n"
    if _is_timed(run):
        yield from markdown_table(_columns(run, ("batch", *SPEED_HEADINGS)))
        yield markdown_text(" ".join([_SPEED_LEGEND, *table_legend(run)])) + "\n"
    else:
        yield "Not measured.\n"
    if table := gpu_table(run):
        yield from markdown_table(table)
        yield markdown_text(" ".join(gpu_legend(run))) + "\n"
    if commands := trtexec_commands(run):
        yield f"{IN_TRTEXEC}\n"
        yield from (markdown_command(command) + "\n" for command in commands)
    if table := load_table(run):
        yield from markdown_section("Under load", table)
        yield f"{LOAD_LEGEND} Its logs are in `loadgen`.\n"
    yield f"![The results against batch size]({FIGURE})\n"
    for heading, remarks in (("Warnings", run.warnings), ("Notes", run.notes)):
        if remarks:
            yield f"## {heading}\n"
            yield markdown_list(remarks)
    facts = (item for group in record(run) for item in group.items())
    yield from markdown_section("Record", [("What", "Value"), *facts], "---")
    yield f"To repeat it:\n\n{markdown_command(run.command)}"


def record(run: Run) -> list[dict[str, str]]:
    """Give what identifies a run, in groups, since two runs may have different entries in each."""
    return [
        {
            "Made": run.created,
            "Model": model_title(run),
            "Model SHA-256": run.model.sha256 or "unknown",
            "Backend": runtime_title(run),
            "Batch set": set_title(run),
            "Batch set identity": run.batch_set.identity,
            "Recipe": recipe_title(run.batch_set.recipe),
        },
        {f"Machine: {name}": value for name, value in run.machine.items()},
        {f"Version of {name}": version for name, version in run.versions.items()},
    ]


def markdown_command(command: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", command))])
    return f"{fence}sh\n{printable(command)}\n{fence}"


def markdown_list(lines: Sequence[str]) -> str:
    return "".join(f"- {markdown_text(line)}\n" for line in lines)


def markdown_section(heading: str, table: Table, rule: str = "--:") -> Iterator[str]:
    if table:
        yield f"## {heading}\n"
        yield from markdown_table(table, rule)


def markdown_table(table: Table, rule: str = "--:") -> Iterator[str]:
    headings, *rows = table
    for cells in (headings, [rule] * len(headings), *rows):
        yield f"| {' | '.join(map(markdown_text, cells))} |"
    yield ""


def run_summary(run: Run, folder: Path) -> str:
    lines = [
        f"Model:    {model_title(run)}",
        f"Backend:  {runtime_title(run)}",
        f"Set:      {set_title(run)}",
        "",
        *results_summary(run),
        "",
        *gpu_legend(run),
        *([IN_TRTEXEC] if trtexec_commands(run) else []),
        *(f"  {command}" for command in trtexec_commands(run)),
        *([LOAD_LEGEND] if load_table(run) else []),
        *accuracy_legend(run),
        *table_legend(run),
        *(line for line in caveats(run) if line not in run.doubts),  # which were said as they arose
        f"Report: {folder / MARKDOWN}",
    ]
    return "\n".join(map(printable, lines))


def results_summary(run: Run) -> list[str]:
    """Give the lines of a run's tables, for a terminal."""
    further = (line for table in (gpu_table(run), load_table(run)) if table for line in ("", *aligned(table)))
    return [*aligned(results_table(run)), *further]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
