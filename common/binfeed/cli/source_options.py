"""Options that say which samples to read and how to turn them into tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from binfeed.cli.command import cfg_options
from binfeed.cli.options import LABEL_OPTIONS, PATH, Decorator, gather_labelling, option_group
from binfeed.core.progress import note
from binfeed.execution.sample_timeout import DEFAULT_TIME_LIMIT_S
from binfeed.recipes.catalog import BY_NAME
from binfeed.recipes.recipe import (
    ChannelOrder,
    CropMode,
    CropRounding,
    Dtype,
    Exif,
    Filter,
    ImageRecipe,
    Layout,
    Library,
    ResizeRounding,
)
from binfeed.sources.options import FIELDS, LABEL_FLAGS, LabelKind, SourceOptions

if TYPE_CHECKING:
    from binfeed.sources.source import Source

MAX_TIME_LIMIT_S = 1_000_000

DATASET_FLAGS = (*LABEL_FLAGS, "--split", "--cifar-labels")
"""The flags for a dataset that is given by its path, which every command that reads one has."""


def _require_number(ctx: click.Context, param: click.Parameter, seconds: float | None) -> float | None:
    if seconds != seconds:
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


_SOURCE_FLAGS: dict[str, dict[str, Any]] = {
    **LABEL_OPTIONS,
    "--split": {
        "metavar": "NAME",
        "help": "Which shards, or which folder in an archive. For CIFAR: test, the default, or train.",
    },
    "--cifar-labels": {
        "type": click.Choice(get_args(LabelKind)),
        "show_default": "fine",
        "help": "CIFAR-100's 100 fine classes, or its 20 coarse ones.",
    },
    "--config": {"metavar": "CONFIG"},
    "--phase": {
        "type": click.Choice(["train", "test", "val"]),
        "show_default": "train",
        "help": "Which of a config's datasets to check.",
    },
    "--ann-file": {
        "type": PATH,
        "metavar": "FILE",
        "show_default": "the config's",
        "help": "The list of videos and labels, for an mmaction2 config.",
    },
    "--data-root": {
        "type": PATH,
        "metavar": "FOLDER",
        "show_default": "the config's",
        "help": "Where the names in that list begin.",
    },
    "--time-limit": {
        "type": click.FloatRange(0, MAX_TIME_LIMIT_S, min_open=True),
        "callback": _require_number,
        "metavar": "SECONDS",
        "show_default": f"{DEFAULT_TIME_LIMIT_S:g}",
        "help": "A video that takes longer to decode is broken. "
        "Waiting for the output's disk does not count.",
    },
}
"""click's settings for each flag of `SourceOptions`."""


def source_option_group(*flags: str, changes: Mapping[str, Mapping[str, Any]] | None = None) -> Decorator:
    """Gives `source_options`, made of `flags`. `changes` replace a flag's settings, such as its help."""
    names = {FIELDS[flag]: flag for flag in flags}

    def option(name: str, flag: str) -> Decorator:
        if flag == "--cfg-options":
            return cfg_options
        return click.option(flag, name, **{**_SOURCE_FLAGS[flag], **(changes or {}).get(flag, {})})

    def gather(values: dict[str, Any]) -> None:
        given = {name: values.pop(name) for name in names}
        if "class_map" in given:
            gather_labelling(given)
            asked = click.get_current_context().params
            if asked.get("on_error", "stop") == "stop" and not asked.get("exclude_file"):
                given["labelling"] = replace(given["labelling"], needs_every_file=True)
        values["source_options"] = SourceOptions(**given)

    return option_group(*(option(name, flag) for name, flag in names.items()), gather=gather)


dataset_options = source_option_group(*DATASET_FLAGS)
"""Gives `source_options`, for a command that reads a dataset to evaluate a model on."""


