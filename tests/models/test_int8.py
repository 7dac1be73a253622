"""The graphs that quantising writes, held against TensorRT's rules and run on the real CPU runtimes."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.int8 import KEPT_KEY
from binfeed.runtime.models.int8.quantiser import Quantiser
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import cpu_session, import_onnxruntime, read_onnx_file
from tests.support.models import write_graph
from tests.support.quantised import tensorrt_faults
from tests.support.residual_net import LAYERS, SHAPE, write_residual_net
from tests.support.sets import write_arrays

DATA = np.random.default_rng(0).standard_normal((21, *SHAPE), np.float32)
OUT = Path("int8.onnx")
each_target = pytest.mark.parametrize("target", ["tensorrt", "cpu"])
each_static_method = pytest.mark.parametrize("method", ["percentile", "nncf"])


def quantised(source, target, keep_float=(), data=DATA, method="percentile"):
    samples = write_arrays(Path(f"set{len(data)}"), data)
    Quantiser(read_onnx_file(Path(source)), samples, target, keep_float).write(OUT, method)
    onnx.checker.check_model(OUT, full_check=True)
    return onnx.load(OUT)


def outputs(path, data=DATA):
    return cpu_session(path, as_written=True).run(None, {"input": data})


def error(source, data=DATA):
    pairs = zip(outputs(source, data), outputs(OUT, data), strict=True)
    return max(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for theirs, ours in pairs)


def dequantised_inputs(model):
    made = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return {node.name: [name in made for name in node.input] for node in model.graph.node}


def test_the_tensorrt_target_meets_tensorrts_rules():
    model = quantised(write_residual_net("m.onnx"), "tensorrt")
    assert tensorrt_faults(model) == []
    reads = dequantised_inputs(model)
    assert [reads[name] for name in LAYERS] == [[True, True, False]] * len(LAYERS)
    assert (reads["a"], reads["b"]) == ([False, True], [True, False])  # the skips, of which b's is a Conv
    assert 0 < error("m.onnx") < 0.06


def test_the_rules_tell_a_file_for_a_cpu():
    faults = tensorrt_faults(quantised(write_residual_net("m.onnx"), "cpu"))
    assert {fault.partition(": ")[2] for fault in faults} >= {"not int8 about 0", "a quantised bias"}


def test_the_cpu_target_runs_as_integers_with_one_accuracy(capsys):
    quantised(write_residual_net("m.onnx"), "cpu")
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(OUT, options, ["CPUExecutionProvider"])
    kernels = Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
    assert [kernels[op] for op in ("QLinearConv", "QLinearAdd", "QGemm", "Conv")] == [6, 2, 1, 0]
    [expected] = outputs(OUT)
    for backend in ("onnxruntime", "openvino"):
        with open_session(find_model(str(OUT)), backend=backend, device="cpu") as session:
            assert (session.info.precision, list(session.warnings)) == ("int8", [])
            assert np.linalg.norm(session.main_output(DATA) - expected) < 0.05 * np.linalg.norm(expected)
    assert error("m.onnx") < 0.08


@each_target
@each_static_method
def test_a_kept_layer_reads_its_own_inputs_and_weights(target, method):
    source = onnx.load(write_residual_net("m.onnx", metadata={"binfeed.model": "net"}))
    model = quantised("m.onnx", target, ["b1", "a"], method=method)
    nodes = {node.name: node for node in model.graph.node}
    assert [nodes[node.name] == node for node in source.graph.node if node.name in ("a", "b1")] == [True] * 2
    assert all(
        tensor in model.graph.initializer for tensor in source.graph.initializer if "b1" in tensor.name
    )
    assert dequantised_inputs(model)["down"][:2] == [True, True]  # which shares b1's input
    metadata = read_onnx_file(OUT).metadata
    assert (metadata["binfeed.model"], json.loads(metadata[KEPT_KEY])) == ("net", ["b1", "a"])


@each_target
def test_an_older_exporters_graph(target):
    """Nodes have no names, weights are Constant nodes or transposed, and a layer reads an output."""
    rng = np.random.default_rng(0)
    up, dense = rng.standard_normal((3, 2, 2, 2), np.float32), rng.standard_normal((5, 16), np.float32)
    nodes = [
        make_node("Constant", [], ["up"], value=numpy_helper.from_array(up)),
        make_node("ConvTranspose", ["input", "up"], ["map"], strides=[2, 2]),
        make_node("Transpose", ["dense"], ["turned"]),
        make_node("MatMul", ["map", "turned"], ["scores"]),
    ]
    shapes = {"scores": ("float32", ["n", 2, 16, 5]), "map": ("float32", ["n", 2, 16, 16])}
    inputs = {"input": ("float32", ["n", *SHAPE])}
    old = onnx.load(write_graph("m.onnx", nodes, inputs=inputs, outputs=shapes, weights={"dense": dense}))
    old.opset_import[0].version, old.ir_version = 11, 6
    onnx.save(old, "m.onnx")
    model = quantised("m.onnx", target)
    reads = dequantised_inputs(model)
    assert reads["ConvTranspose:map"] == reads["MatMul:scores"] == [True, True]
    assert [each.name for each in model.graph.output] == ["scores", "map"]
    assert error("m.onnx") < 0.05
    assert target == "cpu" or tensorrt_faults(model) == []


def test_a_float16_graph_gets_float16_scales():
    half = cached_fp16(read_onnx_file(Path(write_residual_net("m.onnx"))))
    model = quantised(half.path, "tensorrt")
    scales = {tensor.data_type for tensor in model.graph.initializer if tensor.name.endswith("_scale")}
    assert (scales, tensorrt_faults(model)) == ({onnx.TensorProto.FLOAT16}, [])
    assert error("m.onnx") < 0.06


@pytest.mark.parametrize("batch", [None, 4])
def test_the_last_sample_counts_and_a_nearly_blank_first_one_does_no_harm(batch):
    data = DATA * np.float32([1e-9] * 4 + [1] * 16 + [10])[:, None, None, None]
    model = quantised(write_residual_net("m.onnx", batch=batch), "tensorrt", data=data)
    [scale] = (numpy_helper.to_array(each) for each in model.graph.initializer if each.name == "input_scale")
    assert scale * 127 == pytest.approx(np.abs(data).max(), rel=0.05)  # a percentile's


def test_memory_does_not_grow_with_the_samples():
    file = read_onnx_file(Path(write_residual_net("m.onnx")))
    peaks = []
    for repeats in (1, 1, 8):
        samples = write_arrays(Path(f"set{len(peaks)}"), np.tile(DATA, (repeats, 1, 1, 1)))
        tracemalloc.start()
        Quantiser(file, samples, "cpu").calibrate("percentile")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    activations_of_the_extra_samples = 7 * len(DATA) * 12_000
    assert peaks[2] - peaks[1] < activations_of_the_extra_samples / 10


@pytest.mark.parametrize(
    ("keep_float", "data", "cause"),
    [
        (["stme"], DATA, "no node 'stme'"),
        (LAYERS, DATA, "--keep-float names every"),
        ([], DATA * np.inf, "NaN or infinite values in input"),
    ],
)
def test_refusals(keep_float, data, cause):
    with pytest.raises(BinfeedError, match=cause):
        quantised(write_residual_net("m.onnx"), "cpu", keep_float, data)
    assert not OUT.exists()


def test_nncfs_file_for_tensorrt_breaks_none_of_its_parsers_rules():
    model = quantised(write_residual_net("m.onnx"), "tensorrt", method="nncf")
    assert {fault.partition(": ")[2] for fault in tensorrt_faults(model)} <= {"not one skip input"}
    assert 0 < error("m.onnx") < 0.15  # its ranges are means over the samples, which clips small tensors


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 3


def write_net(nodes, width=256, **stored):
    """Write a graph of (op, inputs, output, attributes) that begins with a convolution, as `map`."""
    every = [("Conv", "input w", "map", {}), *nodes]
    made = [make_node(op, ins.split(), [out], name=out, **more) for op, ins, out, more in every]
    shapes = {"inputs": {"input": ("float32", ["n", *SHAPE])}, "outputs": {every[-1][2]: ("float32", None)}}
    return write_graph("m.onnx", made, **shapes, weights={"w": weights(width, 3, 8, 8), **stored})


ROWS = ("Flatten", "map", "rows", {})


@each_target
@each_static_method
@pytest.mark.parametrize(
    ("nodes", "stored"),
    [
        (
            [ROWS, ("Gemm", "rows t", "a", {"transB": 1}), ("MatMul", "a t", "y", {})],
            {"t": weights(256, 256) * np.logspace(0, -1, 256, dtype=np.float32)},
        ),
        (
            [ROWS, ("Gemm", "rows t b", "y", {"alpha": 0.5, "beta": 4.0})],
            {"t": weights(256, 5), "b": weights(1, 5) * 9},
        ),
        (
            [ROWS, ("Reshape", "t sides", "u", {}), ("MatMul", "rows u", "y", {})],
            {"t": weights(256, 1, 5), "sides": np.array([256, 5])},
        ),
    ],
    ids=["one weight in two directions", "factors and a row of biases", "a reshaped weight"],
)
def test_weights_in_other_forms(target, method, nodes, stored):
    quantiser = Quantiser(
        read_onnx_file(Path(write_net(nodes, **stored))), write_arrays(Path("set"), DATA), target
    )
    assert quantiser.write(OUT, method) == quantiser.weighted
    assert 0 < error("m.onnx") < 0.1


def test_a_transposed_convolution_in_groups_stays_in_float():
    write_net([("ConvTranspose", "map t b", "y", {"group": 2})], 4, t=weights(4, 3, 2, 2), b=weights(6))
    quantiser = Quantiser(read_onnx_file(Path("m.onnx")), write_arrays(Path("set"), DATA), "cpu")
    assert (quantiser.write(OUT, "percentile"), quantiser.weighted) == (["map"], ["map", "y"])
    assert quantiser.multiplications == {"map": 4 * 3 * 8 * 8, "y": 4 * 3 * 2 * 2}


@each_static_method
def test_boxes_and_scores_never_share_a_scale(method):
    write_net(
        [("Conv", "map t", "y", {})],
        t=weights(6, 256, 1, 1) * np.float32([640] * 4 + [1] * 2)[:, None, None, None],
    )
    Quantiser(read_onnx_file(Path("m.onnx")), write_arrays(Path("set"), DATA), "cpu").write(OUT, method)
    [before], [after] = outputs("m.onnx"), outputs(OUT)
    assert np.linalg.norm((after - before)[:, 4:]) < 0.1 * np.linalg.norm(before[:, 4:])


@pytest.mark.parametrize("method", ["nncf", "dynamic"])
def test_a_transformers_outlier_channel(method):
    """SmoothQuant moves it into the weights, and either method gives a kept layer its own back."""
    scales = np.float32([50, *[1] * 255])
    nodes = [
        ROWS,
        ("Mul", "rows scales", "wide", {}),
        ("MatMul", "wide t", "a", {}),
        ("Add", "a b", "c", {}),
        ("MatMul", "c u", "y", {}),
    ]
    write_net(nodes, scales=scales, t=weights(256, 256) / scales[:, None], b=weights(256), u=weights(256, 8))
    quantiser = Quantiser(read_onnx_file(Path("m.onnx")), write_arrays(Path("set"), DATA), "cpu")
    assert quantiser.methods(None) == ["percentile", "nncf", "dynamic"]
    assert {"a", "y"} <= set(quantiser.write(OUT, method))
    assert error("m.onnx") < (0.12 if method == "nncf" else 0.5)
    assert quantiser.write(OUT, method, ["map", "a", "y"]) == []
    assert error("m.onnx") < 1e-5


@each_static_method
@each_target
def test_a_matrix_that_decodes_boxes_beside_scores_stays_in_float(method, target):
    corners = np.eye(7, dtype=np.float32)
    corners[:4, :4] = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
    nodes = [
        make_node("Flatten", ["input"], ["rows"]),
        make_node("MatMul", ["rows", "for_boxes"], ["boxes"]),
        make_node("MatMul", ["rows", "for_scores"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["joined"], axis=1),
        make_node("MatMul", ["joined", "corners"], ["output"]),
    ]
    width = DATA[0].size
    stored = {"for_boxes": 600 * weights(width, 4), "for_scores": weights(width, 3) / 5, "corners": corners}
    quantised(graph_of(nodes, stored, 7), target, method=method)
    assert abs(outputs(OUT)[0] - outputs("m.onnx")[0])[:, 4:].max() < 0.05


def graph_of(nodes, stored, width):
    value = onnx.helper.make_tensor_value_info
    ends = [value("input", 1, ["batch", *SHAPE])], [value("output", 1, ["batch", width])]
    graph = onnx.helper.make_graph(
        nodes, "g", *ends, [numpy_helper.from_array(v, k) for k, v in stored.items()]
    )
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8),
        "m.onnx",
    )
    return "m.onnx"


def test_the_dynamic_method_keeps_a_gemm_in_float():
    nodes = [
        make_node("Flatten", ["input"], ["rows"]),
        make_node("MatMul", ["rows", "first"], ["hidden"], name="body"),
        make_node("Gemm", ["hidden", "second"], ["output"], name="head"),
    ]
    file = read_onnx_file(
        Path(graph_of(nodes, {"first": weights(DATA[0].size, 8), "second": weights(8, 3)}, 3))
    )
    quantiser = Quantiser(file, write_arrays(Path("set"), DATA), "cpu")
    for kept, in_int8 in (([], ["body", "head"]), (["head"], ["body"])):
        assert quantiser.write(OUT, "dynamic", kept) == in_int8
        assert Counter(node.op_type for node in onnx.load(OUT).graph.node)["MatMulInteger"] == len(in_int8)


def test_computed_weights_are_quantised_and_layers_in_a_branch_are_named():
    result = [onnx.helper.make_tensor_value_info("inner", 1, None)]
    branch = onnx.helper.make_graph([make_node("MatMul", ["hidden", "second"], ["inner"])], "b", [], result)
    nodes = [
        make_node("Flatten", ["input"], ["rows"]),
        make_node("Mul", ["first", "gain"], ["scaled"]),
        make_node("MatMul", ["rows", "scaled"], ["hidden"], name="body"),
        make_node("If", ["always"], ["output"], name="choice", then_branch=branch, else_branch=branch),
    ]
    stored = {"first": weights(DATA[0].size, 8), "gain": weights(8), "second": weights(8, 3)}
    file = read_onnx_file(Path(graph_of(nodes, stored | {"always": np.array(True)}, 3)))
    quantiser = Quantiser(file, write_arrays(Path("set"), DATA), "cpu")
    assert (quantiser.layers, quantiser.weighted, quantiser.uncounted) == (
        ["body"],
        ["body", "choice"],
        ["choice"],
    )
