"""--input: a picture's size, scale and mask reach the model, on each backend."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import binfeed
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Geometry
from binfeed.runtime.backends.further_inputs import FurtherInput
from binfeed.runtime.backends.onnxruntime import OnnxRuntimeSession
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import TensorSpec
from binfeed.verdict.run_folder import read_run
from tests.support.detectors import runner_of, running
from tests.support.engines import SAMPLE
from tests.support.images import save_picture
from tests.support.models import write_graph
from tests.support.sets import write_arrays

SIZES = [(16, 32), (32, 16), (40, 40), (16, 64), (64, 48)]  # height, width
KINDS = {"hw": "size", "wh": "size-wh", "ratio": "scale", "valid": "mask"}
FLAGS = [word for name, kind in KINDS.items() for word in ("--input", f"{name}={kind}")]
LETTERBOX = ["--recipe", "resnet50", "--crop-mode", "letterbox", "--size", 8]
RECIPE = {"recipe": "resnet50", "crop_mode": "letterbox", "size": 8, "time_budget": 0}


def expected():
    """What `write_echo`'s model gives for each picture."""
    rows = []
    for height, width in SIZES:
        scale = 8 / max(height, width)
        margins = [(round(4 - side * scale / 2),) * 2 for side in (height, width)]
        mask = np.pad(np.ones((round(height * scale), round(width * scale))), margins)
        rows.append([height, width, width, height, scale, scale, *mask.ravel()])
    return np.float32(rows)


