"""Find what is broken in images or videos, archives, parquet, CIFAR, a batch set or an OpenMMLab dataset."""

import json
import sys
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import DATASET, source_options
from binfeed.cli.options import PATH, accept_option, ray_option, workers_option
from binfeed.commands.verify_summary import verify_summary
from binfeed.data.sources.options import SourceOptions

_SPLIT_HELP = (
    "Which shards, which folder in an archive, or which split of YOLO's or VOC's labels. For CIFAR: train or "
    "test, and by default both."
)
_LABELS_HELP = (
    "A list of a folder's images or videos and their labels, such as val.txt or a CSV file, or boxes or "
    "masks."
)


@click.command(cls=Command, example="binfeed verify-dataset /data/val --labels val.txt", help=__doc__)
@click.argument("target")
@source_options(
    *DATASET,
    *("task", "phase", "ann_file", "data_root", "cfg_options", "time_limit"),
    labels={"help": _LABELS_HELP},
    split={"help": _SPLIT_HELP},
)
@click.option(
    "-o",
    "--out",
    "--out-path",
    "out_path",
    type=PATH,
    metavar="FILE",
    show_default="brokenfiles.log",
    help="Gets each broken file's path, and is removed when there is none.",
)
@workers_option("--num-process")
@ray_option
@accept_option
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON, not a summary.")
@click.option("--exit-zero", is_flag=True, help="Exit with 0 even when something is broken.")
def main(target: str, source_options: SourceOptions, as_json: bool, exit_zero: bool, **how: Any) -> None:
    from binfeed.commands.verify_dataset import open_to_check, verify

    report = verify(open_to_check(target, source_options), **how)
    say(json.dumps(report.to_json(), indent=1) if as_json else verify_summary(report))
    if not (report.ok or exit_zero):
        sys.exit(1)


if __name__ == "__main__":
    main()
