"""--max-drop, for every command that gives a verdict."""

import click


def _check_max_drop(_context: click.Context, _option: click.Parameter, points: float) -> float:
    if not 0 <= points < 100:  # unlike click.FloatRange, this refuses "nan"
        raise click.BadParameter(f"{points:g}. Give points of top-1, from 0 to below 100, such as 0.5.")
    return points


max_drop_option = click.option(
    "--max-drop",
    callback=_check_max_drop,
    metavar="POINTS",
    default=1.0,
    help="The largest drop in top-1 to accept: 1.0 allows 76% to become 75%.",
)
