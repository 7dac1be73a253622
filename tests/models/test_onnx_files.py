import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import CLASSES_KEY, RECIPE_KEY, TASK_KEY
from tests.backends.test_openvino import write_ir
from tests.support.models import classifier_logits, write_classifier, write_graph

ROWS = ("float32", ["batch", 4])


def opened(path, backend="onnxruntime"):
    return open_session(find_model(str(path)), backend=backend, device="cpu")


def with_external_data(path):
    onnx.save(onnx.load(write_classifier(path)), path, save_as_external_data=True, location="weights.data")
    return path.with_name("weights.data")


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_a_file_without_metadata_runs(dtype, monkeypatch):
    monkeypatch.setattr("binfeed.runtime.backends.session.usable_cores", lambda: 3)
    path = write_classifier(Path("my modèle.onnx"), dtype=dtype)
    model = find_model(str(path))
    assert (model.recipe, model.untrained) == (None, False)
    assert model.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    batch = np.random.default_rng(0).integers(0, 9, (5, 3, 8, 8)).astype(dtype)
    with opened(path) as backend:
        assert (backend.input.dtype, backend.input.shape) == (dtype, (None, 3, 8, 8))
        assert (backend.info.name, backend.info.device) == ("onnxruntime", "cpu")
        assert backend.info.precision == "float32"
        assert backend._session.get_session_options().intra_op_num_threads == 3
        first, second = backend.main_output(batch), backend.main_output(batch[::-1])
    np.testing.assert_allclose(first, classifier_logits(batch), atol=1e-3)
    np.testing.assert_allclose(second, first[::-1], atol=1e-3)


def test_metadata_gives_the_recipe_and_the_untrained_mark():
    recipe = ImageRecipe(name="small", size=(8, 8))
    model = find_model(str(write_classifier("m.onnx", recipe=recipe, untrained=True)))
    assert (model.recipe, model.untrained) == (recipe, True)


@pytest.mark.parametrize("stored", ["{", "[]", '{"kind": "image", "name": "x", "size": 3}'])
def test_a_damaged_recipe_is_refused(stored):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    write_graph("m.onnx", nodes, inputs={"x": ROWS}, outputs={"y": ROWS}, metadata={RECIPE_KEY: stored})
    with pytest.raises(BinfeedError, match=r"recipe in m\.onnx is damaged"):
        find_model("m.onnx")


def with_metadata(metadata):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    return str(write_graph("m.onnx", nodes, inputs={"x": ROWS}, outputs={"y": ROWS}, metadata=metadata))


@pytest.mark.parametrize(
    ("metadata", "task", "names"),
    [
        ({}, None, ()),
        ({TASK_KEY: "embedding", CLASSES_KEY: '["b", "a"]'}, "embedding", ("b", "a")),
        ({"task": "classify", "names": str({1: "猫", 0: "Pete's"})}, "classification", ("Pete's", "猫")),
        ({"task": "pose", "names": str({0: "cat"})}, None, ()),
    ],
)
def test_a_file_and_its_ir_tell_their_task_and_classes(metadata, task, names):
    write_ir(with_metadata(metadata), "m.xml")
    for model in map(find_model, ["m.onnx", "m.xml"]):
        assert (model.task, model.class_names) == (task, names)


@pytest.mark.parametrize("names", ["{0: 'cat'", "{1: 'cat'}", "7", "cat"])
def test_damaged_class_names_are_refused(names):
    with pytest.raises(BinfeedError, match=r"class names in m\.onnx are damaged"):
        find_model(with_metadata({"task": "classify", "names": names}))


def test_precision_is_the_type_of_the_weights():
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=onnx.TensorProto.FLOAT16),
        helper.make_node("MatMul", ["half", "w"], ["y"]),
    ]
    outputs, weights = {"y": ("float16", ["batch", 4])}, {"w": np.eye(4, dtype="float16")}
    with opened(
        write_graph("m.onnx", nodes, inputs={"x": ROWS}, outputs=outputs, weights=weights)
    ) as backend:
        assert backend.info.precision == "float16 (emulated)"


