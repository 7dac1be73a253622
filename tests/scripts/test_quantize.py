"""quantize, and --precision int8, as a user runs them."""

import json
from pathlib import Path

import pytest

from binfeed.evaluate.run_folder import read_run
from binfeed.models.kinds import find_model
from binfeed.models.onnx import MODEL_KEY, RECIPE_KEY, WEIGHTS_KEY, read_onnx_file
from binfeed.recipes.recipe import ImageRecipe
from binfeed.tasks.quantize import fewest_passing
from tests.support.residual_net import LAYERS, clear_samples, write_residual_net
from tests.support.sets import write_arrays

RECIPE = ImageRecipe(name="small", size=(8, 8))
METADATA = {RECIPE_KEY: json.dumps(RECIPE.to_json()), MODEL_KEY: "net", WEIGHTS_KEY: "0" * 64}
JUDGED = ("--batches", "val", "--max-drop", 5)


def write_set(name, data, labels, recipe=RECIPE):
    write_arrays(Path(name), data, labels, recipe=recipe.to_json(), batch_size=16)


@pytest.fixture
def quantize(run):
    write_residual_net("m.onnx", metadata=METADATA)
    write_set("train", *clear_samples("m.onnx", 40, seed=1))
    write_set("val", *clear_samples("m.onnx", 100, seed=2))
    return lambda *words, model="m.onnx", ok=True: run(
        "quantize", model, "--calibration", "train", "-o", "int8.onnx", *words, ok=ok
    )


@pytest.fixture
def bench(run):
    return lambda *words, ok=True: run("bench", *words, "--time-budget", 0, "--device", "cpu", ok=ok)


def test_the_file_keeps_its_recipe_and_origin_and_knows_its_samples(quantize, bench):
    assert "7 of 7 layers in INT8 for tensorrt, calibrated on 40 samples" in quantize().stdout
    ours, source = find_model("int8.onnx"), find_model("m.onnx")
    assert (ours.recipe, ours.origin()) == (RECIPE, source.origin())
    # The sets name their samples alike, and only the first three are the same.
    data, labels = clear_samples("m.onnx", 10, seed=2)
    data[:3] = clear_samples("m.onnx", 40, seed=1)[0][:3]
    write_set("mixed", data, labels)
    bench("mixed", "--model", "int8.onnx", "-o", "run")
    assert "calibrated on 3 of the 10 samples" in " ".join(read_run(Path("run")).run.warnings)


def test_an_outlier_channel_is_mended_on_the_calibration_samples(quantize):
    """tests/slow/check_int8.py mends ResNet-18 for the other target."""
    write_residual_net("m.onnx", outlier=200, metadata=METADATA)
    result = quantize("--target", "cpu", *JUDGED)
    assert "Kept in float (1):\n  a2\n" in result.stdout
    assert result.stderr.count("Running the INT8 model on val") == 1
    assert "calibrated on" not in result.stderr
    assert json.loads(Path("int8-verdict/comparison/comparison.json").read_text())["verdict"] == "PASS"
    assert read_run(Path("int8-verdict/deployed")).run.model.sha256 == find_model("int8.onnx").sha256

    quantize("--target", "cpu")  # another file, of which that verdict says nothing
    assert not Path("int8-verdict/comparison/comparison.json").exists()


def test_the_exit_code_is_the_verdicts_and_no_trial_is_drawn(quantize, monkeypatch):
    drawn = []
    monkeypatch.setattr("binfeed.reports.publish.save_figure", lambda _, path: drawn.append(path))
    result = quantize("--batches", "val", ok=False)
    assert (result.exit_code, "Kept in float" in result.stdout) == (3, False)
    assert "100 samples can hardly rule out" in result.stderr
    assert len(drawn) == 3  # the two runs that judge, and their comparison


def test_the_judging_samples_take_no_part_in_the_search(quantize):
    data, labels = clear_samples("m.onnx", 100, seed=2)
    write_set("loud", data * 50, labels)  # far beyond the calibrated ranges
    result = quantize("--batches", "loud", "--max-drop", 5, ok=False)
    assert (result.exit_code, "Kept in float" in result.stdout) == (1, False)


@pytest.mark.parametrize("needed", ["a", "c", "af", "bcg", "abcdefg"])
def test_the_search_finds_just_the_layers_that_are_needed(needed):
    assert fewest_passing(tuple("abcdefg"), lambda kept: set(needed) <= set(kept)) == tuple(needed)


def test_a_search_may_find_none():
    assert fewest_passing(tuple("abc"), lambda kept: False) is None
    assert fewest_passing((), lambda kept: False) is None


def test_refusals_write_nothing(quantize):
    data, labels = clear_samples("m.onnx", 4, seed=3)
    write_set("unlabelled", data, None)
    write_set("bgr", data, labels, ImageRecipe(name="other", size=(8, 8), channel_order="bgr"))
    write_set("small", data[:, :, :4].copy(), labels)
    for words, cause in {
        ("--max-drop", 1): "Give a labelled set as --batches",
        ("--batches", "unlabelled"): "unlabelled has no labels",
        ("--batches", "train", "--max-drop", 5): "shares 40 samples with train",
        ("--calibration", "bgr"): "channel order",
        ("--calibration", "small"): "shape",
        ("--calibration", "nowhere"): "does not exist",
        ("-o", "m.onnx"): "is not a model that binfeed quantised",
        ("-o", "train/int8.onnx"): "lies in the batch set",
        ("-o", "."): "ends in .onnx",
    }.items():
        assert cause in quantize(*words, ok=False).stderr
    assert not list(Path().glob("int8*"))
    quantize()
    assert "quantised already" in quantize("-o", "twice.onnx", model="int8.onnx", ok=False).stderr


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_bench_quantises_for_its_device_once(quantize, bench, backend, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(Path("cache").absolute()))
    words = ("--model", "m.onnx", "--backend", backend, "--precision", "int8", "--calibration", "train")
    assert "Quantising for cpu" in bench("val", *words, "-o", "run").stderr
    run = read_run(Path("run")).run
    assert (run.precision, run.results[0].top1, run.warnings) == ("int8", 1, [])
    assert "--precision int8 --calibration train" in run.command
    again = bench("train", *words, "-o", "run").stderr
    assert "Quantising" not in again
    assert "calibrated on 40 of the 40 samples" in again


@pytest.mark.gpu
def test_tensorrt_gets_the_file_for_a_gpu(quantize, run, gpu, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(Path("cache").absolute()))
    words = ("--precision", "int8", "--calibration", "train", "--keep-float", LAYERS[0], "--time-budget", 0)
    run("bench", "val", "--model", "m.onnx", "--backend", "tensorrt", *words, "-o", "run")
    [file] = Path("cache/models").glob("*.onnx")
    metadata = read_onnx_file(file).metadata
    assert (metadata["binfeed.int8_target"], metadata["binfeed.keep_float"]) == ("tensorrt", '["stem"]')
    stored = read_run(Path("run")).run
    assert ("int8" in stored.precision, stored.results[0].top1) == (True, 1)


def test_int8_and_its_calibration_set_go_together(quantize, bench):
    write_set(
        "bgr", *clear_samples("m.onnx", 4, 3), ImageRecipe(name="other", size=(8, 8), channel_order="bgr")
    )
    for words, cause in {
        ("--precision", "int8"): "needs --calibration",
        ("--calibration", "train"): "is for --precision int8",
        ("--precision", "int8", "--calibration", "bgr"): "channel order",
    }.items():
        assert cause in bench("val", "--model", "m.onnx", *words, ok=False).stderr
