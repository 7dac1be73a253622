"""Run Collective Knowledge's image classification benchmark, from its variables or from photos."""

import os
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import gathered_options, keyword_options
from binfeed.cli.options import BATCH_SIZE, PATH, accept_option
from binfeed.commands.keywords import BackendKeywords, LabelKeywords
from binfeed.commands.settings import labelling_of


@click.command(
    cls=Command,
    example="binfeed bench-ck --data /data/val --model model.onnx -o out/ck",
    help=__doc__,
    epilog="The flags fill in the variables that are not set.",
)
@click.option(
    "--data", type=PATH, metavar="FOLDER", help="Photos, or a folder from preprocess-images --format ck."
)
@click.option("--model", show_default="resnet50.a1_in1k", help="An engine, an ONNX file or a timm name.")
@click.option(
    "--recipe", metavar="NAME", show_default="the model's", help="For the photos, such as ck-resnet."
)
@click.option("--batch-size", type=BATCH_SIZE, metavar="N", show_default="1")
@keyword_options(BackendKeywords, "backend", "device")
@click.option(
    "-o",
    "--out",
    type=PATH,
    default=".",
    metavar="FOLDER",
    help="For the timer file, the results and the preprocessed photos.",
)
@gathered_options("labelling", labelling_of, LabelKeywords)
@accept_option
def main(**options: Any) -> None:
    from binfeed.cli.ck_summary import ck_summary
    from binfeed.commands.bench_ck import CkOptions, bench_ck

    say(ck_summary(bench_ck(os.environ, CkOptions(**options), say)))


if __name__ == "__main__":
    main()
