"""Groups of options that several scripts share. Each group reaches its script as a few ready values."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from binfeed.batches.share import Shard, ShareWritten
from binfeed.batches.subset import Subset
from binfeed.cli.command import say
from binfeed.cli.summary import share_summary
from binfeed.core.doubts import accepting
from binfeed.core.errors import UsageError
from binfeed.core.extras import require_extra
from binfeed.labels.listing import Labelling

Script = Callable[..., None]
Decorator = Callable[[Script], Script]

BATCH_SIZE = click.IntRange(1, 1_000_000)
SEED = click.IntRange(0, 2**32 - 1)
PATH = click.Path(path_type=Path, readable=False)  # the command itself says what is wrong with a path

_MAX_LABEL_OFFSET = 100_000
_MAX_SHARDS = 100_000
_LAST_PORT = 65_535
_ADDRESS = re.compile(r"local|auto|([\w.-]+|\[[\w:.%]+\]):(?P<port>[0-9]{1,5})")
_SHARD = re.compile(r"([0-9]{1,9})/([0-9]{1,9})")


def option_group(*options: Decorator, gather: Callable[[dict[str, Any]], None] | None = None) -> Decorator:
    """One decorator for `options`. `gather` may rework the parsed values in place before the script runs."""

    def decorate(script: Script) -> Script:
        @functools.wraps(script)
        def gathered(**values: Any) -> None:
            if gather:
                gather(values)
            script(**values)

        # In the order that they run, for `gathered_values`.
        vars(gathered)["gathers"] = [*([gather] if gather else []), *getattr(script, "gathers", ())]
        decorated: Script = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def gathered_values(command: click.Command, parsed: dict[str, Any]) -> dict[str, Any]:
    """Give what a script's groups would hand to it, without running it."""
    values = dict(parsed)
    for gather in getattr(command.callback, "gathers", ()):
        gather(values)
    return values


def _gather_subset(values: dict[str, Any]) -> None:
    limit, per_class, seed = values.pop("limit"), values.pop("per_class"), values.pop("seed")
    if limit is None and per_class is None:
        if seed is not None:
            raise UsageError("--seed chooses the samples of --limit or --per-class. Give one of them too.")
        values["subset"] = None
    else:
        values["subset"] = Subset(limit=limit, per_class=per_class, seed=seed or 0)


_SUBSET_OPTIONS = (
    click.option(
        "--limit",
        type=click.IntRange(1),
        metavar="N",
        help="Take N samples: one from each class, then in proportion to the classes' sizes.",
    ),
    click.option("--per-class", type=click.IntRange(1), metavar="N", help="Take N samples of each class."),
    click.option(
        "--seed",
        type=SEED,
        metavar="N",
        show_default="0",
        help="Which samples --limit and --per-class take.",
    ),
)
subset_options = option_group(*_SUBSET_OPTIONS, gather=_gather_subset)
"""Gives `subset`."""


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

    return click.option(
        "--accept",
        multiple=True,
        metavar="NAME",
        help="Go on despite the doubt of this name, which an error gave. Results record it. May be repeated.",
    )(accepting_doubts)


def workers_option(*aliases: str) -> Decorator:
    return click.option(
        "--workers",
        *aliases,
        "workers",
        type=click.IntRange(1, 1024),
        metavar="N",
        show_default="every usable core",
    )


on_error_option = click.option(
    "--on-error",
    type=click.Choice(["stop", "skip"]),
    default="stop",
    help="Stop at broken samples, or leave them out and record them.",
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
    _gather_subset(values)
    spread = {name: values.pop(name) for name in ("ray", "shard")}
    _gather_writer(values, on_error=values.pop("on_error"), subset=values.pop("subset"), **spread)


write_options = option_group(
    *_SUBSET_OPTIONS,
    _tail_option(default="pad"),
    on_error_option,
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


def _require_conditions(
    ctx: click.Context, param: click.Parameter, words: tuple[str, ...]
) -> tuple[str, ...]:
    for word in words:
        if word.find("=") < 1:
            raise click.BadParameter(f"{word!r} is not COLUMN=VALUE, such as split=val.")
    return words


LABEL_OPTIONS: dict[str, dict[str, Any]] = {
    "--labels": {
        "type": PATH,
        "metavar": "FILE",
        "show_default": "the class folders",
        "help": "A list of the images and their labels, such as val.txt or a CSV file.",
    },
    "--class-map": {
        "metavar": "auto|folders|FILE",
        "default": "auto",
        "help": "auto follows the model's own names, and gives WordNet ids their ImageNet-1k indices; "
        "folders numbers the classes from 0 as timm does; a file lists them in the model's order.",
    },
    "--label-offset": {
        "type": click.IntRange(-_MAX_LABEL_OFFSET, _MAX_LABEL_OFFSET),
        "metavar": "N",
        "help": "Added to every label: -1 for a list that counts from 1, 0 to confirm its numbers, 1 for a "
        "model with a background class.",
    },
    "--file-column": {"metavar": "COLUMN", "help": "The column of files: its title, or its number from 1."},
    "--label-column": {"metavar": "COLUMN", "help": "The column of labels: its title, or its number from 1."},
    "--where": {
        "metavar": "COLUMN=VALUE",
        "multiple": True,
        "callback": _require_conditions,
        "help": "Take only these rows. Repeat it for another column, or another value of the same.",
    },
}
"""click's settings for each flag of a `Labelling`."""


def gather_labelling(values: dict[str, Any]) -> None:
    """Replace the values of the label flags, of which only --labels may be absent, by `labelling`."""
    class_map = values.pop("class_map")
    values["labelling"] = Labelling(
        labels=values.pop("labels", None),
        class_map=class_map if class_map in ("auto", "folders") else Path(class_map),
        **{name: values.pop(name) for name in ("label_offset", "file_column", "label_column", "where")},
    )


label_options = option_group(
    *(click.option(flag, **settings) for flag, settings in LABEL_OPTIONS.items()), gather=gather_labelling
)
"""Gives `labelling`."""

tuned_option = click.option(
    "--tuned/--plain",
    default=None,
    show_default="tuned from 500 images",
    help="The compiled kernel, or plain Pillow. The bytes are the same.",
)
