"""Models that take pixels, and the uint8 sets that go with them."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch

from binfeed.batches.reader import open_batches
from binfeed.recipes.catalog import BY_NAME
from binfeed.recipes.tensor import TensorFormat
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.onnx import read_onnx_file
from binfeed.runtime.models.torch_module import OnPixels
from binfeed.verdict.run_folder import read_run
from tests.support.fake_gpu import builder
from tests.support.images import class_folders
from tests.support.resnet18 import BATCH_SIZE, MODEL

NAME = "test_vit.r160_in1k"  # it asks for its batch size, which the exporter reads off the input
QUICK = ("--time-budget", 0)


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """A tiny model's weights, and a set and an export of each type."""
    folder = tmp_path_factory.mktemp("uint8")
    torch.manual_seed(0)
    torch.save(timm.create_model(NAME).state_dict(), folder / "w.pth")
    class_folders(folder / "photos", {"n01440764": 3})
    for dtype in ("float32", "uint8"):
        preprocess(run, folder, folder / dtype, "--dtype", dtype)
        weights = ("--checkpoint", folder / "w.pth")
        run("export-model", NAME, *weights, "--input", dtype, "-o", folder / f"{dtype}.onnx")
    return folder


def preprocess(run, made, out, *flags):
    run(
        "preprocess-images", made / "photos", "-o", out, "--recipe", f"timm:{NAME}", "--batch-size", 2, *flags
    )


def outputs(run, source, model, *flags):
    run("bench", source, "--model", model, "-o", "run", "--batch-size", 2, *QUICK, *flags)
    return np.array(read_run(Path("run")).outputs[2])


@pytest.mark.slow
def test_the_suggested_command_gives_float32_s_very_outputs_on_real_photos(run, photos, resnet18):
    flags = ("--recipe", "resnet18", "--batch-size", BATCH_SIZE, "--dtype", "uint8")
    suggested = run("preprocess-images", photos, "-o", "set", *flags).stdout.partition("Next: binfeed ")[2]
    assert MODEL in suggested
    run(*shlex.split(suggested), "--device", "cpu", "-o", "run", *QUICK)
    ours, theirs = read_run(Path("run")), read_run(resnet18.run)
    np.testing.assert_array_equal(ours.outputs[BATCH_SIZE], theirs.outputs[BATCH_SIZE])
    assert Path("set/test_0.bin").stat().st_size * 4 == (resnet18.batches / "test_0.bin").stat().st_size
    assert "PASS" in run("compare", resnet18.run, "run", "--max-drop", 5).stdout


@pytest.mark.parametrize("recipe", ["resnet18", "mlperf-resnet50", "cifar10"])
def test_every_grey_level_becomes_the_float32_set_s_value(recipe):
    levels = torch.arange(256, dtype=torch.uint8).expand(1, 3, 1, 256)
    normalised = OnPixels(torch.nn.Identity(), BY_NAME[recipe])(levels)
    assert normalised.numpy().tobytes() == TensorFormat(BY_NAME[recipe]).table.tobytes()


def test_a_timm_name_takes_either_set_in_pytorch(run, made):
    flags = ("--checkpoint", made / "w.pth", "--backend", "torch", "--device", "cpu")
    np.testing.assert_array_equal(*(outputs(run, made / each, NAME, *flags) for each in ("uint8", "float32")))


@pytest.mark.parametrize("half", [False, True])
def test_only_a_cast_to_floats_reads_the_pixels_as_tensorrt_demands(made, half):
    path = made / "uint8.onnx"
    proto = onnx.load(cached_fp16(read_onnx_file(path)).path if half else path)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert "Shape" in {node.op_type for node in proto.graph.node}
    [reader] = [node for node in proto.graph.node if "input" in node.input]
    assert reader.op_type == "Cast"
    assert reader.attribute[0].i in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_float16_and_engines_keep_the_input(run, made, gpu):
    expected = outputs(run, made / "float32", made / "float32.onnx", "--device", "cpu")
    run("build-engine", made / "uint8.onnx", "-o", "m.engine", "--batch-size", 2, *gpu.flags)
    for model, *flags in (
        ("m.engine", *gpu.flags),
        (made / "uint8.onnx", "--precision", "fp16", *gpu.flags),
        (made / "uint8.onnx", "--precision", "fp16", "--device", "cpu"),
    ):
        actual = outputs(run, made / "uint8", model, *flags)
        np.testing.assert_allclose(actual, expected, atol=0.01 * abs(expected).max())
    refusal = run("bench", made / "float32", "--model", "m.engine", *gpu.flags, ok=False).stderr
    assert "--input float32 and build its engine again" in refusal


