"""The disk and memory that a verdict on a segmenter takes, at the size of Cityscapes' validation set."""

from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from benchmarks.race import Bench, Contender, binfeed, run_once
from binfeed.core.text import byte_size

_PICTURES, _CLASSES, _HEIGHT, _WIDTH = 500, 19, 1024, 2048


def run(bench: Bench) -> None:
    folder = bench.folder / "maps"
    colours = np.random.default_rng(0).random((_CLASSES, 3), np.float32)
    _write_data(folder, colours)
    _write_model(folder / "reference.onnx", colours)
    _write_model(folder / "port.onnx", colours.astype(np.float16).astype(np.float32))
    data = [folder / "images", "--labels", folder / "masks", "--recipe", "plain", "--stream"]
    models = ["--model", folder / "port.onnx", "--reference", folder / "reference.onnx"]
    timing = run_once(bench, Contender("validate", binfeed("validate", *data, *models, "-o", bench.out)))
    disk = sum(path.stat().st_size for path in bench.out.rglob("*"))
    click.echo(
        f"\nvalidate --stream on {_PICTURES} maps of {_CLASSES} x {_HEIGHT} x {_WIDTH}, once: "
        f"{timing.seconds:.0f} s, {timing.peak_mb:,.0f} MB of memory, {byte_size(disk)} of disk."
    )


def _write_data(folder: Path, colours: np.ndarray) -> None:
    """Write pictures of patches with blurred edges, each of a class's colour, and their masks."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    random = np.random.default_rng(1)
    for number in range(_PICTURES):
        patches = random.integers(_CLASSES, size=(16, 32), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        picture = Image.fromarray((colours[patches] * 255).astype(np.uint8))
        picture.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR).save(folder / f"images/{number}.jpg")
        mask = Image.fromarray(patches).resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST)
        mask.save(folder / f"masks/{number}.png", compress_level=1)


def _write_model(path: Path, colours: np.ndarray) -> None:
    """Write a convolution that scores each pixel by its nearness to each colour."""
    weights = {"weight": 2 * colours[..., None, None], "bias": -np.square(colours).sum(axis=1)}
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", channels, _HEIGHT, _WIDTH])]
        for name, channels in (("input", 3), ("scores", _CLASSES))
    ]
    node = helper.make_node("Conv", ["input", *weights], ["scores"])
    tensors = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph([node], "nearest_colour", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
