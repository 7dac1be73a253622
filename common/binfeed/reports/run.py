"""The sections of a run's report. A comparison's has the same ones, with each of its runs under a name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from binfeed.core.flags import flag_words
from binfeed.core.sections import ABSENT, Bar, Heading, Plot, Section, Table, Text
from binfeed.core.text import byte_size, counted
from binfeed.recipes.recipe import recipe_title
from binfeed.reports.terminal import terminal_text
from binfeed.runtime.backends.timing import calls_needed
from binfeed.verdict.run import Result, Run
from binfeed.verdict.run_folder import MARKDOWN
from binfeed.verdict.tasks.choose import task_named
from binfeed.verdict.tasks.figures import FigureKind

Runs = Mapping[str, Run]
"""Runs by their names. A run that stands alone has the name ""."""

_IN_TRTEXEC = {
    "batch": "in trtexec",
    "H2D ms": "H2D Latency",
    "compute ms": "GPU Compute Time",
    "D2H ms": "D2H Latency",
    "enqueue ms": "Enqueue Time",
}
_GPU_LEGEND = (
    "These are medians. p50, p90 and p99 are of H2D + compute + D2H: trtexec's Latency, with its copies on."
)
_OVERLAPPED_LEGEND = (
    "samples/s is with two batches in flight, from pinned memory: trtexec's Throughput times the batch size."
)
_SERIAL_LEGEND = "samples/s is for one batch at a time, from pageable memory, by the host's clock."
_LOAD_LEGEND = "VALID means only that LoadGen's test met these settings. This is not an MLPerf result."


def run_sections(run: Run, said: Collection[str] = ()) -> list[Section]:
    """Give a run's report, without the caveats that were `said` already."""
    runs = {"": run}
    return [
        Heading(run_title(run)),
        caveat_list(runs, said),
        Text("What was run", fact_lines(setup(run))),
        results_table(runs),
        *_accuracy_plots(run),
        throughput_plot(runs),
        _latency_plot(run),
        Heading("In detail"),
        *run_details(run),
        worst_classes(run),
        fact_table("Record", record(run)),
        Text("To repeat it", [run.command], "commands", in_terminal=False),
    ]


def run_summary(run: Run, folder: Path) -> str:
    """Give a run for a terminal, where its warnings and doubts were said as they arose."""
    sections = run_sections(run, said=[*run.warnings, *run.doubts])
    return terminal_text([*sections, Text("", [f"Report: {folder / MARKDOWN}"], "caveats")])


def results_summary(run: Run) -> list[str]:
    """Give the lines that a comparison's summary leaves out of a run: its times on a GPU and under load."""
    return terminal_text(run_details(run)).splitlines()


def model_title(run: Run) -> str:
    return run.model.name + (" (untrained)" if run.model.untrained else "")


def run_title(run: Run) -> str:
    return model_title(run) + (", on a subset" if run.batch_set.subset else "")


def class_title(label: int, name: str) -> str:
    return f"{label} {name}".rstrip()


def figure_text(value: float | None) -> str:
    """Write a number with at least three significant digits, and never an exponent."""
    if value is None:
        return ABSENT
    decimals = sum(value < limit for limit in (100, 10, 1, 0.1))
    return f"{value:,.{decimals}f}"


def bar_label(name: str, batch: object) -> str:
    return f"{name}, batch {batch}" if name else f"batch {batch}"


def setup(run: Run) -> dict[str, str]:
    """Say what was run, on what. An empty value is not known."""
    batch_set = run.batch_set
    samples = counted(batch_set.samples, "sample")
    facts = [f"a subset of {samples}" if batch_set.subset else samples]
    if batch_set.skipped:
        facts.append(f"{batch_set.skipped:,} skipped")
    if batch_set.streamed is not None:
        facts.append("streamed")
    return {
        "model": model_title(run) + (f" ({byte_size(run.model.bytes)})" if run.model.bytes else ""),
        "backend": f"{run.backend} on {run.device}, {run.precision}",
        "hardware": "" if run.device_name == run.device else run.device_name,
        "set": f"{batch_set.path} ({', '.join(facts)})",
    }


