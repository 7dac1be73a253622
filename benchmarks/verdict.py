"""A verdict on ResNet-18 and ImageNet's photos: a first port, a second, and stopping early."""

import shutil
from pathlib import Path

import click
import onnx
from onnx import numpy_helper

from benchmarks.photos import cropped_photos
from benchmarks.race import Bench, Contender, baseline, binfeed, print_table, race, run_once
from binfeed.data.images.producer import TUNED_FROM_IMAGES
from binfeed.verdict.run_folder import read_run

_MODEL = "resnet18.a1_in1k"
_PHOTOS, _IMAGENET = 1_000, 50_000


def run(bench: Bench) -> None:
    photos, port = cropped_photos(bench, _PHOTOS), bench.folder / "resnet18.onnx"
    run_once(bench, Contender("export-model", binfeed("export_model", _MODEL, "-o", port)))
    validate = binfeed("validate", photos, "--model", port, "--backend", "onnxruntime", "-o", bench.out)
    loop = Contender(
        "timm's loader, PyTorch and ONNX Runtime",
        baseline("verdict_loop", photos, _MODEL, port, bench.workers),
    )
    first, second = Contender("validate", validate), Contender("validate, for a second port", validate)

    def forget(contender: Contender) -> None:
        if contender is not first:
            shutil.rmtree(bench.folder / "cache" / "outputs", ignore_errors=True)

    few = Contender("validate", [*validate, "--limit", TUNED_FROM_IMAGES, "--max-drop", 10])
    race(bench, [loop, first, second], forget, warm_up=[few], inspect_every_round=True)
    print_table(f"{_PHOTOS:,} photos to a verdict on ResNet-18", [loop, first, second])

    many = cropped_photos(bench, _IMAGENET, longest_side=320)
    click.echo(f"\nvalidate --stop-early on {_IMAGENET:,} photos, once")
    for name, model, exit_code in (("a ruined port", _ruined(port), 1), ("a faithful port", port, 0)):
        words = ("--model", model, "--backend", "onnxruntime", "--stop-early", "-o", bench.out)
        once = run_once(bench, Contender(name, binfeed("validate", many, *words), exit_code=exit_code))
        samples = read_run(bench.out / "deployed").run.batch_set.samples
        click.echo(
            f"  {name}: {'FAIL' if exit_code else 'PASS'} after {samples:,} samples, {once.seconds:.1f} s"
        )
        shutil.rmtree(bench.out)
    shutil.rmtree(many)


def _ruined(port: Path) -> Path:
    """Write a copy whose first convolution has lost half of its filters."""
    model = onnx.load(port)
    name = next(node.input[1] for node in model.graph.node if node.op_type == "Conv")
    tensor = next(each for each in model.graph.initializer if each.name == name)
    weights = numpy_helper.to_array(tensor).copy()
    weights[::2] = 0
    tensor.CopyFrom(numpy_helper.from_array(weights, name))
    onnx.save(model, path := port.with_name("ruined.onnx"))
    return path
