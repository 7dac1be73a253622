"""Write a few generated clips, with a list and a config, to try binfeed on."""

from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.core.text import counted, printable


@click.command(cls=Command, example="binfeed sample-videos -o out/sample-videos", help=__doc__)
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A new or empty folder.",
)
def main(out: Path) -> None:
    from binfeed.commands.sample_data import make_sample_videos

    clips = counted(make_sample_videos(out), "generated clip")
    say(f"{clips} in {printable(out)}, with list.txt and the config tsn.py (only a demonstration)")


if __name__ == "__main__":
    main()
