"""Groups of options that several scripts share. Each group reaches its script as a few ready values."""

import functools
from collections.abc import Callable
from typing import Any

import click

Script = Callable[..., None]
Decorator = Callable[[Script], Script]

MAX_BATCH_SIZE = 1_000_000
MAX_WORKERS = 1024
BATCH_SIZE = click.IntRange(1, MAX_BATCH_SIZE)


def option_group(*options: Decorator, gather: Callable[[dict[str, Any]], None] | None = None) -> Decorator:
    """One decorator for `options`. `gather` may rework the parsed values in place before the script runs."""

    def decorate(script: Script) -> Script:
        @functools.wraps(script)
        def gathered(**values: Any) -> None:
            if gather:
                gather(values)
            script(**values)

        decorated: Script = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _gather_write_options(values: dict[str, Any]) -> None:
    from binfeed.batches.writer import WriteOptions

    values["options"] = WriteOptions(
        workers=values.pop("workers"),
        on_error=values.pop("on_error"),
        existing="overwrite" if values.pop("overwrite") else "keep",
    )


write_options = option_group(
    click.option(
        "--tail",
        type=click.Choice(["pad", "short", "drop"]),
        default="pad",
        help="A last batch that is not full: pad it with zeros, write it short, or leave it out.",
    ),
    click.option(
        "--on-error",
        type=click.Choice(["stop", "skip"]),
        default="stop",
        help="Stop at broken samples, or leave them out and record them.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace the set that is in the output folder."),
    click.option(
        "--workers", type=click.IntRange(1, MAX_WORKERS), metavar="N", show_default="every usable core"
    ),
    gather=_gather_write_options,
)
"""Gives `tail` and `options`."""

image_options = option_group(
    click.option(
        "--class-map",
        type=click.Choice(["auto", "folders"]),
        default="auto",
        help="auto gives WordNet-id folders their ImageNet-1k indices; folders always numbers them from 0.",
    ),
    click.option(
        "--tuned/--plain",
        default=None,
        show_default="tuned from 500 images",
        help="The compiled kernel, or plain Pillow. The bytes are the same.",
    ),
)
"""Gives `class_map` and `tuned`."""
