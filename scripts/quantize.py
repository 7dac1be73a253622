"""Quantise a model to INT8, and keep layers in float until it is accurate enough."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import (
    allow_mismatch_option,
    decoding_options,
    gate_options,
    keep_float_option,
    keyword_options,
    model_options,
)
from binfeed.cli.options import PATH, accept_option
from binfeed.commands.keywords import BackendKeywords
from binfeed.core.text import shell_command
from binfeed.runtime.models.int8 import METHODS


@click.command(
    cls=Command,
    example="binfeed quantize model.onnx --calibration out/train -o int8.onnx --batches out/val --max-drop 1",
    help=f"{__doc__} MODEL is an ONNX file, or a name that export-model takes.",
    epilog="It takes the best method, and keeps the fewest layers in float that bring held-out samples close "
    "to the float model. With --batches, the runs and the report go to NAME-verdict beside the file, and "
    "the exit code is 0 for PASS, 1 for FAIL and 3 for INCONCLUSIVE.",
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
@click.option("--method", type=click.Choice(list(METHODS)), show_default="the best", help="How to quantise.")
@click.option("--batches", type=PATH, metavar="SET", help="Other samples, for a verdict by the gates.")
@gate_options
@keyword_options(BackendKeywords, "output_name")
@decoding_options
@allow_mismatch_option
@model_options
@accept_option
def main(model: str, out: Path, **values: Any) -> None:
    from binfeed.cli.quantize_summary import quantize_summary
    from binfeed.commands.quantize import QuantizeOptions, quantize
    from binfeed.reports.comparison import comparison_summary

    options = QuantizeOptions(**values)
    result = quantize(model, out, options)
    say(quantize_summary(model, out, options.target, result))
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
