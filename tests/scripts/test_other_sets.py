"""Sets for other devices' tools: .npy files, int8, an input list, and modes that ais_bench accepts."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import binfeed
from binfeed.reports.pictures import sample_pictures
from binfeed.verdict.run_folder import read_run
from tests.support.sets import write


@pytest.fixture
def make(run):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (23, 12, 14, 3), np.uint8)):
        (path := Path(f"data/{'ab'[number % 2]}/{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)

    def call(out, *flags, ok=True):
        result = run("preprocess-images", "data", "-o", out, "--size", 8, "--batch-size", 2, *flags, ok=ok)
        return tensors(out) if ok else result.stderr

    return call


def tensors(folder):
    return np.concatenate([batch.data for batch in binfeed.open_batches(folder).read(5)])


def model(path, operator, scale=0.0187, zero_point=-14, stored=np.int8):
    """A model that only quantises its input, or only dequantises it."""
    types = [TensorProto.FLOAT, helper.np_dtype_to_tensor_dtype(np.dtype(stored))]
    ends = zip("xy", types if operator == "QuantizeLinear" else types[::-1], strict=True)
    x, y = (helper.make_tensor_value_info(name, kind, ["N", 3, 8, 8]) for name, kind in ends)
    weights = map(numpy_helper.from_array, (np.array(scale, "f4"), np.array(zero_point, stored)), "sz")
    graph = helper.make_graph([helper.make_node(operator, ["x", "s", "z"], ["y"])], "g", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


@pytest.mark.parametrize("tail", ["pad", "short"])
def test_npy_files_hold_the_raw_set_s_tensors(run, make, tail):
    raw = make("raw")
    assert np.array_equal(make("set", "--format", "npy", "--tail", tail), raw)
    assert np.array_equal(binfeed.open_batches("set")[3].data, raw[6:8])
    loaded = np.concatenate([np.load(f"set/test_{number}.npy") for number in range(12)])
    assert np.array_equal(loaded[:23], raw)
    assert len(loaded) == {"pad": 24, "short": 23}[tail]
    run("verify-dataset", "set")
    run("inspect-batches", "set")
    for size in (1, 5):
        assert "binfeed bench " in run("rebatch", "set", "-o", f"bs{size}", "--batch-size", size).stdout
        assert np.array_equal(tensors(f"bs{size}"), raw)
        assert np.array_equal(np.load(f"bs{size}/test_1.npy"), raw[size : 2 * size])


def test_a_damaged_npy_header_is_found(run, make):
    make("set", "--format", "npy")
    (path := Path("set/test_2.npy")).write_bytes(path.read_bytes().replace(b"<f4", b">f4"))
    with pytest.raises(binfeed.BinfeedError, match=r"test_2\.npy is damaged"):
        tensors("set")
    assert "test_2.npy" in run("verify-dataset", "set", ok=False).output
    assert "test_2.npy" in run("rebatch", "set", "-o", "new", "--batch-size", 4, ok=False).stderr


@pytest.mark.parametrize("path", ["--plain", "--tuned"])
def test_int8_is_what_quantize_linear_gives(make, path):
    session = onnxruntime.InferenceSession(model("q.onnx", "QuantizeLinear", 0.007))
    (expected,) = session.run(None, {"x": make("float")})
    assert (expected.min(), expected.max()) == (-128, 127)
    assert np.array_equal(make("set", "--quantize", "0.007,-14", path), expected)
    assert np.array_equal(make("set", "--quantize", "q.onnx"), expected)  # the same set, so no --overwrite


def test_an_int8_set_runs_only_on_a_model_of_its_scale(run, make):
    real = make("float")
    make("set", "--quantize", model("int8.onnx", "DequantizeLinear"))
    run("bench", "set", "--model", "int8.onnx", "--time-budget", 0, "-o", "run")
    np.testing.assert_allclose(read_run(Path("run")).outputs[2], real, atol=0.0187 / 2 + 1e-6)
    other = model("other.onnx", "DequantizeLinear", 0.02)
    assert "--quantize 0.02,-14" in run("bench", "set", "--model", other, "-o", "run", ok=False).stderr
    assert "--quantize other.onnx" in run("bench", "float", "--model", other, "-o", "run", ok=False).stderr
    assert "0.0187,-14" in run("inspect-batches", "set").stdout
    pictures = [sample_pictures(binfeed.open_batches(name), [0])[0].astype(int) for name in ("set", "float")]
    assert abs(pictures[0] - pictures[1]).max() <= 1


def test_int8_needs_one_scale_and_zero_point(make):
    assert "go together" in make("set", "--dtype", "int8", ok=False)
    assert "go together" in make("set", "--dtype", "float16", "--quantize", "1,0", ok=False)
    assert "not a scale" in make("set", "--quantize", "nan,0", ok=False)
    unsigned = model("uint8.onnx", "QuantizeLinear", zero_point=114, stored=np.uint8)
    assert "does not begin by quantising" in make("set", "--quantize", unsigned, ok=False)


def test_an_input_list_is_in_numeric_order_from_its_own_folder(make):
    for _ in range(2):
        make("out/set", "--input-list", "out/list.txt")
    assert Path("out/list.txt").read_text().split() == [f"set/test_{number}.bin" for number in range(12)]
    assert "inside" in make("new", "--input-list", "new/list.txt", ok=False)
    assert "misread" in make("a b", "--input-list", "list.txt", ok=False)
    Path("mine.txt").write_text("notes\n")
    assert "left alone" in make("new", "--input-list", "mine.txt", ok=False)


def test_only_its_owner_can_write_to_a_set():
    before = os.umask(0)
    try:
        Path("shared").mkdir()
        Path("shared/notes.txt").touch()
        for name in ("set", "shared"):
            write(Path(name))
    finally:
        os.umask(before)
    assert {str(path) for path in Path().rglob("*") if path.stat().st_mode & 0o022} == {
        "shared",
        "shared/notes.txt",
    }


def test_a_first_crop_is_the_same_on_the_tuned_path(make):
    flags = ("--crop-mode", "first", "--crop", 0.9, "--size", "8,6", "--dtype", "uint8", "--layout", "nhwc")
    expected = np.asarray(Image.open("data/a/0.png").crop((3, 1, 11, 11)).resize((6, 8)))
    for path in ("plain", "tuned"):
        assert np.array_equal(make(path, *flags, f"--{path}")[0], expected)
