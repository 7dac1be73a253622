"""Turn an mmaction2 config's test set into a batch set."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, cfg_options, say
from binfeed.cli.options import BATCH_SIZE, write_options
from binfeed.cli.source_options import time_limit_option, video_list_options
from binfeed.cli.summary import set_summary, video_summary

_PATH = click.Path(path_type=Path, readable=False)


@click.command(
    cls=Command,
    example="binfeed preprocess-video --config tsn.py --ann-file val.txt --data-root val --bts 4 -o out/tsn",
    help=__doc__,
)
@click.option(
    "--config", required=True, help="A 0.x or 1.x config: a file, or the name of one that mmaction2 ships."
)
@click.option(
    "--bts",
    "--batch-size",
    "batch_size",
    type=BATCH_SIZE,
    required=True,
    metavar="N",
    help="Videos in each file, whatever the config says.",
)
@click.option(
    "-o",
    "--out",
    "--output_path",
    "out",
    type=_PATH,
    default="./pre_base_clip1_bs16/",
    help="The set's folder.",
)
@video_list_options
@cfg_options
@click.option(
    "--naming",
    type=click.Choice(["labels", "index"]),
    default="labels",
    help="Name the files like bin0-1_3_7.bin, or like test_0.bin.",
)
@click.option(
    "--tuned/--plain",
    default=None,
    show_default="tuned where it covers the pipeline",
    help="binfeed's fast path, or mmaction2's own transforms. The bytes are the same.",
)
@time_limit_option
@write_options
def main(config: str, out: Path, **choices: Any) -> None:
    from binfeed.tasks.preprocess_video import preprocess_video

    result = preprocess_video(config, out, **choices)
    say(set_summary(result))
    say(video_summary(result, config, choices["cfg_options"]))


main.context_settings["default_map"] = {"tail": "short"}

if __name__ == "__main__":
    main()
