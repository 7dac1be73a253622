"""quantize, and --precision int8, as a user runs them."""

import json
import os
import re
import shlex
from pathlib import Path

import onnx
import pytest

from binfeed.commands.mending import fewest_passing
from binfeed.core.locks import locked
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.int8 import percentile
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import MODEL_KEY, RECIPE_KEY, UNTRAINED_KEY, WEIGHTS_KEY, read_onnx_file
from binfeed.verdict.run_folder import read_run
from tests.support.residual_net import LAYERS, clear_samples, write_residual_net
from tests.support.runs import figure_of
from tests.support.sets import snapshot, write_arrays

RECIPE = ImageRecipe(name="small", size=(8, 8))
METADATA = {RECIPE_KEY: json.dumps(RECIPE.to_json()), MODEL_KEY: "net", WEIGHTS_KEY: "0" * 64}
JUDGED = ("--batches", "val", "--max-drop", 5)


def write_set(name, data, labels, recipe=RECIPE):
    write_arrays(Path(name), data, labels, recipe=recipe.to_json(), batch_size=16)


def last_command(result):
    return shlex.split(result.stdout.rpartition("binfeed ")[2])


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
    run = read_run(Path("run")).run
    assert (run.calibrated_samples, figure_of(run.results[0])) == (3, None)


def test_an_outlier_channel_is_mended_on_the_calibration_samples(quantize):
    """tests/slow/check_int8.py mends ResNet-18 for the other target."""
    write_residual_net("m.onnx", outlier=200, metadata=METADATA)
    result = quantize("--target", "cpu", *JUDGED)
    assert "Kept in float (1):\n  a2\n" in result.stdout
    assert result.stderr.count("Running the INT8 model on val") == 1
    assert "and 0 of 40 predictions change" in result.stdout
    assert "calibration-overlap" not in result.output
    assert json.loads(Path("int8-verdict/comparison/comparison.json").read_text())["verdict"] == "PASS"
    assert read_run(Path("int8-verdict/deployed")).run.model.sha256 == find_model("int8.onnx").sha256

    assert not [name for name, content in snapshot(Path("int8-verdict")).items() if b".binfeed-" in content]

    quantize("--target", "cpu", "--keep-float", "a2")  # another file, of which that verdict says nothing
    assert not Path("int8-verdict/comparison/comparison.json").exists()


def test_mending_needs_no_option(quantize):
    write_residual_net("m.onnx", outlier=1000, metadata=METADATA)
    printed = quantize("--target", "cpu").stdout
    assert "Kept in float (1):\n  a2\n" in printed
    assert re.search(r"The method is \w+\. On 10 held-out samples, [\d.]+% of the probability moves", printed)
    assert "65% of the multiplications are in INT8" in printed
    assert "On ONNX Runtime with this CPU it has" in printed


def test_a_method_may_be_named(quantize):
    result = quantize("--method", "nncf")
    assert ("The method is nncf" in result.stdout, "percentile" in result.output) == (True, False)
    assert "TensorRT cannot run it" in quantize("--method", "dynamic", ok=False).stderr


@pytest.mark.parametrize("gate", [("--min-agreement", 90), ("--max-error", 0.5), ("--min-cosine", 0.9)])
def test_any_gate_guides_the_search(quantize, gate):
    write_residual_net("m.onnx", outlier=200, metadata=METADATA)
    write_set("unlabelled", clear_samples("m.onnx", 100, seed=2)[0], None)
    assert "\n  a2\n" in quantize("--batches", "unlabelled", *gate).stdout


def test_a_layer_that_cannot_run_stays_in_float(quantize, monkeypatch):
    def spoilt(model, histograms, keep_float, **options):
        model = sound(model, histograms, keep_float, **options)
        if "b1" not in keep_float:
            next(node for node in model.graph.node if node.name == "b1").input[1] = "nothing"
        return model

    sound = percentile.quantised
    monkeypatch.setattr(percentile, "quantised", spoilt)
    assert "Kept in float (1):\n  b1\n" in quantize("--method", "percentile").stdout


def test_a_collapse_replaces_nothing_and_each_way_out_works(quantize, run, bench):
    quantize(*JUDGED)
    write_residual_net("m.onnx", outlier=1000, metadata=METADATA)
    only_the_outlier = [word for name in LAYERS if name != "a2" for word in ("--keep-float", name)]
    before = snapshot(Path())
    refused = quantize(*only_the_outlier, ok=False)
    assert (refused.exit_code, snapshot(Path())) == (1, before)
    assert "has collapsed: on 10 calibration samples, the output head.out differs" in refused.stderr

    quantize(*only_the_outlier, "--accept", "collapse")
    bench("val", "--model", "int8.onnx", "-o", "run")
    [caveat] = read_run(Path("run")).run.caveats
    assert (caveat.name, caveat.text in refused.stderr) == ("collapse", True)
    assert "its only layer in INT8" in run("compare-layers", "m.onnx", "int8.onnx", "--batches", "val").stdout


