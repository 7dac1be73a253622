"""Groups of options that several scripts share. Each group reaches its script as a few ready values."""

import functools
import re
from pathlib import Path
from typing import Any, Literal

import click

from binfeed.batches.share import Shard, ShareWritten
from binfeed.cli.command import Decorator, Script, option_group, say
from binfeed.cli.keyword_options import keyword_options
from binfeed.cli.summary import share_summary
from binfeed.commands.keywords import CallKeywords, SubsetKeywords, ValidateKeywords
from binfeed.commands.settings import subset_of
from binfeed.core.doubts import accepting
from binfeed.core.extras import require_extra

BATCH_SIZE = click.IntRange(1, 1_000_000)
SEED = click.IntRange(0, 2**32 - 1)
PATH = click.Path(path_type=Path, readable=False)  # the command itself says what is wrong with a path

_MAX_SHARDS = 100_000
_LAST_PORT = 65_535
_ADDRESS = re.compile(r"local|auto|([\w.-]+|\[[\w:.%]+\]):(?P<port>[0-9]{1,5})")
_SHARD = re.compile(r"([0-9]{1,9})/([0-9]{1,9})")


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
    if not (match := _SHARD.fullmatch(text)) or not int(match[1]) < int(match[2]) <= _MAX_SHARDS:
        raise click.BadParameter(
            f"{text!r} is not I/N with I from 0 to N-1, such as 0/8 to 7/8. N is at most {_MAX_SHARDS:,}."
        )
    return Shard(int(match[1]), int(match[2]))


def ray_option(script: Script) -> Script:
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


def shard_option(script: Script) -> Script:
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


def accept_option(script: Script) -> Script:
    """Let the doubts that --accept names pass while the script runs. It gives the script nothing."""

    @functools.wraps(script)
    def accepting_doubts(accept: tuple[str, ...], **values: Any) -> None:
        with accepting(accept):
            script(**values)

    return keyword_options(CallKeywords)(accepting_doubts)


def workers_option(*aliases: str) -> Decorator:
    return click.option(
        "--workers",
        *aliases,
        "workers",
        type=click.IntRange(1, 1024),
        metavar="N",
        show_default="every usable core",
    )


def _tail_option(**default: Any) -> Decorator:
    return click.option(
        "--tail",
        type=click.Choice(["pad", "short", "drop"]),
        help="A last batch that is not full: pad it with zeros, write it short, or leave it out.",
        **default,
    )


_WRITER_OPTIONS = (
    click.option("--overwrite", is_flag=True, help="Replace the set that is in the output folder."),
    workers_option(),
)


def _gather_writer(values: dict[str, Any], **more: Any) -> None:
    from binfeed.batches.options import WriteOptions

    existing: Literal["overwrite", "keep"] = "overwrite" if values.pop("overwrite") else "keep"
    values["options"] = WriteOptions(workers=values.pop("workers"), existing=existing, **more)


def _gather_write_options(values: dict[str, Any]) -> None:
    subset = subset_of({name: values.pop(name) for name in ("limit", "per_class", "seed")})
    spread = {name: values.pop(name) for name in ("ray", "shard")}
    _gather_writer(values, on_error=values.pop("on_error"), subset=subset, **spread)


write_options = option_group(
    keyword_options(SubsetKeywords),
    _tail_option(default="pad"),
    keyword_options(ValidateKeywords, "on_error"),
    click.option(
        "--exclude",
        "exclude_file",
        type=PATH,
        metavar="FILE",
        help="Leave out the samples that it names, such as verify-dataset's --out-path file.",
    ),
    *_WRITER_OPTIONS,
    ray_option,
    shard_option,
    gather=_gather_write_options,
)
"""Gives `tail`, `exclude_file` and `options`."""

writer_options = option_group(*_WRITER_OPTIONS, gather=_gather_writer)
"""Gives `options`."""

copy_options = option_group(_tail_option(show_default="the set's"), *_WRITER_OPTIONS, gather=_gather_writer)
"""Gives `tail`, which may be None, and `options`."""


tuned_option = click.option(
    "--tuned/--plain",
    default=None,
    show_default="tuned from 500 images",
    help="The compiled kernel, or plain Pillow. The bytes are the same.",
)
