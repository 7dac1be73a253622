"""Turn a folder of images into a batch set, with any recipe."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import BATCH_SIZE, image_options, label_options, write_options
from binfeed.cli.recipe_options import recipe_options
from binfeed.cli.summary import next_step, set_summary


@click.command(cls=Command, help=__doc__)
@click.argument("source", metavar="SRC", type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The set's folder.")
@click.option("--batch-size", type=BATCH_SIZE, default=1, metavar="N", help="Images in each file.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["bin", "ck"]),
    default="bin",
    help="ck is Collective Knowledge's layout: a .rgb8 or .rgbf32 file an image, and their lists.",
)
@recipe_options
@label_options
@image_options
@write_options
def main(source: Path, out: Path, **choices: Any) -> None:
    from binfeed.tasks.preprocess_images import preprocess_images

    result = preprocess_images(source, out, **choices)
    say(set_summary(result))
    say(next_step(result.written.batch_set, ck=choices["file_format"] == "ck"))


if __name__ == "__main__":
    main()
