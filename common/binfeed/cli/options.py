"""Groups of options that several scripts share. Each group reaches its script as a few ready values."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from binfeed.datasets.listing import Labelling

Script = Callable[..., None]
Decorator = Callable[[Script], Script]

MAX_BATCH_SIZE = 1_000_000
MAX_WORKERS = 1024
MAX_LABEL_OFFSET = 100_000
BATCH_SIZE = click.IntRange(1, MAX_BATCH_SIZE)

_FILE = click.Path(path_type=Path, readable=False)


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
    click.option(
        "--exclude",
        "exclude_file",
        type=_FILE,
        metavar="FILE",
        help="Leave out the samples that it names, such as verify-dataset's --out-path file.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace the set that is in the output folder."),
    click.option(
        "--workers", type=click.IntRange(1, MAX_WORKERS), metavar="N", show_default="every usable core"
    ),
    gather=_gather_write_options,
)
"""Gives `tail`, `exclude_file` and `options`."""


def _gather_label_options(values: dict[str, Any]) -> None:
    class_map = values.pop("class_map")
    values["labelling"] = Labelling(
        labels=values.pop("labels"),
        class_map=class_map if class_map in ("auto", "folders") else Path(class_map),
        label_offset=values.pop("label_offset"),
    )


label_options = option_group(
    click.option(
        "--labels",
        type=_FILE,
        metavar="FILE",
        show_default="the class folders",
        help="A list of the images and their labels, such as val.txt or a CSV file.",
    ),
    click.option(
        "--class-map",
        metavar="auto|folders|FILE",
        default="auto",
        help="auto gives WordNet ids their ImageNet-1k indices; folders numbers the classes from 0; "
        "a file lists them in the model's order.",
    ),
    click.option(
        "--label-offset",
        type=click.IntRange(-MAX_LABEL_OFFSET, MAX_LABEL_OFFSET),
        default=0,
        metavar="N",
        help="Added to every label: -1 for a list that counts from 1, 1 for a model with a background class.",
    ),
    gather=_gather_label_options,
)
"""Gives `labelling`."""

image_options = option_group(
    click.option(
        "--tuned/--plain",
        default=None,
        show_default="tuned from 500 images",
        help="The compiled kernel, or plain Pillow. The bytes are the same.",
    ),
)
"""Gives `tuned`."""