def test_weights_that_are_only_kept_in_float16_are_computed_in_float32():
    nodes = [
        helper.make_node("Cast", ["kept"], ["w"], to=onnx.TensorProto.FLOAT),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    write_graph(
        "m.onnx", nodes, inputs={"x": ROWS}, outputs={"y": ROWS}, weights={"kept": np.eye(4, dtype="f2")}
    )
    with opened("m.onnx") as session:
        assert (session.info.precision, session.info.emulated) == ("float32", False)
    with open_session(
        find_model("m.onnx"), device="cpu", options=BackendOptions(precision="fp16")
    ) as session:
        assert session.main_output(np.full((1, 4), 2049, "f4")).tolist() == [[2048] * 4]


@pytest.mark.parametrize(
    ("backend", "operators", "precision"),
    [
        ("onnxruntime", ["MatMul"], "int8 and float32"),
        ("onnxruntime", ["Conv", "MatMul"], "int8"),
        ("openvino", ["MatMul"], "int8"),
    ],
)
def test_integer_operators_are_named_in_the_precision(backend, operators, precision):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    nodes = [helper.make_node("Conv", ["x", "k"], ["maps"]), helper.make_node("MatMul", ["maps", "w"], ["y"])]
    maps, weights = (
        ("float32", ["batch", 8, 2, 2]),
        {"k": np.ones((8, 8, 1, 1), "f4"), "w": np.eye(2, dtype="f4")},
    )
    write_graph("m.onnx", nodes, inputs={"x": maps}, outputs={"y": maps}, weights=weights)
    quantize_dynamic("m.onnx", "q.onnx", operators, weight_type=QuantType.QUInt8)
    with opened("q.onnx", backend) as session:
        stated = session.info.precision
    assert stated == precision or (backend == "openvino" and stated.startswith(precision))
    with pytest.raises(BinfeedError, match="is stored in int8, so it cannot run in float32"):
        find_model("q.onnx").file.require_float32("run")


def test_four_bit_weights_are_named_in_the_precision():
    sizes = {"K": 16, "N": 4, "bits": 4, "block_size": 16}
    node = helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", **sizes)
    weights = {"w": np.zeros((4, 1, 8), "u1"), "scales": np.ones(4, "f4")}
    write_graph(
        "m.onnx", [node], inputs={"x": ("float32", ["batch", 16])}, outputs={"y": ROWS}, weights=weights
    )
    with opened("m.onnx") as session:
        assert session.info.precision == "int4"


@pytest.mark.parametrize("ir_version", [1, 2])
def test_a_file_from_before_operator_sets_is_called_old(ir_version):
    graph = onnx.load(write_classifier("m.onnx")).graph
    onnx.save(onnx.ModelProto(ir_version=ir_version, graph=graph), "m.onnx")
    with pytest.raises(BinfeedError, match=f"IR version {ir_version}, from before .* Export the model again"):
        find_model("m.onnx")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 3, 8, 8), "float32"), ((2, 3, 8, 8), "float16"), ((2, 192), "float32")]
)
def test_every_batch_is_checked_against_the_input(shape, dtype):
    with opened(write_classifier("m.onnx", batch=2)) as backend:
        backend.main_output(np.zeros((2, 3, 8, 8), "float32"))
        with pytest.raises(BinfeedError, match=r"takes float32\[2,3,8,8\], and was given"):
            backend.main_output(np.zeros(shape, dtype))


def test_the_output_is_never_the_input_itself():
    batch = np.ones((2, 4), "float32")
    with opened(write_graph("m.onnx", [], inputs={"x": ROWS}, outputs={"x": ROWS})) as backend:
        assert not np.shares_memory(backend.main_output(batch), batch)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>", "not an ONNX file"),
        (b"PK\x03\x04", "--checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x08" + b"\xff" * 20, "truncated or damaged"),
    ],
)
def test_what_is_not_a_model_is_named(content, message):
    if content is not None:
        Path("m.onnx").write_bytes(content)
    with pytest.raises(BinfeedError, match=message):
        find_model("m.onnx")


