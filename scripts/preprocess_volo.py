"""Turn ImageNet into VOLO's test_N.bin batches and their label file."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.options import BATCH_SIZE, image_options, label_options, write_options
from binfeed.cli.summary import next_step, set_summary
from binfeed.core.text import printable

_PATH = click.Path(path_type=Path, readable=False)


@click.command(
    cls=Command,
    example="binfeed preprocess-volo --src /data/val --des out/volo-bs16 --batchsize 16",
    help=__doc__,
)
@click.option("--src", "source", type=_PATH, default="./", help="The folder of images.")
@click.option("--des", "-o", "--out", "out", type=_PATH, default="./", help="The set's folder.")
@click.option(
    "--batchsize",
    "--batch-size",
    "batch_size",
    type=BATCH_SIZE,
    default=1,
    metavar="N",
    help="Images in each file.",
)
@click.option("--label-file", type=_PATH, show_default="volo_val_bsN.txt", help="The label file to write.")
@label_options
@image_options
@write_options
def main(source: Path, out: Path, **choices: Any) -> None:
    from binfeed.tasks.preprocess_volo import preprocess_volo

    result, label_file = preprocess_volo(source, out, **choices)
    say(set_summary(result))
    if label_file:
        say(f"Labels: {printable(label_file)}")
    say(next_step(result.written.batch_set))


if __name__ == "__main__":
    main()
