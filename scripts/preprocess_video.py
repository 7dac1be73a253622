"""Turn an mmaction2 config's test set into a batch set."""

from pathlib import Path
from typing import Any

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import source_options
from binfeed.cli.options import BATCH_SIZE, PATH, accept_option, write_options
from binfeed.cli.summary import set_summary
from binfeed.data.sources.options import SourceOptions

_CONFIG_HELP = "A 0.x or 1.x config: a file, or the name of one that mmaction2 ships."


@click.command(
    cls=Command,
    example="binfeed preprocess-video --config tsn.py --ann-file val.txt --data-root val --bts 4 -o out/tsn",
    help=__doc__,
)
@source_options(
    *("config", "cfg_options", "ann_file", "data_root"),
    *("class_map", "label_offset", "file_column", "label_column", "where", "time_limit"),
    config={"is_required": True, "help": _CONFIG_HELP},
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
    type=PATH,
    default="./pre_base_clip1_bs16/",
    help="The set's folder.",
)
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
@write_options
@accept_option
def main(out: Path, source_options: SourceOptions, **choices: Any) -> None:
    from binfeed.commands.preprocess import preprocess
    from binfeed.data.video.source import VideoConfigSource

    # Not open_source: this command takes a config for mmaction2's even if nothing in it says so.
    result = preprocess(VideoConfigSource(None, source_options), out, **choices)
    say(set_summary(result, made_with=source_options))


main.context_settings["default_map"] = {"tail": "short"}

if __name__ == "__main__":
    main()
