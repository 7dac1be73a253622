"""Options that say how a model is run, measured and judged."""

import math
from dataclasses import fields, replace
from typing import Any

import click

from binfeed.backends import BACKENDS
from binfeed.cli.command import cfg_options, require_settings
from binfeed.cli.options import PATH, Decorator, option_group
from binfeed.cli.source_options import recipe_option_group
from binfeed.evaluate.metrics import TASKS

TORCH_MODELS = (
    "a timm name, torchvision:NAME, hf:REPO or its folder, FILE.py:NAME, a .pt2 or TorchScript file, or an "
    "OpenMMLab config"
)
ANY_MODEL = f"An ONNX file, a TensorRT engine, an OpenVINO IR file, {TORCH_MODELS}."

_MAX_DLA_CORE = 63
_LARGEST_BATCH = 65_536
_LONGEST_BUDGET_S = 3_600


def _gather_model_options(values: dict[str, Any]) -> None:
    from binfeed.models.model import ModelOptions

    names = {field.name for field in fields(ModelOptions) if field.metadata} & set(values)
    values["model_options"] = ModelOptions(**{name: values.pop(name) for name in names})


def _add_recipe(values: dict[str, Any]) -> None:
    choice = values.pop("recipe")
    values["model_options"] = replace(
        values["model_options"], recipe=choice.name, recipe_changes=choice.changes
    )


def model_options(*, untrained: bool = True, recipe: bool = False) -> Decorator:
    """Gives `model_options`: whatever may go with a model's name."""
    random_weights = click.option(
        "--untrained", is_flag=True, help="Seeded random weights: good for speed, not for accuracy."
    )
    weights = option_group(
        click.option(
            "--checkpoint",
            type=PATH,
            metavar="FILE",
            help="A PyTorch or safetensors file of weights, in place of the published ones.",
        ),
        click.option(
            "--checkpoint-key",
            metavar="KEY",
            show_default="the averaged weights, if there are any",
            help="The checkpoint's entry that holds the weights, or the prefix of their names.",
        ),
        *([random_weights] if untrained else []),
        click.option(
            "--model-kwargs",
            multiple=True,
            metavar="KEY=VALUE ...",
            callback=require_settings,
            help="Arguments to build the model with, such as img_size=384 in_chans=1.",
        ),
        cfg_options,
        gather=_gather_model_options,
    )
    steps = [recipe_option_group("the model's own"), option_group(gather=_add_recipe)] if recipe else []
    return option_group(weights, *steps)


backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS]),
    default="auto",
    help="What runs the model. One that you name never falls back.",
)
device_option = click.option(
    "--device",
    show_default="CUDA if it works, else the CPU",
    help="cpu, cuda or cuda:N. For openvino: cpu, gpu, gpu:N or npu.",
)
output_name_option = click.option(
    "--output-name", metavar="NAME", show_default="every output", help="Take this output alone."
)


def precision_option(*more: str) -> Decorator:
    return click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16", *more]),
        show_default="as the model is",
        help="What the model computes in. Its input and outputs keep their types.",
    )


keep_float_option = click.option(
    "--keep-float",
    multiple=True,
    metavar="NODE",
    help="A node to leave in float32, as compare-layers names it. May be repeated.",
)
tf32_option = click.option(
    "--tf32/--no-tf32", default=True, help="Let a GPU use TF32 for float32 arithmetic."
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="TensorRT: a plugin library to load. May be repeated.",
)
dla_core_option = click.option(
    "--dla-core", type=click.IntRange(0, _MAX_DLA_CORE), metavar="N", help="TensorRT: the DLA core to use."
)
cuda_adapter_option = click.option(
    "--cuda-adapter",
    type=click.Choice(["cuda-bindings", "pycuda"]),
    default="cuda-bindings",
    help="TensorRT: the package that reaches CUDA. pycuda has no CUDA graphs.",
)
cuda_graph_option = click.option(
    "--cuda-graph/--no-cuda-graph", default=True, help="TensorRT: launch each batch as a CUDA graph."
)


def gather_backend_options(values: dict[str, Any]) -> None:
    """Replace whichever of these options a script has by `backend_options`. Its batch sizes stay its own."""
    from binfeed.backends.session import BackendOptions

    names = {field.name for field in fields(BackendOptions) if field.metadata}
    values["backend_options"] = BackendOptions(**{name: values.pop(name) for name in names & set(values)})


