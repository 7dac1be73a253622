"""Export a PyTorch model to a checked ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import (
    TORCH_MODELS,
    backend_options,
    keyword_options,
    model_options,
    task_option,
)
from binfeed.cli.options import PATH
from binfeed.commands.keywords import DecoderKeywords
from binfeed.core.decoding import DECODERS
from binfeed.core.text import byte_size, shell_word

if TYPE_CHECKING:
    from binfeed.runtime.backends.session import BackendOptions
    from binfeed.runtime.models.model import ModelOptions

_DECODER_HELP = f"How a detector's outputs become boxes, to record in the file: {', '.join(DECODERS)}."


@click.command(
    cls=Command,
    example="binfeed export-model resnet50.a1_in1k -o resnet50.onnx",
    help=f"{__doc__} NAME is {TORCH_MODELS}.",
)
@click.argument("name")
@click.option("-o", "--out", required=True, type=PATH, help="The .onnx file to write.")
@model_options
@task_option
@keyword_options(DecoderKeywords, "decoder", decoder={"help": _DECODER_HELP})
@click.option(
    "--input",
    "input_dtype",
    type=click.Choice(["float32", "uint8"]),
    default="float32",
    help="uint8 puts the normalisation into the graph, for sets made with --dtype uint8.",
)
@backend_options(
    "precision",
    "keep_float",
    precision={"choices": ("fp32", "fp16"), "default": "fp32", "shown_default": None},
)
def main(
    name: str,
    out: Path,
    model_options: "ModelOptions",
    task: str | None,
    decoder: str | None,
    input_dtype: str,
    backend_options: "BackendOptions",
) -> None:
    from binfeed.commands.export_model import export_model
    from binfeed.runtime.models.kinds import is_published

    result = export_model(
        name, out, model_options, task=task, decoder=decoder, input_dtype=input_dtype, running=backend_options
    )
    model, check = result.model, result.check
    source = model_options.checkpoint or ("the hub" if is_published(model.name) else model.name)
    weights = "UNTRAINED" if model.untrained else f"weights from {source}"
    sizes = "two batch sizes" if len(check.batch_sizes) > 1 else f"batch size {check.batch_sizes[0]}"
    if backend_options.precision == "fp16":
        sizes += ", before its conversion to float16, which only validate can judge"
    outputs = ", ".join(
        f"{each.name} {each}" if len(check.outputs) > 1 else str(each) for each in check.outputs
    )
    checked = "unproven: its outputs hardly change with noise, so only validate can judge it"
    if check.difference is not None:
        checked = f"within {check.difference:.1e} of PyTorch's largest output at {sizes}"
    data = "IMAGES" if model.recipe and not model.config_name else "SET"
    lines = [
        f"{model.short_name} ({weights}) -> {out} ({byte_size(result.file_bytes)})",
        f"{check.input} -> {outputs}, {checked}",
        *([f"Recipe: {model.recipe.title}"] if model.recipe and model_options.recipe_flags() else []),
        f"Next: binfeed bench {data} --model {shell_word(out)}",
    ]
    say("\n".join(lines))


if __name__ == "__main__":
    main()