def record(run: Run) -> dict[str, str]:
    """Give what identifies a run, beyond its `setup`."""
    recipe = run.batch_set.recipe
    return {
        "Made": run.created,
        "Model SHA-256": run.model.sha256 or "unknown",
        "Batch set identity": run.batch_set.identity,
        **({"Decoded as by": " ".join(flag_words(run.decoding))} if run.decoding else {}),
        "Recipe": recipe_title(recipe),
        **{f"Recipe: {step}": str(value) for step, value in recipe.items() if value not in (None, [], {})},
        **{f"Machine: {name}": value for name, value in run.machine.items()},
        **{f"Version of {name}": version for name, version in run.versions.items()},
    }


def fact_lines(facts: Mapping[str, str]) -> list[str]:
    return [f"{name.capitalize() + ':':<10}{value}" for name, value in facts.items() if value]


def fact_table(title: str, facts: Mapping[str, str]) -> Table:
    rows = [{"what": name, "value": value} for name, value in facts.items()]
    return Table(title, rows, text_columns=2, in_terminal=False)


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


def caveat_list(runs: Runs, said: Collection[str]) -> Text:
    lines = {
        name: [line for line in (*caveats(run), *run.warnings) if line not in said]
        for name, run in runs.items()
    }
    return Text("Caveats", each_once(lines), "caveats")


def each_once(lines: Mapping[str, Sequence[str]]) -> list[str]:
    """Merge several runs' lines. One that is not true of all begins with the names of its runs."""
    merged = []
    for line in dict.fromkeys(line for own in lines.values() for line in own):
        names = [name for name, own in lines.items() if line in own]
        merged.append(line if len(names) == len(lines) else f"{' and '.join(names)}: {line}")
    return merged


def _is_video(run: Run) -> bool:
    return run.batch_set.is_video


def _kinds(run: Run, *shown: str) -> list[FigureKind]:
    """List a run's figures that are `shown` in these ways, and say something of its model."""
    return [
        kind
        for kind in task_named(run.task).figure_kinds
        if kind.shown in shown
        and kind.name in run.results[0].figures
        and not any(output.shape[-1] < kind.fewest_scores for output in run.outputs[:1] if output.shape)
    ]


def _figure_cells(result: Result, kinds: Sequence[FigureKind], intervals: int) -> dict[str, str]:
    """Give a cell for each figure, and for the intervals of the first few."""
    cells = {"batch": str(result.batch_size)}
    for place, kind in enumerate(kinds):
        figure = result.figures[kind.name]
        cells[kind.title] = kind.text(figure.value)
        if figure.interval and place < intervals:
            heading = f"{kind.title} interval" if place else "95% interval"
            cells[heading] = " to ".join(map(kind.text, figure.interval))
    return cells


def _throughput_text(result: Result) -> str:
    mark = "~" if result.latency_ms and result.latency_ms.unstable else ""
    return mark + figure_text(result.throughput)


def results_table(runs: Runs) -> Table:
    """Give the main figures and the speed, in a row for each run and batch size."""
    rows, legend = [], []
    for name, run in runs.items():
        kinds = _kinds(run, "always", "report") if _is_video(run) else _kinds(run, "always")
        for result in run.results:
            cells = {"run": name or ABSENT} | _figure_cells(result, kinds, intervals=1)
            cells["samples/s"] = _throughput_text(result)
            if latency := result.latency_ms:
                times = {"p50 ms": latency.p50, "p90 ms": latency.p90, "p99 ms": latency.p99}
                cells |= {heading: figure_text(ms) for heading, ms in times.items()}
                legend.append("Percentiles such as p50 are of the time for one batch.")
                cells["calls"] = ABSENT if name else f"{latency.calls:,}"
                if latency.p99 is None and run.time_budget_s != 0 and not name:
                    way_out = ": --time-budget buys more" if run.timed_by == "binfeed" else ""
                    legend.append(f"p90 needs {calls_needed(90)} calls and p99 {calls_needed(99)}{way_out}.")
                if latency.unstable:
                    legend.append("~ marks unstable timings.")
            rows.append(cells)
    rows = [row for row in rows if any(row[key] != ABSENT for key in row.keys() - {"run", "batch"})]
    return Table("Figures", rows, list(dict.fromkeys(legend)), text_columns=1 if len(runs) > 1 else 0)


