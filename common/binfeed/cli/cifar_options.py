"""The options that choose a part of CIFAR."""

from typing import Any, get_args

import click

from binfeed.cli.options import Decorator, option_group
from binfeed.datasets.cifar.choice import CifarChoice, LabelKind, Split


def _gather(values: dict[str, Any]) -> None:
    values["cifar"] = CifarChoice(split=values.pop("split"), labels=values.pop("cifar_labels"))


def cifar_options(default_split: str) -> Decorator:
    """Gives `cifar`. `default_split` is for the help."""
    return option_group(
        click.option(
            "--split",
            type=click.Choice(get_args(Split)),
            show_default=default_split,
            help="Which of CIFAR's images to read.",
        ),
        click.option(
            "--cifar-labels",
            type=click.Choice(get_args(LabelKind)),
            show_default="fine",
            help="CIFAR-100's 100 fine classes, or its 20 coarse ones.",
        ),
        gather=_gather,
    )
