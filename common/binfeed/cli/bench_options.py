"""The options that say what to measure, for bench and validate."""

import click

from binfeed.cli.options import option_group

_LARGEST_BATCH = 65_536
_LONGEST_BUDGET_S = 3_600


def parse_batch_sizes(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    try:
        sizes = tuple(int(word) for word in text.replace(",", " ").split())
    except ValueError:
        sizes = ()
    if not sizes or not all(1 <= size <= _LARGEST_BATCH for size in sizes):
        raise click.BadParameter(f"{text!r}. Give whole numbers from 1 to {_LARGEST_BATCH}, such as 1,8,64.")
    return sizes


def check_time_budget(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not 0 <= seconds <= _LONGEST_BUDGET_S:  # unlike click.FloatRange, this refuses "nan"
        raise click.BadParameter(f"{seconds:g}. Give 0 to {_LONGEST_BUDGET_S} seconds.")
    return seconds


measure_options = option_group(
    click.option(
        "--batch-size",
        "batch_sizes",
        callback=parse_batch_sizes,
        metavar="N[,N...]",
        show_default="the set's",
        help="Such as 1,8,64.",
    ),
    click.option(
        "--time-budget",
        "time_budget_s",
        callback=check_time_budget,
        metavar="SECONDS",
        default=5.0,
        help="For timing each batch size.",
    ),
    click.option(
        "--allow-mismatch", is_flag=True, help="Run although normalisation or channel order differs."
    ),
)
"""Gives `batch_sizes`, `time_budget_s` and `allow_mismatch`."""
