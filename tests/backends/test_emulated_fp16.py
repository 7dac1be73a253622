"""onnx's reference evaluator rounds after every node, as a GPU does, so the emulation is held against it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.emulated_fp16 import Float16OverflowError
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models import fp16_emulation
from binfeed.runtime.models.fp16_emulation import RoundingSession
from binfeed.runtime.models.kinds import find_model
from tests.support.models import write_graph

X = np.array([[1.0, 0.5]], np.float32)
UP_AND_DOWN = [
    make_node("Mul", ["x", "k"], ["a"], name="up1"),
    make_node("Mul", ["a", "k"], ["b"], name="up2"),
    make_node("Relu", ["b"], ["c"]),
    make_node("Div", ["c", "k"], ["d"], name="down1"),
    make_node("Div", ["d", "k"], ["y"], name="down2"),
]


def write(nodes, dtype="float32", **weights):
    weights = {name: np.array(value, dtype) for name, value in weights.items()}
    tensor = (dtype, ["N", 2])
    return write_graph(Path("m.onnx"), nodes, inputs={"x": tensor}, outputs={"y": tensor}, weights=weights)


def opened(backend="onnxruntime", **options):
    return open_session(
        find_model("m.onnx"), backend=backend, device="cpu", options=BackendOptions(**options)
    )


def answer(batch=X, **options):
    with opened(**options) as session:
        return session.main_output(batch.astype(session.input.dtype))


@pytest.mark.parametrize("in_one_file", [True, False])
def test_every_tensor_of_a_float16_file_is_rounded(in_one_file, monkeypatch):
    if not in_one_file:
        monkeypatch.setattr(fp16_emulation, "LARGEST_FILE", 0)
    nodes = [make_node("Add", ["x", "k"], ["a"]), make_node("Sub", ["a", "k"], ["y"])]
    path = write(nodes, "float16", k=2048)
    batch = np.random.default_rng(0).uniform(0, 9, (50, 2)).astype(np.float16)
    expected = ReferenceEvaluator(str(path)).run(None, {"x": batch})[0]
    assert set(expected.flat) == {0, 2, 4, 6, 8}
    np.testing.assert_array_equal(answer(batch), expected)


def test_rounding_reaches_into_branches_and_past_operators_that_onnx_does_not_know():
    inner = [make_node("Add", ["g", "k"], ["a"]), make_node("Sub", ["a", "k"], ["b"])]
    branch = helper.make_graph(
        inner, "b", [], [helper.make_tensor_value_info("b", TensorProto.FLOAT16, None)]
    )
    nodes = [
        make_node("Gelu", ["x"], ["g"], domain="com.microsoft"),
        make_node("Cast", ["k"], ["yes"], to=TensorProto.BOOL),
        make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch),
    ]
    model = onnx.load(write(nodes, "float16", k=2048))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, "m.onnx")
    assert answer(np.array([[4.5, 7.5]])).tolist() == [[4, 8]]


def test_the_report_says_that_it_is_emulated_and_the_plain_graph_is_timed(monkeypatch):
    write(UP_AND_DOWN, k=2)
    with opened(precision="fp16") as session:
        assert (session.info.precision, session.info.emulated) == ("float16 (emulated)", True)
        assert "is not float16's" in session.warnings[0]
        monkeypatch.delattr(RoundingSession, "run")
        assert session.measure_speed([{"x": X}], 0).throughput > 0
        np.testing.assert_array_equal(session.for_timing().main_output(X), X)
    with opened() as session:
        assert (session.info.precision, list(session.warnings)) == ("float32", [])


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp16"), ("float16", None)])
@pytest.mark.parametrize("sign", [1, -1])  # the ReLU hides minus infinity
def test_an_overflow_names_the_first_node_and_the_value(dtype, precision, sign):
    write(UP_AND_DOWN, dtype, k=400)
    with pytest.raises(Float16OverflowError, match="the node up2, whose result reaches 160,000"):
        answer(X * sign, precision=precision)


def test_openvino_shows_the_overflow_of_a_float16_file_too():
    write(UP_AND_DOWN, "float16", k=400)
    with opened("openvino") as session:
        if "emulated" not in session.info.precision:
            assert session.info.precision == "float16"
            pytest.skip("this CPU computes in float16")
        with pytest.raises(Float16OverflowError, match="the node up2"):
            session.main_output(X.astype(np.float16))


def test_keep_float_mends_an_overflow_once_it_covers_the_readers_too():
    write(UP_AND_DOWN, k=400)
    with pytest.raises(Float16OverflowError, match="the node Relu:c, whose result reaches 160,000"):
        answer(precision="fp16", keep_float=("up2", "Relu:c"))
    np.testing.assert_array_equal(answer(precision="fp16", keep_float=("up2", "Relu:c", "down1")), X)


def test_keep_float_needs_a_precision_and_a_node_of_a_float32_file():
    write(UP_AND_DOWN, k=400)
    with pytest.raises(UsageError, match=r"--keep-float .* --precision"):
        answer(keep_float=("up2",))
    with pytest.raises(BinfeedError, match=r"has no node 'up3'.* nearest names are up2, up1"):
        answer(precision="fp16", keep_float=("up3",))
    write(UP_AND_DOWN, "float16", k=400)
    with pytest.raises(BinfeedError, match="only float32 is converted"):
        answer(precision="fp16", keep_float=("up2",))


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_an_attention_mask_is_no_overflow(mask):
    nodes = [make_node("Add", ["x", "mask"], ["scores"]), make_node("Softmax", ["scores"], ["y"])]
    write(nodes, mask=[0, mask])
    assert answer(X * -100, precision="fp16").tolist() == [[1, 0]]


def test_an_output_without_a_batch_axis_gets_one_as_in_float32():
    nodes = [make_node("Mul", ["x", "k"], ["a"]), make_node("Squeeze", ["a"], ["y"])]
    inputs, outputs = {"x": ("float32", [1, 2])}, {"y": ("float32", [2])}
    write_graph(Path("m.onnx"), nodes, inputs=inputs, outputs=outputs, weights={"k": np.float32([2])})
    assert answer(precision="fp16").tolist() == answer().tolist() == [[2, 1]]


def test_q_dq_nodes_with_float16_scales_run_around_a_concat():
    """ONNX Runtime would fuse them into an operator that takes only float32 scales."""
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["half"]),
        make_node("Concat", ["half", "half"], ["both"], axis=1),
        make_node("QuantizeLinear", ["both", "scale", "zero"], ["r"]),
        make_node("DequantizeLinear", ["r", "scale", "zero"], ["y"]),
    ]
    tensors = {"inputs": {"x": ("float16", ["N", 2])}, "outputs": {"y": ("float16", ["N", 4])}}
    weights = {"scale": np.float16(0.5), "zero": np.uint8(0)}
    model = onnx.load(write_graph("m.onnx", nodes, **tensors, weights=weights))
    model.opset_import[0].version = 19
    onnx.save(model, "m.onnx")
    assert answer().tolist() == [[1, 0.5, 1, 0.5]]
