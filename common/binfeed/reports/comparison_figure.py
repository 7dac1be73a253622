"""A comparison's report.png: each batch size's interval against the limit, and throughput."""

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from binfeed.core.text import printable
from binfeed.evaluate.comparison.result import Comparison
from binfeed.reports import comparison as words
from binfeed.reports.run import figure_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VERDICT_COLOURS = {"PASS": "#1b7837", "INCONCLUSIVE": "#a86400", "FAIL": "#b2182b"}
_RUN, _REFERENCE = "#1f5f99", "#b9d5ec"
_LINE_CHARACTERS = 135


def save_comparison_figure(comparison: Comparison, path: Path) -> None:
    import matplotlib.style

    # The default style keeps a user's matplotlibrc, which may switch on TeX, away from names.
    with matplotlib.style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        _draw(comparison).savefig(path, format="png", dpi=110)


def _draw(comparison: Comparison) -> "Figure":
    from matplotlib.figure import Figure

    finding, *grounds = words.conclusion(comparison)
    sides = f"Reference: {words.side_title(comparison.reference)}", f"Run: {words.side_title(comparison.run)}"
    title = textwrap.wrap(finding, _LINE_CHARACTERS * 2 // 3)
    lines = [
        line
        for text in (*grounds, *sides)
        for line in textwrap.wrap(printable(text), _LINE_CHARACTERS, max_lines=3)
    ]
    heading_inches = 0.2 + 0.25 * len(title) + 0.19 * len(lines)
    body_inches = 1.7 + 0.6 * min(len(comparison.rows), 30)
    figure = Figure(figsize=(11.5, heading_inches + body_inches), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=(heading_inches, body_inches))
    heading, body = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    heading.text(0.01, 1 - 0.1 / heading_inches, "\n".join(title), size=13, weight="bold", va="top")
    heading.text(0.01, 0.04, "\n".join(lines), size=10, va="bottom", linespacing=1.4)
    panels = [_draw_intervals if comparison.verdict else _draw_changed]
    if comparison.speed_ups:
        panels.append(_draw_speeds)
    for place, panel in enumerate(panels, 1):
        panel(body.add_subplot(1, len(panels), place), comparison)
    return figure


def _draw_intervals(axes: "Axes", comparison: Comparison) -> None:
    limit = axes.axvline(-comparison.max_drop, color=_VERDICT_COLOURS["FAIL"], linestyle="--", linewidth=1)
    axes.axvline(0, color="#bbbbbb", linewidth=1)
    for place, row in enumerate(comparison.rows):
        if top1 := row.top1:
            colour, middle = _VERDICT_COLOURS[top1.verdict], top1.difference * 100
            axes.plot([end * 100 for end in top1.interval], [place] * 2, "|-", color=colour, lw=2, ms=10)
            axes.plot(middle, place, "o", color=colour)
            label = words.interval_text(top1, comparison.max_drop)
            paper = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.annotate(
                label, (middle, place), (0, 9), textcoords="offset points", ha="center", size=9, bbox=paper
            )
    axes.margins(x=0.15)
    axes.set_xlabel("Run minus reference (points)")
    _legend(axes, {"largest drop allowed": limit})
    _finish(axes, "Top-1 difference, 95% interval", [words.size_text(row) for row in comparison.rows])


def _draw_changed(axes: "Axes", comparison: Comparison) -> None:
    counts = [row.changed for row in comparison.rows]
    bars = axes.barh(range(len(counts)), counts, 0.4, color=_RUN)
    axes.bar_label(bars, [f"{count:,}" for count in counts], size=9, padding=3)
    axes.set_xlim(0, comparison.samples * 1.1)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel(f"Samples, of {comparison.samples:,}")
    _finish(axes, "Predictions changed", [words.size_text(row) for row in comparison.rows])


def _draw_speeds(axes: "Axes", comparison: Comparison) -> None:
    speeds, places = comparison.speed_ups, range(len(comparison.speed_ups))
    before = axes.barh([p - 0.17 for p in places], [s.reference for s in speeds], 0.32, color=_REFERENCE)
    after = axes.barh([p + 0.17 for p in places], [s.run for s in speeds], 0.32, color=_RUN)
    axes.bar_label(before, [figure_text(speed.reference) for speed in speeds], size=9, padding=3)
    labels = [f"{figure_text(s.run)} ({figure_text(s.ratio)}x{', unstable' * s.unstable})" for s in speeds]
    axes.bar_label(after, labels, size=9, padding=3)
    axes.margins(x=0.5)
    axes.set_xlabel("Samples/s")
    _legend(axes, {"reference": before, "run": after})
    _finish(axes, "Throughput", [str(speed.batch_size) for speed in speeds])


def _legend(axes: "Axes", marks: dict[str, Any]) -> None:
    axes.legend(
        marks.values(),
        marks,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=2,
        frameon=False,
        fontsize=9,
        borderaxespad=0,
    )


def _finish(axes: "Axes", title: str, sizes: list[str]) -> None:
    axes.set_yticks(range(len(sizes)), sizes)
    axes.set_ylim(len(sizes) - 0.4, -0.7)
    axes.set_ylabel("Batch size")
    axes.set_title(title, size=11, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
