"""Quantise a model to INT8, and keep layers in float until it is accurate enough."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import (
    allow_mismatch_option,
    decoding_options,
    keep_float_option,
    keyword_options,
    model_options,
)
from binfeed.cli.options import PATH, accept_option
from binfeed.commands.keywords import BackendKeywords, GateKeywords
from binfeed.core.text import byte_size, counted, printable, shell_command


@click.command(
    cls=Command,
    example="binfeed quantize model.onnx --calibration out/train -o int8.onnx --batches out/val --max-drop 1",
    help=f"{__doc__} MODEL is an ONNX file, or a name that export-model takes.",
    epilog="The file is run first, and is not written if it fails or its outputs have collapsed. "
    "With --batches, the runs and the report go to NAME-verdict beside the file, and the exit code "
    "is 0 for PASS, 1 for FAIL and 3 for INCONCLUSIVE.",
)
@click.argument("model")
@click.option("--calibration", required=True, type=PATH, metavar="SET", help="A few hundred typical samples.")
@click.option("-o", "--out", required=True, type=PATH, help="The .onnx file to write.")
@click.option(
    "--target",
    type=click.Choice(["tensorrt", "cpu"]),
    default="tensorrt",
    help="What is to run it. cpu is ONNX Runtime and OpenVINO.",
)
@keep_float_option
@click.option("--batches", type=PATH, metavar="SET", help="Other samples, with labels, for a verdict.")
@keyword_options(GateKeywords, "max_drop", max_drop={"shown_default": "the task's own, with --batches"})
@keyword_options(BackendKeywords, "output_name")
@decoding_options
@allow_mismatch_option
@model_options
@accept_option
def main(model: str, out: Path, **values: Any) -> None:
    from binfeed.commands.quantize import QuantizeOptions, quantize
    from binfeed.reports.comparison import comparison_summary

    options = QuantizeOptions(**values)
    result = quantize(model, out, options)
    say(
        f"{model} -> {out} ({byte_size(out.stat().st_size)}): {result.int8_layers:,} of "
        f"{counted(result.layers, 'layer')} in INT8 for {options.target}, calibrated on "
        f"{counted(result.samples, 'sample')}"
    )
    say(f"On {counted(result.damage.samples, 'calibration sample')}, at worst, {result.damage}.")
    if result.in_float:
        say("\n  ".join([f"Kept in float ({len(result.in_float):,}):", *map(printable, result.in_float)]))
    if result.comparison is None:
        allowed = ["--allow-mismatch"] if options.allow_mismatch else []
        say(f"Next, on other samples: {shell_command(['binfeed', 'bench', 'SET', '--model', out, *allowed])}")
        return
    say(f"\n{comparison_summary(result.comparison, results=[])}")
    if result.comparison.exit_code:
        say(f"Other gates can be added to: {result.comparison.command}")
    click.get_current_context().exit(result.comparison.exit_code)


if __name__ == "__main__":
    main()
