"""The flags of the options in keywords.py, for scripts, under the headings of their groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import click

from binfeed.cli.command import Decorator, GroupedOption, option_group
from binfeed.commands import keywords as groups
from binfeed.commands import settings
from binfeed.core.options import Option, declared, flag_of

_HEADED_GROUPS = (
    groups.GateKeywords,
    groups.BackendKeywords,
    groups.DecoderKeywords,
    groups.TwoDecoderKeywords,
    groups.MeasureKeywords,
    groups.DatasetKeywords,
    groups.SubsetKeywords,
    groups.WeightsKeywords,
    groups.RecipeKeywords,
    groups.SourceKeywords,
)
_COMMON = {"max_drop", "task", "backend", "precision", "batch_size", "recipe", "labels", "limit", "config"}

TORCH_MODELS = (
    "a timm name, torchvision:NAME, hf:REPO or its folder, FILE.py:NAME, a .pt2 or TorchScript file, or an "
    "OpenMMLab config"
)
ANY_MODEL = f"An ONNX or TFLite file, a TensorRT engine, an OpenVINO IR file, {TORCH_MODELS}."


def keyword_options(keywords: type, *names: str, **changes: Mapping[str, Any]) -> Decorator:
    """Give a script the values of these options, or of all the group's. `changes` replace their fields."""
    options = declared(keywords)
    return option_group(*(_flag(name, options[name], changes.get(name, {})) for name in names or options))


def gathered_options(
    into: str,
    gather: Callable[[Mapping[str, Any]], object],
    keywords: type,
    *names: str,
    **changes: Mapping[str, Any],
) -> Decorator:
    """The same, gathered as the one value `into`. `gather` sees the script's other options too."""

    def replace_values(values: dict[str, Any]) -> None:
        own = {name: values.pop(name) for name in names or declared(keywords)}
        values[into] = gather(click.get_current_context().params | own)

    return option_group(keyword_options(keywords, *names, **changes), gather=replace_values)


def _flag(name: str, declaration: Option, changes: Mapping[str, Any]) -> Decorator:
    option, flag = replace(declaration, **changes), flag_of(name)

    def check(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
        try:
            return option.read(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    kind: click.ParamType[Any] = click.BOOL if option.is_switch else click.STRING
    if option.choices:
        kind = click.Choice(list(option.choices), case_sensitive=False)
    default: dict[str, Any] = {} if option.default is None else {"default": option.default}
    holders = (group for group in _HEADED_GROUPS if declared(group).get(name) == declaration)
    return click.option(
        *filter(None, [option.short]),
        f"{flag}/--no-{flag[2:]}" if option.default is True else flag,
        cls=GroupedOption,
        heading=None if name in _COMMON else next((group.__doc__ for group in holders), None),
        type=kind,
        is_flag=option.is_switch or None,  # False would make the value optional
        multiple=option.many,
        required=option.is_required,
        show_default=option.shown_default or bool(option.default),
        metavar=option.metavar,
        help=option.help,
        callback=check,
        **default,
    )


model_options = gathered_options("model_options", settings.model_options_of, groups.ModelKeywords)
gate_options = gathered_options("gates", settings.gates_of, groups.GateKeywords)
decoding_options = gathered_options("decoding", settings.decoding_of, groups.DecoderKeywords)
keep_float_option = keyword_options(groups.BackendKeywords, "keep_float")
allow_mismatch_option = keyword_options(groups.MeasureKeywords, "allow_mismatch")
task_option = keyword_options(groups.GateKeywords, "task")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, not a summary.")


def backend_options(*names: str, **changes: Mapping[str, Any]) -> Decorator:
    return gathered_options(
        "backend_options", settings.backend_options_of, groups.BackendKeywords, *names, **changes
    )


def source_options(*names: str, **changes: Mapping[str, Any]) -> Decorator:
    return gathered_options(
        "source_options", settings.source_options_of, groups.SourceKeywords, *names, **changes
    )


LABELS, DATASET = tuple(declared(groups.LabelKeywords)), tuple(declared(groups.DatasetKeywords))