def test_an_untrained_model_has_nothing_to_collapse(quantize):
    write_residual_net("m.onnx", outlier=1000, metadata=METADATA | {UNTRAINED_KEY: "true"})
    assert "7 of 7 layers in INT8" in quantize().stdout


def test_unlabelled_calibration_samples_guide_the_search(quantize):
    write_residual_net("m.onnx", outlier=200, metadata=METADATA)
    write_set("unlabelled", clear_samples("m.onnx", 40, seed=1)[0], None)
    result = quantize("--calibration", "unlabelled", *JUDGED)
    assert "Kept in float (1):\n  a2\n" in result.stdout


def test_each_way_out_of_a_verdict_on_two_outputs_works(quantize, run):
    model = onnx.load("m.onnx")
    model.graph.output.append(onnx.helper.make_tensor_value_info("rows.out", 1, ["batch", 128]))
    onnx.save(model, "m.onnx")
    result = quantize(*JUDGED, ok=False)
    assert (result.exit_code, "with --output-name" in result.stdout) == (3, True)
    run(*last_command(result), "--max-error", 0.5)
    quantize(*JUDGED, "--output-name", "head.out")


def test_an_allowed_mismatch_is_recorded_and_stays_in_all_advice(quantize, run):
    bgr = RECIPE.with_changes({"channel_order": "bgr"})
    write_set("bgr", *clear_samples("m.onnx", 20, seed=1), bgr)
    write_set("SET", *clear_samples("m.onnx", 20, seed=2), bgr)
    result = quantize("--calibration", "bgr", "--allow-mismatch")
    run(*last_command(result), "--time-budget", 0, "-o", "run")
    assert [caveat.name for caveat in read_run(Path("run")).run.caveats] == ["mismatch"]
    advice = last_command(run("compare-layers", "m.onnx", "int8.onnx", "--batches", "val"))
    assert "--accept" not in advice
    run(*advice)


def test_the_verdict_folder_is_quantizes_alone(quantize, bench):
    bench("val", "--model", "m.onnx", "-o", "int8-verdict/deployed")
    before = snapshot(Path())
    assert "a run that bench made" in quantize(*JUDGED, ok=False).stderr
    assert snapshot(Path()) == before
    for _ in range(2):
        quantize(*JUDGED, "-o", "other.onnx")
    refused = bench("val", "--model", "m.onnx", "-o", "other-verdict/deployed", ok=False)
    assert "a run that quantize made" in refused.stderr


def test_the_search_mends_a_collapse_that_a_loose_gate_would_pass(quantize):
    write_residual_net("m.onnx", outlier=1000, metadata=METADATA)
    assert "Kept in float (1):\n  a2\n" in quantize("--batches", "val", "--max-drop", 99).stdout


@pytest.mark.parametrize("words", [("--accept", "collapse"), JUDGED])
def test_a_file_that_cannot_run_is_never_published(quantize, monkeypatch, words):
    def spoilt(*arguments, **options):
        model = sound(*arguments, **options)
        next(node for node in model.graph.node if node.name == "b1").input[0] = "nothing"
        return model

    quantize()
    before, sound = Path("int8.onnx").read_bytes(), percentile.quantised
    monkeypatch.setattr(percentile, "quantised", spoilt)
    assert (
        "net in INT8 for tensorrt does not run" in quantize(*words, "--method", "percentile", ok=False).stderr
    )
    assert Path("int8.onnx").read_bytes() == before


def test_the_file_and_its_verdict_are_held(quantize, monkeypatch):
    def meanwhile(*arguments):
        monkeypatch.setattr(percentile, "collect_histograms", collect)
        assert "Another run is writing to int8.onnx" in quantize(ok=False).stderr
        Path("int8.onnx").write_text("mine")
        return collect(*arguments)

    collect = percentile.collect_histograms
    monkeypatch.setattr(percentile, "collect_histograms", meanwhile)
    assert "is left alone" in quantize(ok=False).stderr
    assert Path("int8.onnx").read_text() == "mine"
    assert not list(Path().glob(".int8*"))

    folder = Path("other-verdict")
    folder.mkdir()
    with locked(folder, folder, os.O_RDONLY):
        assert "writing to other-verdict" in quantize("-o", "other.onnx", *JUDGED, ok=False).stderr


