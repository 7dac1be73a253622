"""A comparison's report.png: each batch size's interval against the limit, and throughput."""

from typing import TYPE_CHECKING, Any

from binfeed.evaluate.comparison.result import MAX_DROP, Comparison
from binfeed.reports import comparison as words
from binfeed.reports.figures import titled_figure
from binfeed.reports.run import figure_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VERDICT_COLOURS = {"PASS": "#1b7837", "INCONCLUSIVE": "#a86400", "FAIL": "#b2182b"}
_RUN, _REFERENCE = "#1f5f99", "#b9d5ec"


def comparison_figure(comparison: Comparison) -> "Figure":
    finding, *grounds = words.conclusion(comparison)
    sides = f"Reference: {words.side_title(comparison.reference)}", f"Run: {words.side_title(comparison.run)}"
    figure, body = titled_figure(finding, [*grounds, *sides], 1.7 + 0.6 * min(len(comparison.rows), 30))
    panels = [_draw_intervals if comparison.worst.figure else _draw_errors]
    if words.has_predictions(comparison) and not comparison.worst.figure:
        panels.append(_draw_changed)
    if comparison.speed_ups:
        panels.append(_draw_speeds)
    for place, panel in enumerate(panels, 1):
        panel(body.add_subplot(1, len(panels), place), comparison)
    return figure


def _draw_intervals(axes: "Axes", comparison: Comparison) -> None:
    _draw_limit(axes, comparison, MAX_DROP, "largest drop allowed", sign=-1)
    axes.axvline(0, color="#bbbbbb", linewidth=1)
    for place, row in enumerate(comparison.rows):
        if figure := row.figure:
            kind = figure.kind
            colour, middle = _VERDICT_COLOURS.get(str(figure.verdict), _RUN), figure.difference * kind.scale
            ends = [end * kind.scale for end in figure.interval]
            axes.plot(ends, [place] * 2, "|-", color=colour, lw=2, ms=10)
            axes.plot(middle, place, "o", color=colour)
            label = words.interval_text(figure, comparison.max_drop)
            paper = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.annotate(
                label, (middle, place), (0, 9), textcoords="offset points", ha="center", size=9, bbox=paper
            )
    axes.margins(x=0.15)
    axes.set_xlabel(f"Run minus reference ({kind.difference_unit or kind.title})")
    _finish(
        axes, f"Difference in {kind.title}, 95% interval", [words.size_text(row) for row in comparison.rows]
    )


def _draw_limit(axes: "Axes", comparison: Comparison, flag: str, label: str, sign: int = 1) -> None:
    if gate := next((each for each in comparison.gates if each.gate == flag), None):
        line = axes.axvline(sign * gate.limit, color=_VERDICT_COLOURS["FAIL"], linestyle="--", linewidth=1)
        _legend(axes, {label: line})


def _draw_errors(axes: "Axes", comparison: Comparison) -> None:
    errors = [
        max((each.difference.worst_error for each in row.each_output if each.difference), default=0)
        for row in comparison.rows
    ]
    bars = axes.barh(range(len(errors)), errors, 0.4, color=_RUN)
    axes.bar_label(bars, [f"{error:.3g}" for error in errors], size=9, padding=3)
    _draw_limit(axes, comparison, "--max-error", "limit")
    axes.margins(x=0.2)
    axes.set_xlabel("Of the worst sample and output")
    _finish(axes, "Relative error", [words.size_text(row) for row in comparison.rows])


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