backend_options = option_group(
    backend_option,
    device_option,
    precision_option("bf16", "int8"),
    click.option(
        "--calibration", type=PATH, metavar="SET", help="For int8: a few hundred other, typical samples."
    ),
    keep_float_option,
    tf32_option,
    output_name_option,
    plugin_option,
    dla_core_option,
    cuda_adapter_option,
    cuda_graph_option,
    gather=gather_backend_options,
)
"""Gives `backend`, `device` and `backend_options`."""


def parse_batch_sizes(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    try:
        sizes = tuple(int(word) for word in text.replace(",", " ").split())
    except ValueError:
        sizes = ()
    if not sizes or not all(1 <= size <= _LARGEST_BATCH for size in sizes):
        raise click.BadParameter(f"{text!r}. Give whole numbers from 1 to {_LARGEST_BATCH}, such as 1,8,64.")
    return sizes


def check_time_budget(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not 0 <= seconds <= _LONGEST_BUDGET_S:  # unlike click.FloatRange, this refuses "nan"
        raise click.BadParameter(f"{seconds:g}. Give 0 to {_LONGEST_BUDGET_S} seconds.")
    return seconds


measure_options = option_group(
    click.option(
        "--batch-size",
        "batch_sizes",
        callback=parse_batch_sizes,
        metavar="N[,N...]",
        show_default="the set's",
        help="Such as 1,8,64.",
    ),
    click.option(
        "--time-budget",
        "time_budget_s",
        callback=check_time_budget,
        metavar="SECONDS",
        default=5.0,
        help="For timing each batch size.",
    ),
    click.option(
        "--allow-mismatch", is_flag=True, help="Run although normalisation or channel order differs."
    ),
    click.option(
        "--stream", is_flag=True, help="Feed a dataset's tensors to the model, and write no batches."
    ),
)
"""Gives `batch_sizes`, `time_budget_s`, `allow_mismatch` and `stream`."""


task_option = click.option(
    "--task",
    type=click.Choice(list(TASKS)),
    show_default="the model's own, else classification with labels, else tensor",
    help="What the model's outputs mean, which decides how they are judged.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the comparison as JSON, not a summary."
)


def _gate(flag: str, name: str, metavar: str, low: float, high: float, example: str, help: str) -> Decorator:
    def check(_context: click.Context, _option: click.Parameter, limit: float | None) -> float | None:
        if limit is not None and not low <= limit < high:  # unlike click.FloatRange, this refuses "nan"
            below = f" to below {high:g}" if high < math.inf else " up"
            raise click.BadParameter(f"{limit:g}. Give a number from {low:g}{below}, such as {example}.")
        return limit

    return click.option(flag, name, type=float, callback=check, metavar=metavar, help=help)


def _gather_gates(values: dict[str, Any]) -> None:
    from binfeed.evaluate.comparison.gates import Gates

    values["gates"] = Gates(**{field.name: values.pop(field.name) for field in fields(Gates)})


def max_drop_option(default: str) -> Decorator:
    """`default` is a sentence on what applies without it."""
    meaning = "The largest drop in the task's first figure: 1.0 allows an accuracy of 76% to become 75%."
    return _gate("--max-drop", "max_drop", "POINTS", 0, 100, "0.5", f"{meaning} {default}")


gate_options = option_group(
    task_option,
    max_drop_option("This or one of the next three replaces the task's own gate."),
    _gate(
        "--min-agreement",
        "min_agreement",
        "PERCENT",
        0,
        100,
        "99",
        "The lowest share of equal predictions, or of a class map's pixels.",
    ),
    _gate(
        "--max-error",
        "max_error",
        "E",
        0,
        math.inf,
        "0.05",
        "The largest difference of any output, relative to the reference's, by their norms.",
    ),
    _gate(
        "--min-cosine",
        "min_cosine",
        "C",
        -1,
        1,
        "0.999",
        "The lowest cosine of any output to the reference's.",
    ),
    _gate(
        "--max-class-drop",
        "max_class_drop",
        "POINTS",
        0,
        100,
        "20",
        "FAIL if one class has certainly lost more than this, which is 50 by default.",
    ),
    _gate(
        "--max-slowdown",
        "max_slowdown",
        "X",
        0,
        math.inf,
        "1.1",
        "Throughput must be at least 1/X of the reference's.",
    ),
    _gate("--max-latency", "max_latency_ms", "MS", 0, math.inf, "10", "The longest median time for a batch."),
    gather=_gather_gates,
)
"""Gives `gates`."""
