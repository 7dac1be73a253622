"""Show what a batch set holds, and draw what the model will see."""

import json
from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import PATH


@click.command(cls=Command, example="binfeed inspect-batches out/val --png out/val.png", help=__doc__)
@click.argument("batch_set", metavar="SET", type=PATH)
@click.option(
    "--png",
    type=PATH,
    metavar="FILE",
    help="Draw a contact sheet of samples from all over the set, with normalisation undone.",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Take the value ranges from every sample, and check the checksums, however large the set is.",
)
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON, not a summary.")
def main(batch_set: Path, png: Path | None, everything: bool, as_json: bool) -> None:
    from binfeed.cli.inspect_summary import inspect_summary
    from binfeed.commands.inspect_batches import inspect_batches

    found = inspect_batches(batch_set, png=png, everything=everything)
    say(json.dumps(found.to_json(), indent=1) if as_json else inspect_summary(found))


if __name__ == "__main__":
    main()
