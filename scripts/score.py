"""Score the output files that another tool wrote for a batch set."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import decoding_options, task_option
from binfeed.cli.options import PATH, accept_option
from binfeed.core.decoding import Decoding


@click.command(
    cls=Command,
    example="binfeed score result --batches out/val -o out/runs/device",
    help=f"{__doc__}\n\nOUTPUTS is the folder that a device's tool or your own script wrote, with a file "
    "for each batch or sample, one NumPy array for the whole set, or a detector's boxes as COCO's results "
    "JSON. docs/another-device.md lists the tools.",
)
@click.argument("outputs", type=PATH)
@click.option(
    "--batches",
    type=PATH,
    metavar="SET",
    required=True,
    help="The set that the tool read, or just its metadata.",
)
@click.option("-o", "--out", type=PATH, metavar="RUN", required=True, help="The run folder.")
@click.option(
    "--dtype",
    multiple=True,
    metavar="[NAME=]TYPE",
    help="The type of raw outputs, if their size does not show it: float32, float16, int8 and so on.",
)
@click.option(
    "--shape",
    multiple=True,
    metavar="[NAME=]SIDES",
    help="One sample's shape, for maps and boxes in files that do not state it, such as 21,64,64.",
)
@click.option(
    "--dequantize",
    multiple=True,
    metavar="[NAME=]SCALE,ZERO_POINT",
    help="Store integer outputs as (value - ZERO_POINT) x SCALE.",
)
@click.option(
    "--classes",
    type=click.IntRange(2),
    metavar="N",
    help="How many classes the model scores, if the files do not show it.",
)
@click.option("--output-name", metavar="NUMBER|NAME", help="Read only this one of several outputs.")
@task_option
@decoding_options
@click.option(
    "--model",
    metavar="NAME|FILE",
    help="For the report. A file's hash is recorded, and an ONNX file's task and classes count.",
)
@click.option(
    "--times",
    type=PATH,
    metavar="FILE",
    help="The device's own milliseconds for a file's batch, one call's on each line.",
)
@click.option("--device", metavar="NAME", help="For the report, such as 'Ascend 310P3'.")
@click.option("--precision", metavar="NAME", help="For the report, such as fp16.")
@accept_option
def main(
    outputs: Path,
    batches: Path,
    out: Path,
    model: str | None,
    task: str | None,
    decoding: Decoding,
    **options: Any,
) -> None:
    from binfeed.commands.score import score
    from binfeed.reports.run import run_summary
    from binfeed.runtime.vendors.files_runner import FileOptions

    say(run_summary(score(outputs, batches, out, FileOptions(**options), model, task, decoding), out))


if __name__ == "__main__":
    main()
