"""Prove that a ported model is as accurate as its original: verify, preprocess, run both, and compare."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import ANY_MODEL, json_option, keyword_options
from binfeed.cli.options import PATH
from binfeed.commands.keywords import ValidateKeywords


@click.command(
    cls=Command, example="binfeed validate /data/val --model resnet50.a1_in1k --precision fp16", help=__doc__
)
@click.argument("source", metavar="SRC", type=PATH)
@click.option("--model", required=True, help=ANY_MODEL)
@click.option(
    "--reference",
    metavar="NAME",
    show_default="the one that the file names",
    help="The PyTorch model or the ONNX file that the model was made from.",
)
@keyword_options(ValidateKeywords)
@json_option
def main(source: Path, model: str, as_json: bool, **options: Any) -> None:
    from binfeed.commands.validate import validate

    result = validate(source, model, **options)
    say(json.dumps(result.to_json(), indent=1) if as_json else str(result))
    if as_json:
        say(result.remarks, err=True)
    sys.exit(result.exit_code)


if __name__ == "__main__":
    main()
