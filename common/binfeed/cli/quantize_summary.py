"""What quantize prints of the file that it wrote."""

from pathlib import Path

from binfeed.commands.quantize import Quantized
from binfeed.core.text import byte_size, counted, printable, some_names

_MOST_LISTED = 8
_NEARLY = 0.9


def quantize_summary(model: str, out: Path, target: str, result: Quantized) -> str:
    size, trial = out.stat().st_size, result.trial
    samples = counted(result.held_out, "held-out sample") if result.held_out else "those samples"
    is_large = size > _NEARLY * result.float_bytes
    stored = ", since TensorRT takes its weights as floats" if target == "tensorrt" and is_large else ""
    beside = f" beside those of {some_names(result.uncounted)}" if result.uncounted else ""
    lines = [
        f"{model} -> {out} ({byte_size(size)}): {result.int8_layers:,} of {counted(result.layers, 'layer')} "
        f"in INT8 for {target}, calibrated on {counted(result.samples, 'sample')}",
        f"The method is {trial.method}. On {samples}, {trial.closeness.text}.",
        f"{int(100 * result.arithmetic)}% of the multiplications{beside} are in INT8. The file has "
        f"{size / result.float_bytes:.0%} of float's size{stored}.",
    ]
    for backend, ratio in result.speed_ups.items():
        slower = ", so it is slower" if ratio < _NEARLY else ""
        lines.append(f"On {backend} with this CPU it has about {ratio:.2f} times float's speed{slower}.")
    if len(result.in_float) > _MOST_LISTED:
        lines.append(f"The error is spread over many nodes, so {len(result.in_float):,} are kept in float.")
    elif result.in_float:
        lines.append(
            "\n  ".join([f"Kept in float ({len(result.in_float):,}):", *map(printable, result.in_float)])
        )
    if result.left_in_float:
        lines.append(f"The method leaves in float: {some_names(result.left_in_float, _MOST_LISTED)}.")
    if not (trial.good or result.comparison):
        lines.append(
            "That is not close, and no choice of layers that keeps the file small mends it. To mend it at "
            "any size, give --batches and a gate."
        )
    return "\n".join(lines)
