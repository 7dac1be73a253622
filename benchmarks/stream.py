"""--stream against preprocessing alone and against a stored set, with a model that costs nothing."""

import os
import shutil
import statistics
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.photos import photo_folder
from benchmarks.race import Bench, Contender, binfeed, print_table, race, run_once
from binfeed.batches.reader import open_batches
from binfeed.data.images.producer import TUNED_FROM_IMAGES
from binfeed.verdict.run_folder import read_run

_PHOTOS = 5_000
_GROWTH = 10
_CLASSES = 1_000
_FEW = ("--limit", TUNED_FROM_IMAGES)  # enough to compile the kernel
_RECIPE = ("--recipe", "volo", "--class-map", "folders")


def run(bench: Bench) -> None:
    photos, model = photo_folder(bench, _PHOTOS), free_model(bench.folder / "free.onnx")
    words = ("--model", model, *_RECIPE, "--backend", "onnxruntime", "--time-budget", 0, "-o", bench.out)
    alone = Contender(
        "preprocess-images",
        binfeed("preprocess_images", photos, *_RECIPE, "--batch-size", 16, "-o", bench.out),
    )
    streamed = Contender("bench --stream", binfeed("bench", photos, *words, "--stream"))
    identities, passes_s = set(), []

    def inspect(contender: Contender) -> None:
        if contender is alone:
            identities.add(open_batches(bench.out).identity)
        else:
            record = read_run(bench.out).run
            identities.add(record.batch_set.identity)
            passes_s.append(record.results[0].accuracy_pass_s or 0.0)

    few = [Contender(each.name, [*each.command, *_FEW]) for each in (alone, streamed)]
    race(bench, [alone, streamed], inspect, warm_up=few, inspect_every_round=True)
    print_table(f"{_PHOTOS:,} photos to float32 batches of 16, on disk or into a model", [alone, streamed])
    pass_s = statistics.median(passes_s)
    click.echo(
        f"  The accuracy pass ({pass_s:.2f} s) has {alone.work_s / pass_s:.2f} x the speed of "
        f"preprocessing's work itself ({alone.work_s:.2f} s)."
    )
    if len(identities) != 1:
        raise click.ClickException("The streamed run's samples are not those of the stored set.")
    click.echo("  The same identity.")

    validate = binfeed("validate", photos, *words, "--reference", model, "--max-error", 0.01)
    both = [Contender("validate", validate), Contender("validate --stream", [*validate, "--stream"])]
    race(bench, both, warm_up=[Contender("validate", [*validate, *_FEW])])
    print_table(f"{_PHOTOS:,} photos to a verdict", both)

    many = bench.folder / "linked"
    for copy in range(_GROWTH):
        for photo in photos.glob("*/*"):
            (folder := many / photo.parent.name).mkdir(parents=True, exist_ok=True)
            os.link(photo, folder / f"{copy}-{photo.name}")
    once = run_once(bench, Contender("bench", binfeed("bench", many, *words, "--stream")))
    click.echo(f"\nbench --stream on {_GROWTH * _PHOTOS:,} photos, once")
    click.echo(f"  {once.seconds:.1f} s, {once.peak_mb:,.0f} MB")
    shutil.rmtree(bench.out)


def free_model(path: Path, side: int = 224) -> Path:
    """Write a model whose class scores are a sample's first values."""
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("Slice", ["rows", "start", "end", "axis"], ["scores"]),
        ],
        "free",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, side, side])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", _CLASSES])],
        [
            numpy_helper.from_array(np.array([value]), name)
            for name, value in {"start": 0, "end": _CLASSES, "axis": 1}.items()
        ],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
