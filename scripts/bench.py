"""Measure a model's accuracy and speed on a batch set or a dataset."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import ANY_MODEL, keyword_options
from binfeed.cli.options import PATH
from binfeed.commands.keywords import BenchKeywords


@click.command(
    cls=Command, example="binfeed bench /data/val --model resnet50.a1_in1k --batch-size 1,8,64", help=__doc__
)
@click.argument("source", metavar="SET", type=PATH)
@click.option("--model", show_default="the set's own, else resnet50.a1_in1k", help=ANY_MODEL)
@keyword_options(BenchKeywords)
def main(source: Path, model: str | None, **options: Any) -> None:
    from binfeed.commands.bench import bench

    say(str(bench(source, model, **options)))


if __name__ == "__main__":
    main()
