"""Regroup a batch set at another batch size, with no decoding."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import BATCH_SIZE, PATH, accept_option, copy_options
from binfeed.cli.summary import set_summary


@click.command(
    cls=Command, example="binfeed rebatch out/volo-bs16 -o out/volo-bs64 --batch-size 64", help=__doc__
)
@click.argument("source", metavar="SET", type=PATH)
@click.option("-o", "--out", required=True, type=PATH, help="The new set's folder.")
@click.option("--batch-size", type=BATCH_SIZE, required=True, metavar="N", help="Samples in each file.")
@click.option(
    "--naming",
    type=click.Choice(["labels", "index"]),
    show_default="the set's",
    help="Name a video set's files like bin0-1_3_7.bin, or like test_0.bin.",
)
@click.option(
    "--label-file",
    type=PATH,
    metavar="FILE",
    show_default="volo_val_bsN.txt for a VOLO set",
    help="The label file to write, in VOLO's format.",
)
@copy_options
@accept_option
def main(source: Path, out: Path, **choices: Any) -> None:
    from binfeed.commands.rebatch import rebatch

    result, label_file = rebatch(source, out, **choices)
    say(set_summary(result, label_file=label_file))


if __name__ == "__main__":
    main()
