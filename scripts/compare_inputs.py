"""Check that someone's raw files are a set's tensors, or find the recipe that made them."""

import json
from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import PATH, accept_option


@click.command(
    cls=Command,
    example="binfeed compare-inputs out/val firmware-dump --data /data/val",
    help=f"{__doc__}\n\nTHEIRS is a folder of raw or .npy files, each with a batch or one picture.",
    epilog="Exits with 0 only if they are the set's tensors, to within float32's rounding.",
)
@click.argument("batches", metavar="SET", type=PATH)
@click.argument("theirs", type=PATH)
@click.option(
    "--data", required=True, type=PATH, metavar="SRC", help="The pictures that both were made from."
)
@click.option(
    "--png",
    type=PATH,
    default="compare-inputs.png",
    metavar="FILE",
    help="Where to draw them, if they differ.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the finding as JSON.")
@accept_option
def main(batches: Path, theirs: Path, data: Path, png: Path, as_json: bool) -> None:
    from binfeed.commands.compare_inputs import compare_inputs
    from binfeed.reports.inputs import inputs_summary

    found = compare_inputs(batches, theirs, data, png)
    say(json.dumps(found.to_json(), indent=1) if as_json else inputs_summary(found))
    click.get_current_context().exit(0 if found.same else 1)


if __name__ == "__main__":
    main()