def _accuracy_plots(run: Run) -> Iterator[Plot]:
    for kind in _kinds(run, "always"):
        bars = []
        for result in run.results:
            figure = result.figures[kind.name]
            label = bar_label("", result.batch_size)
            bars.append(Bar(label, figure.value, kind.text(figure.value), figure.interval or ()))
        yield Plot(f"{kind.title}, with its 95% interval", bars)


def throughput_plot(runs: Runs) -> Plot:
    bars = [
        Bar(bar_label(name, result.batch_size), result.throughput, _throughput_text(result))
        for name, run in runs.items()
        for result in run.results
        if result.throughput
    ]
    return Plot("Throughput (samples/s)", bars)


def _latency_plot(run: Run) -> Plot:
    bars = [
        Bar(bar_label("", result.batch_size), latency.p50, figure_text(latency.p50))
        for result in run.results
        if (latency := result.latency_ms) and latency.p50
    ]
    return Plot("Median time for a batch (p50, ms)", bars)


def run_details(run: Run) -> list[Section]:
    """Give what else a run measured and noted."""
    kinds, first = _kinds(run, "always", "report"), run.results[0]
    figures = [_figure_cells(result, kinds, len(kinds)) for result in run.results if kinds]
    sentences = [
        kind.legend.format(kind.text(first.figures[kind.name].value))
        for kind in _kinds(run, "sentence")
        if not run.batch_set.demo  # where they would only distract
    ]
    trtexec = [result.gpu.trtexec for result in run.results if result.gpu and result.gpu.trtexec]
    return [
        Table("Accuracy", figures, [kind.legend for kind in kinds if kind.legend], in_terminal=False),
        Text("Further figures", sentences),
        _gpu_table(run),
        Text("To measure the same in trtexec", trtexec, "commands"),
        _load_table(run),
        Text("Notes", run.notes, in_terminal=False),
    ]


def worst_classes(run: Run) -> Table:
    rows = [
        {
            "class": class_title(each.label, each.name),
            "samples": f"{each.samples:,}",
            "right": f"{each.right / each.samples:.2%}",
        }
        for each in run.results[0].worst_classes
    ]
    return Table("Worst classes", rows, text_columns=1, in_terminal=False)


def _gpu_table(run: Run) -> Table:
    timed = {result.batch_size: result.gpu for result in run.results if result.gpu}
    if not timed:
        return Table("", [])
    rows = [_IN_TRTEXEC]
    for size, gpu in timed.items():
        times = [*gpu.medians[:3], gpu.enqueue_ms.median if gpu.enqueue_ms else None]
        cells = dict(zip(_IN_TRTEXEC, [str(size), *map(figure_text, times)], strict=True))
        cells["CUDA graph"] = "yes" if gpu.cuda_graph else "no"
        cells["peak memory"] = byte_size(peak) if (peak := gpu.state.peak_memory_bytes) else ABSENT
        rows.append(cells)
    legend = [_GPU_LEGEND, _OVERLAPPED_LEGEND if gpu.overlapped else _SERIAL_LEGEND]
    if any(None in (gpu.state.throttled_by, gpu.state.other_processes) for gpu in timed.values()):
        legend.append("The driver does not tell whether the GPU was throttled or shared.")
    return Table("On the GPU", rows, legend)


def _load_table(run: Run) -> Table:
    rows = [
        {
            "batch": str(result.batch_size),
            "scenario": load.scenario,
            "samples/s": figure_text(load.throughput) if load.scenario in ("server", "offline") else ABSENT,
            f"p{load.percentile} ms": figure_text(load.latency_ms) if load.percentile else ABSENT,
            "limit ms": f"{load.max_latency_ms:g}" if load.max_latency_ms else ABSENT,
            "samples": f"{load.samples:,}",
            "LoadGen": "VALID" if load.valid else "INVALID",
        }
        for result in run.results
        if (load := result.under_load)
    ]
    return Table("Under load", rows, [f"{_LOAD_LEGEND} Its logs are in the run's folder loadgen."])
