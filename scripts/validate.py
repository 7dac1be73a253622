"""Prove that a ported model is as accurate as its original: verify, preprocess, run both, and compare."""

import sys
from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import (
    ANY_MODEL,
    backend_options,
    gate_options,
    json_option,
    measure_options,
    model_options,
)
from binfeed.cli.options import PATH, accept_option, on_error_option, subset_options
from binfeed.cli.source_options import dataset_options
from binfeed.cli.summary import verify_summary


@click.command(
    cls=Command, example="binfeed validate /data/val --model resnet50.a1_in1k --precision fp16", help=__doc__
)
@click.argument("source", metavar="SRC", type=PATH)
@click.option("--model", required=True, help=ANY_MODEL)
@click.option(
    "--reference",
    metavar="NAME",
    show_default="the one that the file names",
    help="The PyTorch model or the ONNX file that the model was made from.",
)
@model_options(untrained=False, recipe=True)
@gate_options
@backend_options
@measure_options
@click.option(
    "-o", "--out", type=PATH, default="out/validate", help="Gets the batches, both runs and the comparison."
)
@on_error_option
@dataset_options
@subset_options
@accept_option
@json_option
def main(source: Path, model: str, out: Path, as_json: bool, **values: Any) -> None:
    from binfeed.reports.comparison import comparison_json, comparison_summary
    from binfeed.reports.run import results_summary
    from binfeed.tasks.bench import BenchOptions
    from binfeed.tasks.validate import ValidateOptions, validate

    own = {name: values.pop(name) for name in ("reference", "on_error", "gates")}
    options = ValidateOptions(bench=BenchOptions(**values), **own)
    validated = validate(source, model, out, options, lambda report: say(verify_summary(report), err=as_json))
    comparison = validated.comparison
    if as_json:
        say(comparison_json(comparison))
    else:
        say(comparison_summary(comparison, results=results_summary(validated.deployed.run)))
    say(f"One page: {validated.page}", err=as_json)
    if comparison.verdict == "FAIL" and validated.next_step:
        say(validated.next_step, err=as_json)
    sys.exit(comparison.exit_code)


if __name__ == "__main__":
    main()
