"""Options that say which samples to read and how to turn them into tensors."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from binfeed.cli.options import Decorator, option_group
from binfeed.core.progress import note
from binfeed.execution.sample_timeout import DEFAULT_TIME_LIMIT_S
from binfeed.images.cifar.choice import CifarChoice, LabelKind, Split
from binfeed.recipes.catalog import BY_NAME, cifar_recipe_name, find_recipe
from binfeed.recipes.recipe import ChannelOrder, CropMode, Dtype, Exif, Filter, ImageRecipe, Layout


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


MAX_TIME_LIMIT_S = 1_000_000

_PATH = click.Path(path_type=Path, readable=False)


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

video_list_options = option_group(
    click.option(
        "--ann-file",
        type=_PATH,
        metavar="FILE",
        show_default="the config's",
        help="The list of videos and labels, for an mmaction2 config.",
    ),
    click.option(
        "--data-root",
        type=_PATH,
        metavar="FOLDER",
        show_default="the config's",
        help="Where the names in that list begin.",
    ),
)
"""Gives `ann_file` and `data_root`, or None."""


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
    from binfeed.images.cifar.archive import is_cifar
    from binfeed.images.cifar.reader import dataset_name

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