def test_no_input_is_written_over_or_into(quantize):
    write_residual_net("marked.onnx", metadata={"binfeed.int8_target": "cpu"})  # as a converter may leave it
    Path("link.onnx").symlink_to("marked.onnx")
    write_set("x-verdict", *clear_samples("m.onnx", 4, seed=3))
    before = snapshot(Path())
    assert "a file of the model itself" in quantize("-o", "link.onnx", model="marked.onnx", ok=False).stderr
    assert "lies in the batch set" in quantize("-o", "x.onnx", "--batches", "x-verdict", ok=False).stderr
    assert snapshot(Path()) == before


def test_the_file_records_a_recipe_that_flags_changed(quantize):
    bgr = RECIPE.with_changes({"channel_order": "bgr"})
    for name, count, seed in (("few", 20, 1), ("many", 100, 2)):
        write_set(name, *clear_samples("m.onnx", count, seed), bgr)
    quantize("--calibration", "few", "--batches", "many", "--max-drop", 5, "--channel-order", "bgr")
    assert find_model("int8.onnx").recipe == bgr


def test_mxnets_batch_norm_in_opset_7(quantize):
    model = onnx.load("m.onnx")
    model.opset_import[0].version = 7
    norm = ["head.out", *["head.b"] * 4]
    model.graph.node.append(onnx.helper.make_node("BatchNormalization", norm, ["normed"], spatial=0))
    onnx.save(model, "m.onnx")
    assert "7 of 7 layers in INT8" in quantize().stdout


def test_the_exit_code_is_the_verdicts(quantize):
    result = quantize("--batches", "val", ok=False)
    assert (result.exit_code, "Kept in float" in result.stdout) == (3, False)
    assert "100 samples can hardly rule out" in result.stderr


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
        ("--max-drop", 1): "Give another set as --batches",
        ("--output-name", "head.out"): "Give another set as --batches",
        ("--batches", "unlabelled"): "nothing says how far the outputs may differ",
        ("--batches", "unlabelled", "--max-drop", 5): "the samples have no labels",
        ("--batches", "val", "--min-psnr", 40): "not known to be pictures",
        ("--batches", "train", "--max-drop", 5): "shares 40 samples with train",
        ("--calibration", "bgr"): "channel order",
        ("--calibration", "small"): "shape",
        ("--calibration", "nowhere"): "does not exist",
        ("-o", "m.onnx"): "is not a model that binfeed quantised",
        ("-o", "train/int8.onnx"): "lies in the batch set",
        ("-o", "."): "ends in .onnx",
    }.items():
        refused = quantize(*words, ok=False).stderr
        assert (cause in refused, "By percentile" in refused) == (True, False)
    assert not Path("int8.onnx").exists()
    quantize()
    assert "quantised already" in quantize("-o", "twice.onnx", model="int8.onnx", ok=False).stderr


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_bench_quantises_for_its_device_once(quantize, bench, backend, monkeypatch):
    # On two threads, OpenVINO 2026.5 gives this net of 8 channels other INT8 outputs from call to call.
    monkeypatch.setattr("binfeed.runtime.backends.session.usable_cores", lambda: 1)
    monkeypatch.setenv("BINFEED_CACHE", str(Path("cache").absolute()))
    words = ("--model", "m.onnx", "--backend", backend, "--precision", "int8", "--calibration", "train")
    assert "Quantising for cpu" in bench("val", *words, "-o", "run").stderr
    run = read_run(Path("run")).run
    assert (run.precision, figure_of(run.results[0]), run.warnings) == ("int8", 1, [])
    assert "--precision int8 --calibration train" in run.command
    again = bench("train", *words, "-o", "run").stderr
    assert "Quantising" not in again
    assert "calibrated on 40 of the 40 samples" in again


def test_bench_measures_a_collapse(quantize, bench, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(Path("cache").absolute()))
    write_residual_net("m.onnx", outlier=1000, metadata=METADATA)
    bench("val", "--model", "m.onnx", "--precision", "int8", "--calibration", "train", "-o", "run")
    assert figure_of(read_run(Path("run")).run.results[0]) < 0.8


@pytest.mark.gpu
def test_tensorrt_gets_the_file_for_a_gpu(quantize, run, gpu, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(Path("cache").absolute()))
    words = ("--precision", "int8", "--calibration", "train", "--keep-float", LAYERS[0], "--time-budget", 0)
    run("bench", "val", "--model", "m.onnx", "--backend", "tensorrt", *words, "-o", "run")
    [file] = Path("cache/models").glob("*.onnx")
    metadata = read_onnx_file(file).metadata
    assert (metadata["binfeed.int8_target"], metadata["binfeed.keep_float"]) == ("tensorrt", '["stem"]')
    stored = read_run(Path("run")).run
    assert ("int8" in stored.precision, figure_of(stored.results[0])) == (True, 1)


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
