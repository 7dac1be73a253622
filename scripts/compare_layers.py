"""Rank a port's layers by the error that each one adds, and say how to mend it."""

import json
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import allow_mismatch_option, keep_float_option, model_options
from binfeed.cli.options import PATH, accept_option


@click.command(
    cls=Command,
    example="binfeed compare-layers resnet18.onnx resnet18-int8.onnx --batches out/resnet18-bs16",
    help=f"{__doc__} REFERENCE is an ONNX file, or a model that export-model takes. PORT is its quantised, "
    "converted or edited copy. Both run on the CPU.",
)
@click.argument("reference")
@click.argument("port", required=False)
@click.option(
    "--batches", required=True, type=PATH, metavar="SET", help="A few dozen of its samples are run."
)
@click.option(
    "--precision", type=click.Choice(["fp16"]), help="Convert PORT, or without one a copy of REFERENCE."
)
@keep_float_option
@allow_mismatch_option
@model_options
@click.option("--json", "as_json", is_flag=True, help="Print every layer as JSON, the most to blame first.")
@accept_option
def main(reference: str, port: str | None, as_json: bool, **values: Any) -> None:
    from binfeed.commands.compare_layers import LayersOptions, compare_layers
    from binfeed.reports.layers import layers_json, layers_summary

    options = LayersOptions(**values)
    found = compare_layers(reference, port, options)
    if as_json:
        click.echo(json.dumps(layers_json(*found), indent=1, allow_nan=False))
    else:
        say(layers_summary(*found, reference, port, to_fp16=options.precision is not None))


if __name__ == "__main__":
    main()
