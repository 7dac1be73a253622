"""Build a TensorRT engine from an ONNX file."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli.command import Command, say
from binfeed.cli.keyword_options import backend_options, keyword_options
from binfeed.cli.options import PATH
from binfeed.commands.keywords import MeasureKeywords
from binfeed.core.flags import given_flags
from binfeed.core.text import byte_size, shell_word, tensor_type

if TYPE_CHECKING:
    from binfeed.runtime.backends.session import BackendOptions

_BATCH_SIZE = {
    "help": "The sizes to tune for, such as 1,8,64. Smaller batches fit too.",
    "shown_default": "the file's own, else 16",
}


@click.command(
    cls=Command,
    example="binfeed build-engine model.onnx -o model.engine --precision fp16 --batch-size 1,8,64",
    help=f"{__doc__} It is good for this kind of GPU and this version of TensorRT.",
)
@click.argument("source", metavar="FILE.onnx")
@click.option("-o", "--out", required=True, type=PATH, help="The .engine file to write.")
@keyword_options(MeasureKeywords, "batch_size", batch_size=_BATCH_SIZE)
@click.option(
    "--sample-shape",
    metavar="N,N...",
    show_default="the file's own, else its recipe's",
    help="One sample's shape, such as 3,224,224, where the file leaves sizes open.",
)
@click.option("--device", default="cuda", help="cuda or cuda:N.")
@backend_options(
    "input",
    "precision",
    "keep_float",
    "tf32",
    "plugin",
    "dla_core",
    "cuda_adapter",
    precision={"choices": ("fp32", "fp16")},
)
def main(
    source: str,
    out: Path,
    batch_size: tuple[int, ...] | None,
    sample_shape: str | None,
    device: str,
    backend_options: "BackendOptions",
) -> None:
    from binfeed.commands.build_engine import build_engine
    from binfeed.recipes.recipe import ImageRecipe
    from binfeed.runtime.vendors.matching import parse_shape

    shape = None if sample_shape is None else parse_shape(sample_shape, "--sample-shape")
    options = replace(backend_options, batch_sizes=batch_size or (), sample_shape=shape)
    built = build_engine(source, out, device=device, options=options)
    metadata, plan, flags = built.metadata, built.plan, given_flags(options)
    sizes = ",".join(str(most) for _, most in plan.batch_ranges)
    again = [
        word for field in ("inputs", "plugins", "dla_core", "cuda_adapter") for word in flags.get(field, ())
    ]
    bench = ["--model", str(out), "--batch-size", sizes, *again]
    if device != "cuda":
        bench += ["--device", device]
    samples = "IMAGES" if isinstance(metadata.recipe, ImageRecipe) else "SET"
    say(
        f"{source}{' (UNTRAINED)' if metadata.untrained else ''} -> {out} "
        f"({byte_size(metadata.engine_bytes)}), for {metadata.gpu_name} and TensorRT "
        f"{metadata.tensorrt_version}\n"
        f"{metadata.precision}; samples of {tensor_type('', plan.sample_shape)} in {plan.batches()}\n"
        f"Next: binfeed bench {samples} {' '.join(map(shell_word, bench))}"
    )


if __name__ == "__main__":
    main()
