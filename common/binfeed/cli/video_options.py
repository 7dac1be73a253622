"""Options of the commands that decode video."""

import click

from binfeed.execution.watch import DEFAULT_TIME_LIMIT_S

MAX_TIME_LIMIT_S = 1_000_000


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
