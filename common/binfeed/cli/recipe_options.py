"""--recipe, and the flags that change single steps of it."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from binfeed.cli.options import option_group
from binfeed.progress import note
from binfeed.recipes.catalog import BY_NAME, cifar_recipe_name, find_recipe
from binfeed.recipes.image import ChannelOrder, CropMode, Dtype, Exif, Filter, ImageRecipe, Layout

_DEFAULT_RECIPE = "resnet50"
_ALSO_DECIDED_BY_A_CONFIG = {
    "recipe",
    "labels",
    "class_map",
    "label_offset",
    "tuned",
    "split",
    "cifar_labels",
}


def _numbers(kind: type, count: int, example: str) -> Callable[[str], tuple[Any, ...]]:
    """A parser of `count` numbers, or of one that stands for all."""

    def parse(text: str) -> tuple[Any, ...]:
        try:
            numbers = tuple(map(kind, re.split(r"[\s,xX]+", text.strip("[]() "))))
        except ValueError:
            numbers = ()
        if len(numbers) not in (1, count):
            raise click.BadParameter(f"{text!r} is not one number or {count}, such as {example}.")
        return numbers * (count // len(numbers))

    return parse


def _choice(choices: Any) -> click.Choice[str]:
    return click.Choice(get_args(choices), case_sensitive=False)


def _refuse_what_a_config_decides() -> None:
    context = click.get_current_context()
    decided = {field.name for field in fields(ImageRecipe)} | _ALSO_DECIDED_BY_A_CONFIG
    for option in context.command.params:
        if (
            option.name in decided
            and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
        ):
            raise click.UsageError(
                f"{'/'.join([*option.opts, *option.secondary_opts])} does not go with --config, which "
                "decides the labels and every step. Change the config with --cfg-options."
            )


def _default_recipe(source: Path | None) -> str:
    from binfeed.datasets.cifar.archive import is_cifar
    from binfeed.datasets.cifar.reader import dataset_name

    return cifar_recipe_name(dataset_name(source)) if source and is_cifar(source) else _DEFAULT_RECIPE


def _gather_recipe(values: dict[str, Any]) -> None:
    given = {field.name: values.pop(field.name, None) for field in fields(ImageRecipe)}
    if values.get("config") is not None:
        _refuse_what_a_config_decides()
        return
    if values.get("cfg_options"):
        raise click.UsageError("--cfg-options changes an mmpretrain config. Give one as --config.")
    if "config" in values and values["source"] is None:
        raise click.UsageError("Give SRC, a folder of images, or an mmpretrain config as --config.")
    changes = {name: value for name, value in given.items() if value is not None}
    if values.get("file_format") == "ck" and changes.get("layout") == "nchw":
        raise click.UsageError("CK's files are always height x width x channels. Leave --layout out.")
    name = values["recipe"] or _default_recipe(values.get("source"))
    recipe = replace(find_recipe(name), **changes)
    if values["recipe"] is None:
        note(f"No --recipe was given, so {name} is used. Other models need other recipes.")
    if recipe.dtype == "uint8" and changes.keys() & {"scale", "mean", "std"}:
        note("uint8 batches hold the pixels themselves. The scale, mean and std are recorded, not applied.")
    values["recipe"] = recipe


_PER_CHANNEL = _numbers(float, 3, "0.485,0.456,0.406")

recipe_options = option_group(
    click.option(
        "--recipe",
        metavar="NAME",
        show_default=f"{_DEFAULT_RECIPE}, or CIFAR's own",
        help=f"{', '.join(BY_NAME)}, or timm:NAME for any timm model. The flags below change its steps.",
    ),
    click.option(
        "--size", type=_numbers(int, 2, "224,224"), metavar="H,W", help="Height and width, or one for both."
    ),
    click.option("--crop", type=float, help="The share of the resized picture to keep, such as 0.875."),
    click.option("--crop-mode", type=_choice(CropMode), help="How the picture is fitted, as in timm."),
    click.option("--interpolation", type=_choice(Filter), help="The resampling filter. area is OpenCV's."),
    click.option(
        "--scale", type=float, help="Pixels are divided by this first: 255, or 1 to keep their scale."
    ),
    click.option(
        "--mean",
        type=_PER_CHANNEL,
        metavar="R,G,B",
        help="Then subtracted. In RGB order, even for BGR batches.",
    ),
    click.option(
        "--std",
        type=_PER_CHANNEL,
        metavar="R,G,B",
        help="Then divided by. In RGB order, even for BGR batches.",
    ),
    click.option("--channel-order", type=_choice(ChannelOrder)),
    click.option("--layout", type=_choice(Layout)),
    click.option("--dtype", type=_choice(Dtype), help="uint8 holds the pixels, not normalised."),
    click.option("--exif", type=_choice(Exif), help="Whether to turn pictures upright. timm does not."),
    gather=_gather_recipe,
)
"""Gives `recipe`, an ImageRecipe, unless the script has a --config and it is given."""
