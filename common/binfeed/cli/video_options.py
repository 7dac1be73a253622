"""Options of the commands that decode video."""

from pathlib import Path

import click

from binfeed.cli.options import option_group
from binfeed.execution.watch import DEFAULT_TIME_LIMIT_S

MAX_TIME_LIMIT_S = 1_000_000

_PATH = click.Path(path_type=Path, readable=False)


def _require_number(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds != seconds:
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


time_limit_option = click.option(
    "--time-limit",
    "time_limit_s",
    type=click.FloatRange(0, MAX_TIME_LIMIT_S, min_open=True),
    callback=_require_number,
    metavar="SECONDS",
    show_default=f"{DEFAULT_TIME_LIMIT_S:g}",
    help="A video that takes longer to decode is broken. Waiting for the output's disk does not count.",
)
"""Gives `time_limit_s`, or None."""

video_list_options = option_group(
    click.option(
        "--ann-file",
        type=_PATH,
        metavar="FILE",
        show_default="the config's",
        help="The list of videos and labels, for an mmaction2 config.",
    ),
    click.option(
        "--data-root",
        type=_PATH,
        metavar="FOLDER",
        show_default="the config's",
        help="Where the names in that list begin.",
    ),
)
"""Gives `ann_file` and `data_root`, or None."""
