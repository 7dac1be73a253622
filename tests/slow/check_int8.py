"""quantize at full size: real weights on real photos, and ResNet-18 with an outlier channel.

Needs BINFEED_TEST_DATA and the Hugging Face Hub. Run: pytest -s tests/slow/check_int8.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from binfeed.runtime.models.kinds import find_model
from binfeed.verdict.run_folder import read_run
from tests.support.quantised import tensorrt_faults
from tests.support.resnet18 import MODEL

QUICKLY = ("--backend", "onnxruntime", "--device", "cpu", "--batch-size", 1, "--time-budget", 0)


@pytest.fixture(scope="module")
def halves(run, photos, tmp_path_factory):
    """A folder with the sets `first` and `second`, of alternate classes, and `float`, a run on the second."""
    folder = tmp_path_factory.mktemp("halves")
    classes = sorted(photos.iterdir())
    for name, half in (("first", classes[::2]), ("second", classes[1::2])):
        for each in half:
            shutil.copytree(each, folder / f"{name}-photos" / each.name)
        run("preprocess-images", folder / f"{name}-photos", "-o", folder / name, "--recipe", "resnet18")
    run("bench", folder / "second", "--model", MODEL, *QUICKLY, "-o", folder / "float")
    return folder


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_at_most_6_percent_of_the_predictions_change(run, halves, target):
    run("quantize", MODEL, "--calibration", halves / "first", "--target", target, "-o", "int8.onnx")
    run("bench", halves / "second", "--model", "int8.onnx", *QUICKLY, "-o", "int8")
    before, after = (read_run(folder).outputs[1].argmax(1) for folder in (halves / "float", Path("int8")))
    print(f"{target}: {(before != after).sum()} of {len(before)} changed")
    assert (before != after).mean() <= 0.06
    assert target == "cpu" or tensorrt_faults(onnx.load("int8.onnx")) == []


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
@pytest.mark.parametrize(
    ("model", "collapses"),
    [
        ("timm:resnet18.a1_in1k", False),
        ("timm:resnet50.a1_in1k", False),
        ("hf:facebook/dinov2-small", False),
        ("timm:mobilenetv2_100.ra_in1k", False),
        ("timm:convnext_tiny.fb_in1k", True),
        ("timm:mobilenetv3_large_100.ra_in1k", True),
        ("timm:efficientnet_b0.ra_in1k", True),
        ("timm:mobilenetv3_small_100.lamb_in1k", True),
    ],
)
def test_only_a_collapse_is_refused(run, halves, model, collapses, target):
    run("preprocess-images", halves / "first-photos", "-o", "set", "--recipe", model)
    words = ("--calibration", "set", "--target", target, "-o", "int8.onnx")
    result = run("quantize", model.removeprefix("timm:"), *words, ok=not collapses)
    print(result.output)
    assert ("has collapsed" in result.stderr, Path("int8.onnx").exists()) == (collapses, not collapses)


def test_an_outlier_channel_fails_and_is_mended_with_at_most_3_layers(run, halves):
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

    quantize = ("quantize", "outlier.onnx", "--calibration", halves / "first", "-o", "int8.onnx")
    assert "has collapsed" in run(*quantize, ok=False).stderr
    run(*quantize, "--accept", "collapse")
    run("bench", halves / "second", "--model", "int8.onnx", *QUICKLY, "-o", "plain")
    plain = run("compare", halves / "float", "plain", "--max-drop", 8, ok=False)
    mended = run(*quantize, "--batches", halves / "second", "--max-drop", 8)
    print(plain.output, mended.output)
    assert plain.exit_code == 1
    assert "FAIL" in plain.stdout
    kept = json.loads(find_model("int8.onnx").file.metadata["binfeed.keep_float"])
    assert down.name in kept
    assert len(kept) <= 3
