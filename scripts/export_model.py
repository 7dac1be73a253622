"""Export a timm, mmpretrain or mmaction2 model to a checked ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import gather_backend_options, keep_float_option, model_options
from binfeed.cli.options import PATH, option_group
from binfeed.core.text import byte_size, shell_word, tensor_type

if TYPE_CHECKING:
    from binfeed.backends.session import BackendOptions
    from binfeed.models.model import ModelOptions


@click.command(
    cls=Command,
    example="binfeed export-model resnet50.a1_in1k -o resnet50.onnx",
    help=f"{__doc__} NAME is timm's, such as resnet50.a1_in1k, or an OpenMMLab config: a path, or the name "
    "of one that is shipped.",
)
@click.argument("name")
@click.option("-o", "--out", required=True, type=PATH, help="The .onnx file to write.")
@model_options()
@click.option(
    "--input",
    "input_dtype",
    type=click.Choice(["float32", "uint8"]),
    default="float32",
    help="uint8 puts the normalisation into the graph, for sets made with --dtype uint8.",
)
@option_group(
    click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16"]),
        default="fp32",
        help="Of the weights and the arithmetic. The input and outputs keep their types.",
    ),
    keep_float_option,
    gather=gather_backend_options,
)
def main(
    name: str, out: Path, model_options: "ModelOptions", input_dtype: str, backend_options: "BackendOptions"
) -> None:
    from binfeed.tasks.export_model import export_model

    result = export_model(name, out, model_options, input_dtype=input_dtype, running=backend_options)
    check = result.check
    weights = (
        "UNTRAINED" if result.model.untrained else f"weights from {model_options.checkpoint or 'the hub'}"
    )
    sizes = "two batch sizes" if len(check.batch_sizes) > 1 else "batch size 1"
    if backend_options.precision == "fp16":
        sizes += ", before its conversion to float16, which only validate can judge"
    say(
        f"{result.model.short_name} ({weights}) -> {out} ({byte_size(result.file_bytes)})\n"
        f"{check.input} -> {tensor_type('float32', ('N', *check.output_shape))}, within "
        f"{check.difference:.1e} of PyTorch's largest output at {sizes}\n"
        f"Next: binfeed bench {'SET' if result.model.config_name else 'IMAGES'} --model {shell_word(out)}"
    )


if __name__ == "__main__":
    main()
