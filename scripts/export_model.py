"""Export a timm, mmpretrain or mmaction2 model to a checked ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.model_options import model_options
from binfeed.cli.options import PATH
from binfeed.core.text import byte_size, shell_word, tensor_type

if TYPE_CHECKING:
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
def main(name: str, out: Path, model_options: "ModelOptions", input_dtype: str) -> None:
    from binfeed.tasks.export_model import export_model

    result = export_model(name, out, model_options, input_dtype=input_dtype)
    check = result.check
    weights = (
        "UNTRAINED" if result.model.untrained else f"weights from {model_options.checkpoint or 'the hub'}"
    )
    sizes = "two batch sizes" if len(check.batch_sizes) > 1 else "batch size 1"
    say(
        f"{result.model.short_name} ({weights}) -> {out} ({byte_size(result.file_bytes)})\n"
        f"{check.input} -> {tensor_type('float32', ('N', *check.output_shape))}, within "
        f"{check.difference:.1e} of PyTorch's largest output at {sizes}\n"
        f"Next: binfeed bench {'SET' if result.model.config_name else 'IMAGES'} --model {shell_word(out)}"
    )


if __name__ == "__main__":
    main()
