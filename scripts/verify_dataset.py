"""Find what is broken in a folder of images or videos, CIFAR, a batch set or an OpenMMLab dataset."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, cfg_options, say
from binfeed.cli.options import MAX_WORKERS, label_options_with
from binfeed.cli.scale_options import ray_option
from binfeed.cli.source_options import cifar_options, time_limit_option, video_list_options
from binfeed.cli.verify_summary import verify_summary


@click.command(cls=Command, example="binfeed verify-dataset /data/val --labels val.txt", help=__doc__)
@click.argument("target")
@label_options_with(
    "A list of a folder's images and their labels, such as val.txt or a CSV file; or of its videos, "
    "with a line of NAME LABEL for each."
)
@cifar_options("both")
@click.option(
    "--phase",
    type=click.Choice(["train", "test", "val"]),
    show_default="train",
    help="Which of a config's datasets to check.",
)
@video_list_options
@cfg_options
@click.option(
    "-o",
    "--out",
    "--out-path",
    "out_path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    show_default="brokenfiles.log",
    help="Gets each broken file's path, and is removed when there is none.",
)
@click.option(
    "--workers",
    "--num-process",
    "workers",
    type=click.IntRange(1, MAX_WORKERS),
    metavar="N",
    show_default="every usable core",
)
@ray_option
@time_limit_option
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON, not a summary.")
@click.option("--exit-zero", is_flag=True, help="Exit with 0 even when something is broken.")
def main(
    target: str,
    out_path: Path | None,
    workers: int | None,
    ray: str | None,
    as_json: bool,
    exit_zero: bool,
    **choices: Any,
) -> None:
    from binfeed.tasks.verify.targets import Selection
    from binfeed.tasks.verify.verify import verify_dataset

    report = verify_dataset(target, Selection(**choices), out_path=out_path, workers=workers, ray=ray)
    say(json.dumps(report.to_json(), indent=1) if as_json else verify_summary(report))
    if not (report.ok or exit_zero):
        sys.exit(1)


if __name__ == "__main__":
    main()
