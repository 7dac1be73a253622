"""Turn ImageNet into VOLO's test_N.bin batches and their label file."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import LABELS, source_options
from binfeed.cli.options import BATCH_SIZE, PATH, accept_option, tuned_option, write_options
from binfeed.cli.summary import set_summary
from binfeed.data.sources.options import SourceOptions


@click.command(
    cls=Command,
    example="binfeed preprocess-volo --src /data/val --des out/volo-bs16 --batchsize 16",
    help=__doc__,
)
@click.option("--src", "source", type=PATH, default="./", help="The folder of images.")
@click.option("--des", "-o", "--out", "out", type=PATH, default="./", help="The set's folder.")
@click.option(
    "--batchsize",
    "--batch-size",
    "batch_size",
    type=BATCH_SIZE,
    default=1,
    metavar="N",
    help="Images in each file.",
)
@click.option("--label-file", type=PATH, show_default="volo_val_bsN.txt", help="The label file to write.")
@source_options(*LABELS)
@tuned_option
@write_options
@accept_option
def main(source: Path, out: Path, source_options: SourceOptions, **choices: Any) -> None:
    from binfeed.commands.preprocess import preprocess_volo
    from binfeed.commands.sources import open_source

    result, label_file = preprocess_volo(open_source(source, source_options), out, **choices)
    say(set_summary(result, label_file=label_file))


# Ascend's scorer counts every row of every file.
main.context_settings["default_map"] = {"tail": "drop"}

if __name__ == "__main__":
    main()