def test_a_folder_gets_a_set_of_each_type(run, made):
    each = [outputs(run, made / "photos", made / f"{dtype}.onnx") for dtype in ("float32", "uint8")]
    np.testing.assert_array_equal(*each)
    assert [open_batches(path).dtype for path in sorted(Path("out/batches").iterdir())] == [
        "float32",
        "uint8",
    ]


@pytest.mark.parametrize(("held", "taken"), [("uint8", "float32"), ("float32", "uint8")])
def test_a_mix_up_is_refused_before_anything_is_built(run, made, one_fake_gpu, held, taken):
    words = ("bench", made / held, "--model", made / f"{taken}.onnx", "--allow-mismatch")
    message = run(*words, ok=False).stderr
    assert f"the set has {held}[N,3,160,160], and the model expects {taken}[N,3,160,160]" in message
    assert f"with --dtype {taken}, or export the model with --input {held}." in message
    assert "Building" not in message
    assert not builder.workshop.builds


@pytest.mark.parametrize(("held", "taken"), [("uint8", "float32"), ("float32", "uint8")])
def test_validate_converts_and_its_command_repeats_that(run, made, held, taken):
    model = ("--model", made / f"{taken}.onnx", "--checkpoint", made / "w.pth")
    run("validate", made / held, *model, "--max-error", 0.001, *QUICK)
    port = read_run(Path("out/validate/deployed"))
    run(*shlex.split(port.run.command)[1:], "-o", "again")
    for found in (port.outputs[2], read_run(Path("again")).outputs[2]):
        np.testing.assert_array_equal(found, outputs(run, made / taken, made / f"{taken}.onnx"))


def test_calibration_samples_are_known_in_another_form(run, made):
    run(
        "quantize",
        made / "float32.onnx",
        "--calibration",
        made / "float32",
        "--target",
        "cpu",
        "--method",
        "percentile",
        "--accept",
        "collapse",
        "-o",
        "int8.onnx",
    )
    outputs(run, made / "uint8", "int8.onnx", "--convert")
    assert read_run(Path("run")).run.calibrated_samples == 3


def test_a_mean_that_the_model_does_not_apply_is_noted(run, made):
    expected = outputs(run, made / "uint8", made / "uint8.onnx")
    assert not any("plain pixels" in note for note in read_run(Path("run")).run.notes)
    preprocess(run, made, "other", "--dtype", "uint8", "--mean", "0.1,0.2,0.3")
    np.testing.assert_array_equal(outputs(run, "other", made / "uint8.onnx"), expected)
    [note] = [note for note in read_run(Path("run")).run.notes if "plain pixels" in note]
    assert note.index("0.1,0.2,0.3") < note.index("its own --scale 255 --mean 0.5,0.5,0.5")


def test_bgr_pixels_are_refused(run, made):
    preprocess(run, made, "bgr", "--dtype", "uint8", "--channel-order", "bgr")
    assert "the set has BGR" in run("bench", "bgr", "--model", made / "uint8.onnx", ok=False).stderr


@pytest.mark.parametrize("source", ["photos", "uint8"])
def test_validate_runs_both_sides_on_pixels(run, made, source):
    model = ("--model", made / "uint8.onnx", "--checkpoint", made / "w.pth")
    assert "PASS" in run("validate", made / source, *model, "--max-error", 0.001, *QUICK).stdout
    for side in ("reference", "deployed"):
        assert read_run(Path("out/validate", side)).run.batch_set.recipe["dtype"] == "uint8"


def test_a_config_is_refused(run):
    Path("c.py").touch()
    result = run("export-model", "c.py", "--untrained", "--input", "uint8", "-o", "m.onnx", ok=False)
    assert (result.exit_code, "--input uint8 is for models with a recipe" in result.stderr) == (2, True)
