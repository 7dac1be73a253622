"""Turn a folder of images, or CIFAR, into a batch set, with any recipe or an mmpretrain config."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, cfg_options, say
from binfeed.cli.options import BATCH_SIZE, image_options, label_options, write_options
from binfeed.cli.source_options import cifar_options, recipe_options
from binfeed.cli.summary import next_step, set_summary


@click.command(
    cls=Command,
    example="binfeed preprocess-images /data/val -o out/val --recipe resnet50 --batch-size 16",
    help=__doc__,
)
@click.argument("source", metavar="[SRC]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The set's folder.")
@click.option("--batch-size", type=BATCH_SIZE, default=1, metavar="N", help="Images in each file.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["bin", "ck"]),
    default="bin",
    help="ck is Collective Knowledge's layout: a .rgb8 or .rgbf32 file an image, and their lists.",
)
@click.option(
    "--config",
    metavar="CONFIG",
    help="An mmpretrain config, by path or shipped name, whose validation set and pipeline are used. "
    "SRC then replaces its data_root, and may be left out.",
)
@cfg_options
@recipe_options
@label_options
@cifar_options("test")
@image_options
@write_options
def main(source: Path, out: Path, config: str | None, cfg_options: tuple[str, ...], **choices: Any) -> None:
    from binfeed.tasks.preprocess_images import preprocess_images
    from binfeed.tasks.preprocess_mmpretrain import preprocess_mmpretrain

    if config is None:
        result = preprocess_images(source, out, **choices)
    else:
        kept = ("batch_size", "tail", "file_format", "exclude_file", "options")
        result = preprocess_mmpretrain(
            config, cfg_options, source, out, **{key: choices[key] for key in kept}
        )
    say(set_summary(result))
    say(next_step(result.written.batch_set, ck=choices["file_format"] == "ck"))


if __name__ == "__main__":
    main()
