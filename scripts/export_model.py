"""Export a timm model to a checked ONNX file."""

from pathlib import Path

import click

from binfeed.cli.command import Command, say
from binfeed.text import byte_size, shell_word, tensor_type


@click.command(cls=Command, help=f"{__doc__} NAME is timm's, such as resnet50.a1_in1k or volo_d1_224.")
@click.argument("name")
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The .onnx file to write.")
@click.option(
    "--checkpoint",
    type=click.Path(path_type=Path),
    help="A PyTorch or safetensors file of weights, in place of the hub's.",
)
@click.option("--untrained", is_flag=True, help="Seeded random weights: good for speed, not for accuracy.")
def main(name: str, out: Path, checkpoint: Path | None, untrained: bool) -> None:
    from binfeed.tasks.export_model import export_model

    result = export_model(name, out, checkpoint=checkpoint, untrained=untrained)
    check = result.check
    weights = "UNTRAINED" if untrained else f"weights from {checkpoint or 'the hub'}"
    say(
        f"{result.model.name} ({weights}) -> {out} ({byte_size(result.file_bytes)})\n"
        f"{check.input} -> {tensor_type('float32', ('N', *check.output_shape))}, within "
        f"{check.difference:.1e} of PyTorch's largest output at two batch sizes\n"
        f"Next: binfeed bench IMAGES --model {shell_word(out)}"
    )


if __name__ == "__main__":
    main()
