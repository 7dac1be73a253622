"""What compare-layers prints: the layers to blame, their errors against depth, and the step to take."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from binfeed.core.text import counted, printable, shell_word
from binfeed.evaluate.layers import Layer, Ranking

_LISTED = 10
_CHART_COLUMNS = 90
_CHART_LEVELS = 9  # two to a factor of ten, down from 100%
_FLOAT32_ROUNDING = 1e-4
_FLOAT16_ROUNDING = 1e-2
_AS_GUILTY = 0.5  # of the largest error
_MOST_SUGGESTED = 3


def layers_json(ranking: Ranking) -> dict[str, object]:
    overflow = ranking.overflow
    return {
        "layers": [asdict(layer) for layer in ranking.layers],
        "samples": ranking.samples,
        "output_error": ranking.output_error,
        "overflow": overflow
        and {"node": overflow.node, "value": overflow.value if math.isfinite(overflow.value) else None},
        "keep_float": nodes_to_keep(ranking),
    }


def layers_summary(ranking: Ranking, reference: str, port: str | None, *, to_fp16: bool) -> str:
    """Word a ranking of `port`, or of the reference's own copy."""
    rows = [("added", "so far", "op", "node")] + [
        (
            "overflow" if each.overflow else _percent(each.error),
            _percent(each.accumulated),
            each.op,
            each.node,
        )
        for each in ranking.layers[:_LISTED]
    ]
    width = max(len(row[2]) for row in rows)
    error = ranking.output_error
    return "\n".join(
        [
            f"{port or reference}{' in float16' if to_fp16 else ''} against {reference}: "
            f"{counted(len(ranking.layers), 'layer')}, on {counted(ranking.samples, 'sample')}",
            "The outputs are not finite." if error is None else f"The outputs differ by {_percent(error)}.",
            *([f"{ranking.overflow}."] if ranking.overflow else []),
            "",
            *(
                f"  {added:>10}  {so_far:>10}  {op:<{width}}  {printable(node)}"
                for added, so_far, op, node in rows
            ),
            "",
            *_chart(ranking.layers),
            "",
            _next_step(ranking, reference, converted_here=to_fp16 and port is None),
        ]
    )


def nodes_to_keep(ranking: Ranking) -> list[str]:
    """Name the nodes to try in float: those around an overflow, else the few that add the most error."""
    if ranking.overflow:
        return ranking.beyond_float16
    worst = ranking.layers[0]
    if worst.precision == "float" or _is_only_rounding(ranking):
        return []
    guilty = [each for each in ranking.layers[:_MOST_SUGGESTED] if each.error >= _AS_GUILTY * worst.error]
    return [each.node for each in guilty if each.precision == worst.precision]


def _next_step(ranking: Ranking, reference: str, *, converted_here: bool) -> str:
    worst, kept = ranking.layers[0], nodes_to_keep(ranking)
    flags = " ".join(f"--keep-float {shell_word(node)}" for node in kept)
    if kept and worst.precision == "quantised" and not ranking.overflow:
        return (
            "Next: keep the worst in float, or give quantize --batches and --max-drop, and it will choose.\n"
            f"  binfeed quantize {shell_word(reference)} --calibration SET -o mended.onnx {flags}"
        )
    if kept and (converted_here or ranking.overflow):
        return f"Next: give bench, validate, export-model or build-engine\n  --precision fp16 {flags}"
    if kept:
        return (
            "Next: compare the reference with --precision fp16, in place of the port. If these layers stand "
            f"out there too, convert with {flags}. If not, the port's weights differ."
        )
    if _is_only_rounding(ranking):
        return (
            "The outputs differ by no more than rounding. If the verdict is FAIL all the same, the cause is "
            "in the device's own kernels or in its inputs. Next: binfeed compare-inputs."
        )
    return (
        f"Next: look at the weights and attributes of {printable(worst.node)} in the port, which differ "
        "from the reference's by more than rounding, and make the port again."
    )


def _is_only_rounding(ranking: Ranking) -> bool:
    """Judge by the outputs, since a layer whose values are too small for float16 may not matter at all."""
    limit = _FLOAT16_ROUNDING if ranking.layers[0].precision == "float16" else _FLOAT32_ROUNDING
    return not ranking.overflow and ranking.output_error is not None and ranking.output_error < limit


def _percent(share: float | None) -> str:
    if share is None:
        return "not finite"
    return f"{share:,.0%}" if share >= 1 else f"{share * 100:.3g}%" if share >= 1e-6 else "0%"


def _chart(layers: Sequence[Layer]) -> list[str]:
    """Draw the errors against depth, on a log scale. A column of several layers shows the worst."""
    ordered = sorted(layers, key=lambda layer: layer.depth)
    step = math.ceil(len(ordered) / _CHART_COLUMNS)
    columns = [ordered[first : first + step] for first in range(0, len(ordered), step)]
    added = [max(each.error for each in column) for column in columns]
    so_far = [max(math.inf if e.accumulated is None else e.accumulated for e in column) for column in columns]
    lines = []
    for row in range(_CHART_LEVELS):
        level = 10 ** (-row / 2)
        label = "" if row % 2 else _percent(level)
        marks = (
            "#" if own >= level else "." if all_ >= level else " "
            for own, all_ in zip(added, so_far, strict=True)
        )
        lines.append(f"  {label:>5} |{''.join(marks)}".rstrip())
    axis = f"layers 1 to {len(ordered):,}, from input to output.  # added  . so far"
    return [*lines, f"{'+':>9}{'-' * len(columns)}", f"{'':9}{axis}"]
