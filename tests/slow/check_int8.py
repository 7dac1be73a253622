"""quantize at full size: real weights on real photos, beside the libraries' own defaults.

Alternate classes calibrate, and the others judge. `pytest -s tests/slow/check_int8.py` prints the table.
"""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import binfeed
from binfeed.runtime.models.int8.quantiser import QUICK_METHOD, Quantiser
from binfeed.runtime.models.int8.with_nncf import nncf
from binfeed.runtime.models.kinds import find_model
from binfeed.verdict.run_folder import read_run
from tests.support.resnet18 import MODEL

QUICKLY = {"backend": "onnxruntime", "device": "cpu", "batch_size": 1, "time_budget": 0}


@pytest.fixture(scope="module")
def halves(photos, tmp_path_factory):
    folder, classes = tmp_path_factory.mktemp("halves"), sorted(photos.iterdir())
    for name, half in (("first", classes[::2]), ("second", classes[1::2])):
        for each in half:
            shutil.copytree(each, folder / name / each.name)
    return folder


def make_sets(run, halves, recipe):
    for name in ("first", "second"):
        run("preprocess-images", halves / name, "-o", name, "--recipe", recipe)


def race(run, file, target, measure, *flags, **reading):
    """Quantise in each way on the set `first`, and give each one's `measure` against float on `second`."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    calibration = binfeed.open_batches("first")
    feeds = [{file.inputs[0].name: batch.data} for batch in calibration.read(1)]

    class Reader(CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    ways = {
        "quantize": lambda out: print(
            run("quantize", file.path, "--calibration", "first", "--target", target, "-o", out, *flags).output
        ),
        "--precision int8": lambda out: Quantiser(file, calibration, target).write(out, QUICK_METHOD),
    }
    if target == "cpu":
        upgraded = onnx.version_converter.convert_version
        ways["NNCF"] = lambda out: onnx.save(
            nncf.quantize(
                upgraded(model, 13)
                if (model := onnx.load(file.path)).opset_import[0].version < 13
                else model,
                nncf.Dataset(feeds),
            ),
            out,
        )
        ways["ONNX Runtime"] = lambda out: quantize_static(file.path, out, Reader())
    reference, found = binfeed.bench("second", file.path, out="float", **QUICKLY, **reading), {}
    for place, (name, way) in enumerate(ways.items()):
        began, out = time.perf_counter(), Path(f"{place}.onnx")
        way(out)
        seconds, size = time.perf_counter() - began, out.stat().st_size / file.path.stat().st_size
        found[name] = measure(
            reference, binfeed.bench("second", out, out=f"run{place}", **QUICKLY, **reading)
        )
        print(
            f"\nRESULT {file.path.name}, {target}, {name}: {found[name]:.4f}, {size:.0%} of the size, "
            f"{seconds:.0f} s"
        )
        assert size < 0.45 or (name, target) != ("quantize", "cpu")
    return found


def main_outputs(*results):
    return (read_run(each.folder).every_output[1][0] for each in results)


def changed(*results):
    before, after = main_outputs(*results)
    return np.mean(before.argmax(1) != after.argmax(1))


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("timm:mobilenetv3_small_100.lamb_in1k", "cpu"),
        ("timm:mobilenetv3_small_100.lamb_in1k", "tensorrt"),
        ("timm:resnet18.a1_in1k", "cpu"),
        ("timm:resnet18.a1_in1k", "tensorrt"),
        ("timm:resnet50.a1_in1k", "cpu"),
        ("hf:google/vit-base-patch16-224", "cpu"),
    ],
)
def test_few_predictions_change(run, halves, model, target):
    make_sets(run, halves, model)
    assert race(run, find_model(model.removeprefix("timm:")).onnx_file(), target, changed)["quantize"] <= 0.1


def test_embeddings_keep_their_cosine(run, halves):
    def cosine(*results):
        before, after = (
            each / np.linalg.norm(each, axis=1, keepdims=True) for each in main_outputs(*results)
        )
        return (before * after).sum(axis=1).mean()

    make_sets(run, halves, model := "hf:facebook/dinov2-small")
    assert race(run, find_model(model).onnx_file(), "cpu", cosine)["quantize"] >= 0.99


def test_a_detector_keeps_its_map(run, coco, yolox_nano):
    def lost(reference, port):
        return reference.figures["map"] - port.figures["map"]

    steps, labels = ("--recipe", "yolox", "--size", 416), coco / "json/instances_train2017.json"
    run("preprocess-images", coco / "yolo/images/train2017", *steps, "-o", "first")
    run("preprocess-images", coco / "json", "--labels", labels, *steps, "-o", "second")
    file = find_model(str(yolox_nano)).onnx_file()
    assert race(run, file, "cpu", lost, "--decoder", "yolox", decoder="yolox")["quantize"] <= 0.02


def test_an_outlier_channel_is_mended_with_at_most_3_layers(run, halves):
    make_sets(run, halves, "resnet18")
    model = onnx.load(find_model(MODEL).onnx_file().path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    up, down = [node for node in model.graph.node if node.op_type == "Conv"][3:5]
    channel = numpy_helper.to_array(stored[up.input[2]]).argmax()  # one that is surely active
    changes = (
        (up.input[1], channel, 200),
        (up.input[2], channel, 200),
        (down.input[1], np.s_[:, channel], 0.005),
    )
    for name, part, factor in changes:
        values = numpy_helper.to_array(stored[name]).copy()
        values[part] *= factor
        stored[name].CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, "outlier.onnx")

    words = ("--calibration", "first", "--batches", "second", "--max-drop", 8)
    print(run("quantize", "outlier.onnx", *words, "-o", "int8.onnx").output)
    kept = json.loads(find_model("int8.onnx").file.metadata["binfeed.keep_float"])
    assert down.name in kept
    assert len(kept) <= 3