@dataclass(frozen=True)
class RecipeChoice:
    """--recipe, if it was given, and the steps that other flags change."""

    name: str | None
    changes: Mapping[str, Any]

    def recipe_for(self, source: "Source") -> ImageRecipe | None:
        """The recipe, starting from the source's own by default. None where the source decides every step."""
        if (name := self.name or source.default_recipe()) is None:
            return None
        from binfeed.models.kinds import recipe_named

        recipe = recipe_named(name).with_changes(self.changes)
        if self.name is None and self.changes:
            note(f"No --recipe was given, so the steps that no option sets are those of {name}.")
        elif self.name is None:
            note(f"No --recipe was given, so {name} is used. Other models need other recipes.")
        if recipe.dtype == "uint8" and self.changes.keys() & {"scale", "mean", "std"}:
            note(
                "uint8 batches hold the pixels themselves. The scale, mean and std are recorded, not applied."
            )
        return recipe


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
    decided = {field.name for field in fields(ImageRecipe)} | {"recipe", "tuned"}
    for option in context.command.params:
        if (
            option.name in decided
            and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
        ):
            raise click.UsageError(
                f"{'/'.join([*option.opts, *option.secondary_opts])} does not go with --config, which "
                "decides every step. Change the config with --cfg-options."
            )


def _gather_recipe(values: dict[str, Any]) -> None:
    steps = [field.name for field in fields(ImageRecipe) if field.name not in ("name", "model")]
    given = {name: values.pop(name, None) for name in steps}
    changes = {name: value for name, value in given.items() if value is not None}
    if click.get_current_context().params.get("config") is not None:
        _refuse_what_a_config_decides()
    if "quantisation" in changes:
        from binfeed.models.input_quantisation import given_quantisation

        changes = {"dtype": "int8", **changes, "quantisation": given_quantisation(changes["quantisation"])}
    if values.get("file_format") == "ck" and changes.get("layout") == "nchw":
        raise click.UsageError("CK's files are always height x width x channels. Leave --layout out.")
    values["recipe"] = RecipeChoice(values["recipe"], changes)


_PER_CHANNEL = _numbers(float, 3, "0.485,0.456,0.406")

_STEP_OPTIONS = (
    click.option(
        "--size", type=_numbers(int, 2, "224,224"), metavar="H,W", help="Height and width, or one for both."
    ),
    click.option("--crop", type=float, help="The share of the resized picture to keep, such as 0.875."),
    click.option(
        "--crop-mode",
        type=_choice(CropMode),
        help="How the picture is fitted, as in timm. first crops, then resizes.",
    ),
    click.option(
        "--crop-rounding",
        type=_choice(CropRounding),
        help="Of a crop that would begin on half a pixel. timm rounds; MLPerf and transformers floor.",
    ),
    click.option(
        "--resize-rounding",
        type=_choice(ResizeRounding),
        help="Of the longer side. timm floors. factor is int(side * factor) for both sides.",
    ),
    click.option(
        "--resize-library",
        "library",
        type=_choice(Library),
        help="opencv also decodes. torchvision is its resize of tensors, which transformers uses.",
    ),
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
    click.option(
        "--channel-order", type=_choice(ChannelOrder), help="grey makes one channel, before resizing."
    ),
    click.option("--layout", type=_choice(Layout)),
    click.option("--dtype", type=_choice(Dtype), help="uint8 holds the pixels, not normalised."),
    click.option(
        "--quantize",
        "quantisation",
        metavar="SCALE,ZERO_POINT|FILE.onnx",
        help="Write int8: the normalised value / SCALE + ZERO_POINT, or as a model quantises its input.",
    ),
    click.option("--exif", type=_choice(Exif), help="Whether to turn pictures upright. timm does not."),
)


def recipe_option_group(default: str) -> Decorator:
    """Gives `recipe`, a RecipeChoice. `default` is for the help."""
    named = click.option(
        "--recipe",
        metavar="NAME",
        show_default=default,
        help=f"{', '.join(BY_NAME)}, or a model's: timm:NAME, torchvision:NAME or hf:REPO. The flags below "
        "change its steps.",
    )
    return option_group(named, *_STEP_OPTIONS, gather=_gather_recipe)


recipe_options = recipe_option_group("resnet50, or CIFAR's own")
