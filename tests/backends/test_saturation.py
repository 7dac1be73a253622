"""One INT8 file gets one accuracy, whether or not this CPU's 8-bit sums saturate."""

import numpy as np
import pytest
from onnx.helper import make_node

from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.saturation import cpu_saturates
from binfeed.runtime.models.kinds import find_model
from tests.backends.test_openvino import write_ir
from tests.support.models import write_graph

SIDE = 32
each_backend = pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])


def write_largest_products(activations, weight):
    """Write a layer whose every product is the largest that `activations` and `weight` allow."""
    nodes = [
        make_node("QuantizeLinear", ["input", "one", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "one", "zero"], ["rows"]),
        make_node("DequantizeLinear", ["stored", "one", "signed_zero"], ["weights"]),
        make_node("MatMul", ["rows", "weights"], ["sums"]),
    ]
    weights = {"one": np.float32(1), "zero": activations(0), "signed_zero": np.int8(0)}
    weights["stored"] = np.full((SIDE, SIDE), weight, np.int8)
    rows = ("float32", ["batch", SIDE])
    return write_graph("m.onnx", nodes, inputs={"input": rows}, outputs={"sums": rows}, weights=weights)


def ran(path, backend, largest, weight):
    with open_session(find_model(path), backend=backend, device="cpu") as session:
        sums = session.main_output(np.full((SIDE, SIDE), largest, np.float32))
        assert not session.warnings
        assert session.info.emulated == ("without saturation" in session.info.precision)
        return bool((sums == SIDE * largest * weight).all()), session.info.precision, bool(session.notes)


@each_backend
def test_a_file_for_a_gpu_gets_exact_sums(backend):
    precision = "int8 (sums without saturation)" if cpu_saturates() else "int8"
    assert ran(write_largest_products(np.int8, 127), backend, 127, 127) == (True, precision, cpu_saturates())


@each_backend
def test_seven_bit_weights_need_no_care(backend):
    assert ran(write_largest_products(np.uint8, 64), backend, 255, 64) == (True, "int8", False)


@pytest.mark.parametrize("form", ["onnxruntime", "openvino", "ir"])
def test_any_other_file_gets_a_note_where_it_saturates(form):
    path = write_largest_products(np.uint8, 127)
    if form == "ir":
        write_ir(path, path := "m.xml")
    is_exact, precision, is_noted = ran(path, "openvino" if form == "ir" else form, 255, 127)
    assert ("may saturate" in precision) == is_noted == (not is_exact)


@each_backend
@pytest.mark.parametrize(
    ("activations", "remark"), [(np.int8, "without saturation"), (np.uint8, "may saturate")]
)
def test_a_cpu_without_vnni_is_told_of_in_the_report(monkeypatch, backend, activations, remark):
    monkeypatch.setattr("binfeed.runtime.backends.saturation.cpu_saturates", lambda: True)
    assert ran(write_largest_products(activations, 127), backend, 1, 127) == (
        True,
        f"int8 (sums {remark})",
        True,
    )