def write_echo(path="echo.onnx", batch="batch", names=tuple(KINDS)):
    """It gives its further inputs in a row, and the batch is not its first input."""
    further = {
        "hw": ("int32", [batch, 2]),
        "wh": ("int64", [batch, 2]),
        "ratio": ("float32", [batch, 2]),
        "valid": ("bool", [batch, "height", "width"]),
    }
    nodes = [helper.make_node("Flatten", ["images"], ["pixels"])]
    for name in names:
        nodes.append(helper.make_node("Cast", [name], [f"{name}.float"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Flatten", [f"{name}.float"], [f"{name}.flat"]))
    nodes.append(helper.make_node("Concat", [f"{name}.flat" for name in names], ["echo"], axis=1))
    inputs = {name: further[name] for name in names} | {"images": ("float32", [batch, *SAMPLE])}
    outputs = {"echo": ("float32", [batch, "values"]), "pixels": ("float32", [batch, 192])}
    return write_graph(path, nodes, inputs=inputs, outputs=outputs)


def echo(batch, hw, wh, *, ratio, valid=None):
    return np.concatenate([each.reshape(len(batch), -1) for each in (hw, wh, ratio, valid)], 1, dtype="f4")


class Echo(torch.nn.Module):
    def forward(self, batch, hw, wh, ratio, valid=None):
        return torch.cat([each.flatten(1).float() for each in (hw, wh, ratio, valid)], 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("further")
    for index, (height, width) in enumerate(SIZES):
        save_picture(folder / f"photos/{index}.png", width, height, index)
    run("preprocess-images", folder / "photos", "-o", folder / "set", *LETTERBOX, "--batch-size", 3)
    return folder


def assert_echoed(run_folder, batch_size):
    np.testing.assert_allclose(read_run(Path(run_folder)).outputs[batch_size], expected(), rtol=1e-3)


@pytest.mark.parametrize("batch", ["batch", 2])
@pytest.mark.parametrize(
    "flags", ["onnxruntime", "onnxruntime --precision fp16", "onnxruntime --device cuda", "openvino"]
)
def test_a_file_is_fed_in_its_own_types(run, folder, request, flags, batch):
    if "cuda" in flags:
        request.getfixturevalue("fake_cuda")
    words = ["--model", write_echo(batch=batch), "--batch-size", 2, "--time-budget", 0, "-o", "run"]
    run("bench", folder / "set", *words, *FLAGS, "--backend", *flags.split())
    assert_echoed("run", 2)
    assert " ".join(FLAGS) in read_run(Path("run")).run.command


def test_an_engine_is_built_and_fed(gpu, run, folder):
    said = run(
        "build-engine", write_echo(), "-o", "m.engine", "--batch-size", "2,4", *FLAGS, *gpu.flags
    ).stdout
    words = shlex.split(said.partition("Next: binfeed bench SET")[2])
    said = run("bench", folder / "set", *words, "--time-budget", 0, "-o", "run").stdout
    assert_echoed("run", 2)
    assert_echoed("run", 4)
    assert "--shapes=images:4x3x8x8,hw:4x2,wh:4x2,ratio:4x2,valid:4x8x8 " in said


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "model", [Echo(), echo, lambda batch, **inputs: echo(batch, **inputs)], ids=["module", "function", "open"]
)
def test_a_module_or_function_gets_keywords(folder, model, stream):
    binfeed.bench(folder / "photos", model, input=KINDS, batch_size=2, stream=stream, out="run", **RECIPE)
    assert_echoed("run", 2)


def test_a_module_gets_them_on_a_gpu_behind_its_normalisation(cuda, folder):
    options = {"backend": "torch", "device": "cuda", "precision": "fp16", "dtype": "uint8", "batch_size": 2}
    binfeed.bench(folder / "photos", Echo(), input=KINDS, out="run", **options, **RECIPE)
    assert_echoed("run", 2)


@pytest.mark.parametrize("scenario", ["single-stream", "multi-stream"])
def test_timed_batches_have_their_own_pictures_values(folder, monkeypatch, scenario):
    tensors = np.concatenate([batch.data for batch in binfeed.open_batches(folder / "set")])
    sizes = {tensor.tobytes(): list(size) for tensor, size in zip(tensors, SIZES, strict=True)}
    real_run, matches = OnnxRuntimeSession.run, []

    def watched(session, inputs):
        matches.append([sizes[each.tobytes()] for each in inputs["images"]] == inputs["hw"].tolist())
        return real_run(session, inputs)

    monkeypatch.setattr(OnnxRuntimeSession, "run", watched)
    binfeed.bench(folder / "set", write_echo(), input=KINDS, scenario=scenario, time_budget=0)
    assert len(matches) > 64
    assert all(matches)


def test_the_reference_gets_those_that_it_has(folder):
    port, reference = write_echo(), write_echo("reference.onnx", names=["wh"])
    binfeed.validate(
        folder / "set", port, reference=reference, input=KINDS, output_name="pixels", time_budget=0
    )
    command = read_run(Path("out/validate/reference")).run.command
    assert "--input wh=size-wh" in command
    assert command.count("--input") == 1


def test_the_runner_says_which_kinds_are_fed(folder):
    batch_set, model = binfeed.open_batches(folder / "set"), find_model(write_echo(names=["valid"]))
    runner = runner_of(model, batch_set, "onnxruntime", 2, inputs=FLAGS[1::2], optional_inputs=True)
    assert not runner.input_kinds
    with running(runner, batch_set):
        assert set(runner.input_kinds) == {"mask"}


WIDE = Geometry(100, 200, top=2, left=0, box_height=4, box_width=8)


def values(kind, dtype, shape, pictures=(WIDE,), sample_shape=SAMPLE):
    further = FurtherInput(TensorSpec("x", np.dtype(dtype), shape), kind)
    return further.values(pictures, (len(pictures), *sample_shape))


@pytest.mark.parametrize(
    ("kind", "shape", "wanted"),
    [
        ("size", (2,), [100, 200]),
        ("size-wh", (None,), [200, 100]),
        ("size", (1, 1, 2), [[[100, 200]]]),
        ("scale", (None,), [0.04]),
        ("scale", (None, 1), [[0.04]]),
        ("scale", (), 0.04),
        ("mask", (None, 1, 4, 2), [[[[0, 0], [1, 1], [1, 1], [0, 0]]]]),
    ],
)
def test_the_shape_is_the_models_own(kind, shape, wanted):
    np.testing.assert_array_equal(values(kind, "float64", shape), np.array(wanted, "float64"), strict=True)


def test_a_mask_has_the_tensors_size_in_either_layout_and_a_scale_is_y_then_x():
    for sample_shape in ((3, 8, 12), (8, 12, 3)):
        [mask] = values("mask", "int64", (None,) * 3, sample_shape=sample_shape)
        assert (mask.shape, mask.sum(), mask[2:6, :8].all()) == ((8, 12), 32, True)
    assert values("scale", "float64", (None, 2), [WIDE._replace(box_height=8)]).tolist() == [[0.08, 0.04]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("size", "int64", (None, 3)), r"is to get the size, but int64\[N,3\] has no place for it"),
        (("mask", "int64", (None, 2, 2, 2)), "has no place for it"),
        (("scale", "int64", (None, 2)), "cannot hold its values"),
        (("size", "int8", (None, 2)), "cannot hold its values"),
        (("size", "int64", (1, 2), [WIDE] * 2), "for one picture. Pass --batch-size 1"),
        (("scale", "float32", (None,), [WIDE._replace(box_height=8)]), "a picture is stretched"),
    ],
)
def test_an_input_that_cannot_hold_its_kind(given, message):
    with pytest.raises(BinfeedError, match=message):
        values(*given)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "bench SET --model m.onnx",
            "has 2 inputs (hw, images), and a batch set feeds one input. If the rest",
        ),
        ("bench SET --model m.onnx --backend openvino", "pass --input hw=KIND, where KIND is one of size,"),
        ("build-engine m.onnx -o m.engine", "pass --input hw=KIND"),
        ("bench SET --model m.onnx --input wh=size", "has no input 'wh'. Name one of its own: hw, images"),
        ("bench SET --model m.onnx --input hw=area", "'hw=area' is not NAME=KIND"),
        ("bench SET --model m.onnx --input hw=size --input hw=scale", "two kinds"),
        ("bench SET --model m.onnx --input hw=size --input images=mask", "no input left for the batch"),
        ("bench arrays --model m.onnx --input hw=size", "does not record its pictures' sizes"),
        (
            "bench SET --model m.onnx --input hw=size --precision int8 --calibration SET",
            "calibration feeds one",
        ),
        ("quantize m.onnx --calibration SET --target cpu -o q.onnx", "calibration feeds one"),
        ("compare-layers m.onnx --batches SET --precision fp16", "compare-layers feeds one"),
        ("bench SET --model net.py:Net --backend torch", "takes hw beside the batch"),
        ("bench SET --model net.py:Net --input hw=size --backend onnxruntime", "pass --backend torch"),
        ("export-model net.py:Net --recipe resnet50 -o n.onnx", "--backend torch --input hw=KIND"),
    ],
)
def test_refusals(run, folder, words, message):
    write_echo("m.onnx", names=["hw"])
    write_arrays(Path("arrays"), np.ones((2, *SAMPLE), np.float32))
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n def forward(self, x, hw): return x"
    )
    assert message in run(*words.replace("SET", str(folder / "set")).split(), ok=False).stderr
