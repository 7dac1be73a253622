"""The flags of bench, compare and validate as keywords, which the commands' own options convert and check."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any, Literal, TypedDict, TypeVar, get_args

import click

from binfeed.backends.session import CudaAdapter
from binfeed.cli.options import gathered_values
from binfeed.core.errors import UsageError
from binfeed.recipes.recipe import (
    ChannelOrder,
    CropMode,
    CropRounding,
    Dtype,
    Exif,
    Filter,
    Layout,
    Library,
    ResizeRounding,
)
from binfeed.sources.options import LabelKind

Function = TypeVar("Function", bound=Callable[..., Any])
AnyPath = str | os.PathLike[str]
Task = Literal["classification", "embedding", "segmentation", "tensor"]
Settings = Mapping[str, object] | Sequence[str]


class _RunKeywords(TypedDict, total=False):
    out: AnyPath
    accept: str | Sequence[str]
    # The model
    checkpoint: AnyPath
    checkpoint_key: str
    model_kwargs: Settings
    cfg_options: Settings
    # Its recipe
    recipe: str
    size: int | Sequence[int]
    crop: float
    crop_mode: CropMode
    crop_rounding: CropRounding
    resize_rounding: ResizeRounding
    resize_library: Library
    interpolation: Filter
    scale: float
    mean: float | Sequence[float]
    std: float | Sequence[float]
    channel_order: ChannelOrder
    layout: Layout
    dtype: Dtype
    quantize: tuple[float, int] | AnyPath
    exif: Exif
    # What runs it
    backend: Literal["auto", "tensorrt", "onnxruntime", "torch", "openvino"]
    device: str
    precision: Literal["fp32", "fp16", "bf16", "int8"]
    calibration: AnyPath
    keep_float: Sequence[str]
    tf32: bool
    output_name: str
    plugin: AnyPath | Sequence[AnyPath]
    dla_core: int
    cuda_adapter: CudaAdapter
    cuda_graph: bool
    # How it is measured
    batch_size: int | Sequence[int]
    time_budget: float
    allow_mismatch: bool
    stream: bool
    # The samples
    labels: AnyPath
    class_map: AnyPath
    label_offset: int
    file_column: str | int
    label_column: str | int
    where: Settings
    split: str
    cifar_labels: LabelKind
    limit: int
    per_class: int
    seed: int


class _GateKeywords(TypedDict, total=False):
    task: Task
    max_drop: float
    max_class_drop: float
    min_agreement: float
    max_error: float
    min_cosine: float
    max_slowdown: float
    max_latency: float


class BenchKeywords(_RunKeywords, total=False):
    task: Task
    untrained: bool
    scenario: Literal["single-stream", "multi-stream", "server", "offline"]
    max_latency: float
    work_dir: AnyPath


class CompareKeywords(_GateKeywords, total=False):
    out: AnyPath


class ValidateKeywords(_RunKeywords, _GateKeywords, total=False):
    on_error: Literal["stop", "skip"]


def listing_keywords(function: Function) -> Function:
    """Show each of a function's `**options: Unpack[...]` to help() and to a notebook's completion."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in get_args(options.annotation)[0].__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
    return function


def parse(command: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any]:
    """Give the values that a command's script would get for these keywords. None is as if left out."""
    script: click.Command = import_module(f"binfeed.scripts.{command}").main
    options = {
        flag.removeprefix("--").replace("-", "_"): (flag, option)
        for option in script.params
        for flag in option.opts
        if flag.startswith("--") and isinstance(option, click.Option) and flag != "--json"
    }
    words = []
    for name, value in keywords.items():
        if name not in options:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, options, n=1))
            raise UsageError(f"binfeed.{command} has no option {name}.{hint} help() lists them all.")
        if value is not None:
            words += _words(name, *options[name], value)
    # Not the script's own class, which takes over standard output and error.
    parser = click.Command(command, params=script.params, add_help_option=False)
    try:
        with parser.make_context(command, [*words, "--", *map(_text, arguments)]) as context:
            context.params.pop("as_json", None)  # a function prints nothing
            return gathered_values(script, context.params)
    except click.ClickException as error:
        raise UsageError(error.format_message()) from None


def _words(name: str, flag: str, option: click.Option, value: object) -> list[str]:
    if option.is_flag != isinstance(value, bool):
        raise UsageError(
            f"{name} is {value!r}. Give {'True or False' if option.is_flag else f'what {flag} takes'}."
        )
    if option.is_flag:
        return [flag] if value else option.secondary_opts[:1]
    if isinstance(value, Mapping):
        texts = [f"{key}={each}" for key, each in value.items()]
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        texts = [_text(each) for each in value]
    else:
        texts = [_text(value)]
    return [f"{flag}={text}" for text in (texts if option.multiple else [",".join(texts)])]


def _text(value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)
    if "\0" in text:
        raise UsageError(f"{text!r} holds a null character, which no path or option can.")
    return text
