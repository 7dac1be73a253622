"""Options that say how a model is run. `backend_options` is all of them, and the parts can be used alone."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from binfeed.cli.options import option_group

_MAX_DLA_CORE = 63

backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "onnxruntime", "torch"]),
    default="auto",
    help="What runs the model. One that you name never falls back.",
)
device_option = click.option(
    "--device", show_default="CUDA if it works, else the CPU", help="cpu, cuda or cuda:N."
)
output_name_option = click.option(
    "--output-name", metavar="NAME", show_default="the first float one", help="The output with the scores."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"]),
    show_default="as the model is",
    help="What the model computes in. Its input and outputs keep their types.",
)
tf32_option = click.option(
    "--tf32/--no-tf32", default=True, help="Let a GPU use TF32 for float32 arithmetic."
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    type=click.Path(path_type=Path, readable=False),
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
    from binfeed.backends.base import BackendOptions

    names = {field.name for field in fields(BackendOptions)} - {"batch_sizes"}
    values["backend_options"] = BackendOptions(**{name: values.pop(name) for name in names & set(values)})


backend_options = option_group(
    backend_option,
    device_option,
    precision_option,
    tf32_option,
    output_name_option,
    plugin_option,
    dla_core_option,
    cuda_adapter_option,
    cuda_graph_option,
    gather=gather_backend_options,
)
"""Gives `backend`, `device` and `backend_options`."""
