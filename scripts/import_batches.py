"""Copy raw or .npy tensors that were made elsewhere into a batch set."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import PATH, accept_option, writer_options
from binfeed.cli.summary import set_summary


@click.command(
    cls=Command,
    example="binfeed import-batches firmware-dump -o out/firmware --like out/val",
    help=f"{__doc__}\n\nDIR holds a file for each batch or sample, and is left as it is.",
)
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("-o", "--out", required=True, type=PATH, metavar="SET", help="The new set's folder.")
@click.option("--like", type=PATH, metavar="SET", help="A set with the same samples, labels, shape and type.")
@click.option("--shape", metavar="C,H,W", help="One sample's shape, where there is no such set.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16", "uint8", "int8"]),
    show_default="a .npy file's own, else float32",
)
@click.option(
    "--labels",
    type=PATH,
    metavar="FILE",
    show_default="those in names like bin0-1_3_7.bin",
    help="volo_val_bsN.txt, or a list with a label for each file or sample.",
)
@writer_options
@accept_option
def main(folder: Path, out: Path, **choices: Any) -> None:
    from binfeed.commands.import_batches import import_batches

    say(set_summary(import_batches(folder, out, **choices)))


if __name__ == "__main__":
    main()
