"""Find the fastest backend, precision and batch size with which a model still passes."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import ANY_MODEL, json_option, keyword_options
from binfeed.cli.options import PATH
from binfeed.commands.keywords import TuneKeywords


@click.command(
    cls=Command,
    example="binfeed tune /data/val --model resnet50.a1_in1k --calibration out/train --max-drop 2",
    help=__doc__,
    epilog="The exit code is 0 with a winner, else 3 if more samples might give one, else 1. Repeat an "
    "interrupted command to resume it.",
)
@click.argument("source", metavar="SRC", type=PATH)
@click.option("--model", required=True, help=ANY_MODEL)
@click.option("--reference", metavar="NAME", show_default="the model", help="Another model to judge against.")
@keyword_options(TuneKeywords, batch_size={"shown_default": "1,8,32, and 128 on a GPU"})
@json_option
def main(source: Path, model: str, as_json: bool, **options: Any) -> None:
    from binfeed.commands.tune import tune

    result = tune(source, model, **options)
    say(json.dumps(result.to_json(), indent=1) if as_json else str(result))
    sys.exit(result.exit_code)


if __name__ == "__main__":
    main()
