"""Options that spread a command over several machines."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from binfeed.batches.share import Shard, ShareWritten
from binfeed.cli.command import say
from binfeed.cli.summary import share_summary
from binfeed.core.extras import require_extra

MAX_SHARDS = 100_000

_ADDRESS = re.compile(r"local|auto|([\w.-]+|\[[\w:.%]+\]):(?P<port>[0-9]{1,5})")
_SHARD = re.compile(r"([0-9]{1,9})/([0-9]{1,9})")
_LAST_PORT = 65_535


def _address(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if not (match := _ADDRESS.fullmatch(text)) or int(match["port"] or 0) > _LAST_PORT:
        raise click.BadParameter(
            f"{text!r} is not local, auto or a head node's HOST:PORT, such as 10.0.0.1:6379. "
            "Run binfeed on a node of the cluster: ray:// and the dashboard's address do not serve."
        )
    return text


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> Shard | None:
    if text is None:
        return None
    if not (match := _SHARD.fullmatch(text)) or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
        raise click.BadParameter(
            f"{text!r} is not I/N with I from 0 to N-1, such as 0/8 to 7/8. N is at most {MAX_SHARDS:,}."
        )
    return Shard(int(match[1]), int(match[2]))


def ray_option(script: Callable[..., None]) -> Callable[..., None]:
    """Gives `ray`, or None."""

    @functools.wraps(script)
    def with_extra(**values: Any) -> None:
        if values["ray"]:
            require_extra("ray", "--ray")
        script(**values)

    return click.option(
        "--ray",
        metavar="ADDRESS|local",
        callback=_address,
        help="Do the work on the Ray cluster at HOST:PORT (or auto), whose nodes share these files. "
        "--workers then limits the tasks in the whole cluster.",
    )(with_extra)


def shard_option(script: Callable[..., None]) -> Callable[..., None]:
    """Gives `shard`, or None. A shard that leaves the set unfinished ends the script with its own summary."""

    @functools.wraps(script)
    def until_share_is_written(**values: Any) -> None:
        try:
            script(**values)
        except ShareWritten as share:
            say(share_summary(share))

    return click.option(
        "--shard",
        metavar="I/N",
        callback=_shard,
        help="Write only share I of N, from 0. The shard that ends last finishes the set.",
    )(until_share_is_written)
