"""Write a few openly licensed photos to try binfeed on."""

from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.core.text import counted, printable


@click.command(cls=Command, example="binfeed sample-data -o out/sample-data", help=__doc__)
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A new or empty folder.",
)
def main(out: Path) -> None:
    from binfeed.commands.sample_data import make_sample_data

    photos = counted(make_sample_data(out), "sample photo")
    say(f"{photos} in {printable(out)} (only a demonstration: the labels are model-labelled)")


if __name__ == "__main__":
    main()
