"""What every figure shares, and a run's report.png."""

import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from binfeed.core.text import printable
from binfeed.evaluate.metrics.figures import FigureKind
from binfeed.evaluate.run import Result, Run
from binfeed.reports.run import caveats, figure_text, measured_kinds, run_title, runtime_title, set_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_COLOURS = ("#1f5f99", "#6aa5d4", "#b9d5ec")
_LINE_CHARACTERS = 130
_MOST_LEVEL_LABELS = 7


class _Panel(NamedTuple):
    title: str
    series: Mapping[str, Sequence[float | None]]
    intervals: Mapping[str, Sequence[Sequence[float]]]
    is_percent: bool = False


def save_figure(draw: Callable[[], "Figure"], file: Path | BinaryIO) -> None:
    """Draw a figure and save it as a PNG file."""
    import matplotlib.style

    # The default style keeps a user's matplotlibrc, which may switch on TeX, away from names.
    with matplotlib.style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw().savefig(file, format="png", dpi=110)


def titled_figure(title: str, paragraphs: Sequence[str], body_inches: float) -> tuple["Figure", "SubFigure"]:
    """Begin a figure with its title and some lines of text, and give the part below them."""
    from matplotlib.figure import Figure

    def wrapped(texts: Sequence[str], width: int) -> list[str]:
        return [line for text in texts for line in textwrap.wrap(printable(text), width, max_lines=4)]

    title_lines, lines = wrapped([title], _LINE_CHARACTERS * 2 // 3), wrapped(paragraphs, _LINE_CHARACTERS)
    inches = 0.2 + 0.25 * len(title_lines) + 0.19 * len(lines)
    figure = Figure(figsize=(11.5, inches + body_inches), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=(inches, body_inches))
    heading, body = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    heading.text(0.01, 1 - 0.1 / inches, "\n".join(title_lines), size=13, weight="bold", va="top")
    heading.text(0.01, 0.04, "\n".join(lines), size=10, va="bottom", linespacing=1.4)
    return figure, body


def run_figure(run: Run) -> "Figure":
    """Draw a panel for each thing that a run measured, against batch size."""
    results = sorted(run.results, key=lambda result: result.batch_size)
    figure, body = titled_figure(run_title(run), [runtime_title(run), set_title(run), *caveats(run)], 3.8)
    ticks = [f"{r.batch_size}{'*' if r.latency_ms and r.latency_ms.unstable else ''}" for r in results]
    panels = _panels(results, [kind for kind in measured_kinds(run) if kind.shown == "always"])
    for place, panel in enumerate(panels, 1):
        # A lone panel keeps to half the width.
        _draw_panel(body.add_subplot(1, max(2, len(panels)), place), panel, ticks)
    if not panels:
        body.text(0.5, 0.5, "Neither accuracy nor speed was measured.", ha="center")
    return figure


def _panels(results: Sequence[Result], kinds: Sequence[FigureKind]) -> list[_Panel]:
    def column(holders: Sequence[object], name: str) -> list[float | None]:
        return [getattr(holder, name, None) for holder in holders]

    latencies = [result.latency_ms for result in results]
    speeds = {
        "Throughput (samples/s)": {"throughput": column(results, "throughput")},
        "Latency (ms a batch)": {name: column(latencies, name) for name in ("p50", "p90", "p99")},
    }
    panels = [
        _Panel(title, measured, {})
        for title, series in speeds.items()
        if (measured := {name: values for name, values in series.items() if set(values) != {None}})
    ]
    for unit in dict.fromkeys(kind.unit for kind in kinds):
        series: dict[str, Sequence[float | None]] = {}
        intervals = {}
        for kind in (kind for kind in kinds if kind.unit == unit):
            figures = [result.figures[kind.name] for result in results]
            series[kind.title] = [each.value * kind.scale for each in figures]
            intervals[kind.title] = [[end * kind.scale for end in each.interval or ()] for each in figures]
        title = f"Accuracy ({unit})" if unit else "Accuracy"
        panels.append(_Panel(f"{title}, with 95% intervals", series, intervals, is_percent=unit == "%"))
    return panels


def _draw_panel(axes: "Axes", panel: _Panel, ticks: Sequence[str]) -> None:
    width = 0.8 / len(panel.series)
    crowded = len(ticks) * len(panel.series) > _MOST_LEVEL_LABELS
    for index, (name, values) in enumerate(panel.series.items()):
        shift = (index + 0.5) * width - 0.4
        heights = {place: value for place, value in enumerate(values) if value is not None}
        axes.bar(
            [x + shift for x in heights],
            list(heights.values()),
            width,
            label=name,
            color=_COLOURS[index % len(_COLOURS)],
        )
        for place, value in heights.items():
            top = value
            if name in panel.intervals and (ends := panel.intervals[name][place]):
                low, top = ends
                axes.plot([place + shift] * 2, [low, top], color="black", linewidth=1, marker="_")
            axes.annotate(
                figure_text(value),
                (place + shift, top),
                xytext=(0, 3),
                textcoords="offset points",
                ha="center",
                va="bottom",
                size=8,
                rotation=90 if crowded else 0,
            )
    unstable = any(tick.endswith("*") for tick in ticks)
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_xlabel("Batch size" + (" (* unstable timings)" if unstable else ""))
    margin = 1.2 if len(ticks) == 1 else 0.6
    axes.set_xlim(-margin, len(ticks) - 1 + margin)
    axes.margins(y=0.15)
    axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
    if panel.is_percent:
        axes.set_ylim(top=112)  # room for the labels of full bars
        axes.set_yticks(range(0, 101, 20))
    axes.set_title(panel.title, size=11, loc="left", pad=20)
    axes.spines[["top", "right"]].set_visible(False)
    if "throughput" not in panel.series:
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0
        )
