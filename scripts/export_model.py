"""Export a timm, mmpretrain or mmaction2 model to a checked ONNX file."""

from pathlib import Path

import click

from binfeed.cli.command import Command, cfg_options, say
from binfeed.core.text import byte_size, shell_word, tensor_type


@click.command(
    cls=Command,
    example="binfeed export-model resnet50.a1_in1k -o resnet50.onnx",
    help=f"{__doc__} NAME is timm's, such as resnet50.a1_in1k, or an OpenMMLab config: a path, or the name "
    "of one that is shipped.",
)
@click.argument("name")
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The .onnx file to write.")
@click.option(
    "--checkpoint",
    type=click.Path(path_type=Path),
    help="A PyTorch or safetensors file of weights, in place of the hub's.",
)
@click.option("--untrained", is_flag=True, help="Seeded random weights: good for speed, not for accuracy.")
@click.option(
    "--input",
    "input_dtype",
    type=click.Choice(["float32", "uint8"]),
    default="float32",
    help="uint8 puts the normalisation into the graph, for sets made with --dtype uint8.",
)
@cfg_options
def main(
    name: str,
    out: Path,
    checkpoint: Path | None,
    untrained: bool,
    input_dtype: str,
    cfg_options: tuple[str, ...],
) -> None:
    from binfeed.tasks.export_model import export_model

    result = export_model(
        name,
        out,
        checkpoint=checkpoint,
        untrained=untrained,
        cfg_options=cfg_options,
        input_dtype=input_dtype,
    )
    check = result.check
    weights = "UNTRAINED" if untrained else f"weights from {checkpoint or 'the hub'}"
    sizes = "two batch sizes" if len(check.batch_sizes) > 1 else "batch size 1"
    say(
        f"{result.model.short_name} ({weights}) -> {out} ({byte_size(result.file_bytes)})\n"
        f"{check.input} -> {tensor_type('float32', ('N', *check.output_shape))}, within "
        f"{check.difference:.1e} of PyTorch's largest output at {sizes}\n"
        f"Next: binfeed bench {'SET' if result.model.config else 'IMAGES'} --model {shell_word(out)}"
    )


if __name__ == "__main__":
    main()