def test_every_truncation_is_refused():
    whole = write_classifier(Path("m.onnx"), sample_shape=(2,), classes=2).read_bytes()
    for length in range(1, len(whole)):
        Path("m.onnx").write_bytes(whole[:length])
        with pytest.raises(BinfeedError, match="truncated"):
            find_model("m.onnx")


def test_external_data_is_used_and_hashed():
    data = with_external_data(Path("m.onnx"))
    batch = np.ones((1, 3, 8, 8), "float32")
    with opened("m.onnx") as backend:
        np.testing.assert_allclose(backend.main_output(batch), classifier_logits(batch), atol=1e-4)
    before = find_model("m.onnx").sha256
    data.write_bytes(bytes(data.stat().st_size))
    assert find_model("m.onnx").sha256 != before


def test_external_data_must_be_whole():
    data = with_external_data(Path("m.onnx"))
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(BinfeedError, match=r"weights\.data, which is truncated"):
        find_model("m.onnx")
    data.unlink()
    with pytest.raises(BinfeedError, match=r"weights\.data, which is missing"):
        find_model("m.onnx")


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        (("Add", ["x", "z"]), {"x": ROWS, "z": ROWS}, r"2 inputs \(x, z\)"),
        (("Relu", ["x"]), {"x": ("float32", None)}, "no stated shape"),
        (("Invented", ["x"]), {"x": ROWS}, "cannot load m.onnx.*Invented"),
        (("Transpose", ["x"]), {"x": ROWS}, "not a row for each sample"),
        (("Reshape", ["x", "one_row"]), {"x": ROWS}, r"failed on float32\[2,4\]"),
    ],
)
def test_a_model_that_cannot_be_benched_says_why(node, inputs, message, capfd):
    outputs, weights = {"y": ("float32", None)}, {"one_row": np.array([1, 4])}
    write_graph("m.onnx", [helper.make_node(*node, ["y"])], inputs=inputs, outputs=outputs, weights=weights)
    with pytest.raises(BinfeedError, match=message), opened("m.onnx") as backend:
        backend.main_output(np.zeros((2, 4), "float32"))
    assert capfd.readouterr() == ("", "")


def test_of_several_outputs_the_scores_are_used(capsys):
    nodes = [helper.make_node("ArgMax", ["x"], ["index"], axis=1), helper.make_node("Neg", ["x"], ["scores"])]
    write_graph("m.onnx", nodes, inputs={"x": ROWS}, outputs={"index": ("int64", None), "scores": ROWS})
    with opened("m.onnx") as backend:
        assert backend.main_output(np.ones((1, 4), "float32")).tolist() == [[-1] * 4]
    assert "2 outputs (index, scores). Using scores as the main one." in capsys.readouterr().err


def test_options_for_timm_models_are_refused():
    write_classifier("m.onnx")
    with pytest.raises(UsageError, match="is an ONNX file"), opened("m.onnx", backend="torch"):
        pass
    with pytest.raises(UsageError, match="goes with the name of a PyTorch model"):
        find_model("m.onnx", ModelOptions(untrained=True))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_only_the_core_install_is_needed_and_telemetry_is_off_at_import(given, expected):
    write_classifier("m.onnx")
    # Where telemetry would be on, the process ends before ONNX Runtime starts.
    program = """
import os, sys
sys.modules.update(dict.fromkeys(["torch", "timm", "huggingface_hub"]))
def watch(event, args):
    if event == "import" and args[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            os._exit(0)
sys.addaudithook(watch)
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.kinds import find_model
with open_session(find_model("m.onnx"), backend="auto", device="cpu"):
    pass
"""
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"} | given
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, expected), done.stderr
