"""Build a TensorRT engine from an ONNX file."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from binfeed.cli import model_options as shared
from binfeed.cli.command import Command, say
from binfeed.cli.options import PATH, option_group
from binfeed.core.flags import given_flags
from binfeed.core.text import byte_size, shell_word, tensor_type

if TYPE_CHECKING:
    from binfeed.backends.session import BackendOptions

_LARGEST_SIZE = 2**31 - 1


def _parse_shape(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[int, ...] | None:
    if text is None:
        return None
    try:
        sizes = [int(word) for word in text.replace("x", ",").split(",")]  # trtexec writes 3x224x224
    except ValueError:
        sizes = [0]
    if not all(1 <= size <= _LARGEST_SIZE for size in sizes):
        raise click.BadParameter(f"{text!r}. Give whole numbers from 1, such as 3,224,224.")
    return tuple(sizes)


@click.command(
    cls=Command,
    example="binfeed build-engine model.onnx -o model.engine --precision fp16 --batch-size 1,8,64",
    help=f"{__doc__} It is good for this kind of GPU and this version of TensorRT.",
)
@click.argument("source", metavar="FILE.onnx")
@click.option("-o", "--out", required=True, type=PATH, help="The .engine file to write.")
@click.option(
    "--batch-size",
    "batch_sizes",
    callback=shared.parse_batch_sizes,
    metavar="N[,N...]",
    show_default="the file's own, else 16",
    help="The sizes to tune for, such as 1,8,64. Smaller batches fit too.",
)
@click.option(
    "--sample-shape",
    callback=_parse_shape,
    metavar="N,N...",
    show_default="the file's own, else its recipe's",
    help="One sample's shape, such as 3,224,224, where the file leaves sizes open.",
)
@click.option("--device", default="cuda", help="cuda or cuda:N.")
@option_group(
    shared.precision_option(),
    shared.keep_float_option,
    shared.tf32_option,
    shared.plugin_option,
    shared.dla_core_option,
    shared.cuda_adapter_option,
    gather=shared.gather_backend_options,
)
def main(
    source: str,
    out: Path,
    batch_sizes: tuple[int, ...],
    sample_shape: tuple[int, ...] | None,
    device: str,
    backend_options: "BackendOptions",
) -> None:
    from binfeed.recipes.recipe import ImageRecipe
    from binfeed.tasks.build_engine import build_engine

    options = replace(backend_options, batch_sizes=batch_sizes, sample_shape=sample_shape)
    built = build_engine(source, out, device=device, options=options)
    metadata, plan, flags = built.metadata, built.plan, given_flags(options)
    sizes = ",".join(str(most) for _, most in plan.batch_ranges)
    again = [word for field in ("plugins", "dla_core", "cuda_adapter") for word in flags.get(field, ())]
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
