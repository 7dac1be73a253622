"""What compare-layers prints: the layers to blame, their errors against depth, and the step to take."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from binfeed.core.doubts import Caveat
from binfeed.core.text import counted, printable, shell_command, some_names
from binfeed.runtime.layers import Layer, Ranking
from binfeed.runtime.models.int8 import LAYER_TYPES

_LISTED = 10
_CHART_COLUMNS = 90
_CHART_LEVELS = 9  # two to a factor of ten, down from 100%
_FLOAT32_ROUNDING = 1e-4
_FLOAT16_ROUNDING = 1e-2
_AS_GUILTY = 0.5  # of the largest error
_MOST_SUGGESTED = 3


@dataclass(frozen=True)
class Remake:
    """How to make the port again. It has the nodes `kept` in float already.

    `quantize` is the command for a quantised port, but for its `method` and --keep-float. Unless it
    `has_own_calibration`, that calibrates on the set that was compared.
    """

    kept: Sequence[str]
    quantize: Sequence[str | Path] = ()
    has_own_calibration: bool = False
    method: Sequence[str] = ()


def keep_float_flags(nodes: Sequence[str]) -> list[str]:
    return [word for node in nodes for word in ("--keep-float", node)]


def layers_json(ranking: Ranking, remake: Remake, caveats: Sequence[Caveat]) -> dict[str, object]:
    overflow = ranking.overflow
    return {
        "layers": [asdict(layer) for layer in ranking.layers],
        "samples": ranking.samples,
        "output_error": ranking.output_error,
        "overflow": overflow
        and {"node": overflow.node, "value": overflow.value if math.isfinite(overflow.value) else None},
        "altered_outputs": ranking.altered_outputs,
        "keep_float": list(dict.fromkeys([*remake.kept, *_nodes_to_keep(ranking)])),
        "caveats": [asdict(caveat) for caveat in caveats],
    }


def layers_summary(
    ranking: Ranking,
    remake: Remake,
    caveats: Sequence[Caveat],
    reference: str,
    port: str | None,
    *,
    to_fp16: bool,
) -> str:
    """Word a ranking of `port`, or of the reference's own copy."""
    rows = [("added", "so far", "op", "node")] + [
        (
            "overflow" if each.overflow else _percent(each.error),
            _percent(each.accumulated),
            each.op,
            f"{each.module} ({each.node})" if each.module else each.node,
        )
        for each in ranking.layers[: _MOST_SUGGESTED if _is_spread(ranking) else _LISTED]
    ]
    width = max(len(row[2]) for row in rows)
    error = ranking.output_error
    return "\n".join(
        [
            f"{port or reference}{' in float16' if to_fp16 else ''} against {reference}: "
            f"{counted(len(ranking.layers), 'layer')}, on {counted(ranking.samples, 'sample')}",
            "The outputs are not finite." if error is None else f"The outputs differ by {_percent(error)}.",
            *([f"{ranking.overflow}."] if ranking.overflow else []),
            *map(str, caveats),
            "",
            *(
                f"  {added:>10}  {so_far:>10}  {op:<{width}}  {printable(node)}"
                for added, so_far, op, node in rows
            ),
            "",
            *_chart(ranking.layers),
            "",
            _next_step(ranking, remake, converted_here=to_fp16 and port is None),
        ]
    )


def _nodes_to_keep(ranking: Ranking) -> list[str]:
    """Name the nodes to try in float: those around an overflow, else the few that add the most error."""
    if ranking.overflow:
        return ranking.beyond_float16
    worst = ranking.layers[0]
    if (
        worst.precision == "float"
        or ranking.altered_outputs
        or _is_only_rounding(ranking)
        or _is_spread(ranking)
    ):
        return []
    guilty = [each for each in ranking.layers[:_MOST_SUGGESTED] if each.error >= _AS_GUILTY * worst.error]
    # quantize refuses to keep every layer in float.
    last = [each for each in ranking.layers if each.precision == "quantised" and each.op in LAYER_TYPES][-1:]
    return [each.node for each in guilty if each.precision == worst.precision and each not in last]


def _next_step(ranking: Ranking, remake: Remake, *, converted_here: bool) -> str:
    worst, kept = ranking.layers[0], _nodes_to_keep(ranking)
    keeping = keep_float_flags(list(dict.fromkeys([*remake.kept, *kept])))
    flags = shell_command(keeping)
    if ranking.altered_outputs and not ranking.overflow:
        return (
            f"Next: look at the port's nodes that give {some_names(ranking.altered_outputs)}. They follow "
            "the last layer that it shares with the reference, and add most of the error."
        )
    if worst.precision == "quantised" and not (ranking.overflow or _is_only_rounding(ranking)):
        if _is_spread(ranking):
            return (
                "The error is spread over all "
                f"{counted(len(_quantised_errors(ranking)), 'quantised node')}, so keeping a few in float "
                "will not mend it. Next: let quantize try its methods and mend the best.\n  "
                f"{shell_command(remake.quantize)}"
            )
        if not kept:
            return f"Next: run the model in float, since {printable(worst.node)} is its only layer in INT8."
        on_these = (
            "" if remake.has_own_calibration else "This calibrates on --batches, so judge on another set.\n"
        )
        return (
            "Next: keep the worst in float, or give quantize --batches and a gate, and it will choose.\n"
            f"{on_these}  {shell_command([*remake.quantize, *remake.method, *keeping])}"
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
            "in the device's own kernels or in its inputs. Next: check the inputs with compare-inputs."
        )
    if worst.error < _FLOAT32_ROUNDING:
        return "Next: look at the port's nodes after its last float layer. No layer adds more than rounding."
    return (
        f"Next: look at the weights and attributes of {printable(worst.node)} in the port, which differ "
        "from the reference's by more than rounding, and make the port again."
    )


def _quantised_errors(ranking: Ranking) -> list[float]:
    return [each.error for each in ranking.layers if each.precision == "quantised"]


def _is_spread(ranking: Ranking) -> bool:
    """Whether INT8's few worst layers add under a third of all the squared errors."""
    squares = [error**2 for error in _quantised_errors(ranking)]
    is_int8s = ranking.layers[0].precision == "quantised" and not (
        ranking.overflow or ranking.altered_outputs
    )
    return is_int8s and 3 * sum(squares[:_MOST_SUGGESTED]) < sum(squares)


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
