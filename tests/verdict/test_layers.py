from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from binfeed.core.errors import BinfeedError
from binfeed.runtime.layers import rank_layers
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.onnx import import_onnxruntime, read_onnx_file
from tests.support.models import write_graph
from tests.support.planted_faults import (
    FAULTS,
    plant,
    weighted_layers,
    write_quantised,
    write_residual_net,
    write_transformer,
)

BATCH = np.random.default_rng(0).standard_normal((6, 3, 8, 8), dtype=np.float32)


def rank(reference, port, batch=BATCH):
    return rank_layers(read_onnx_file(Path(reference)), read_onnx_file(Path(port)), [batch])


def scale_weights(source, target, name, factor):
    model = onnx.load(source)
    tensor = next(each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), name))
    onnx.save(model, target)


@pytest.mark.parametrize("write", [write_residual_net, write_transformer])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_comes_first(write, fault):
    reference, random = write("m.onnx"), np.random.default_rng(0)
    quantised = write_quantised(reference, "q.onnx", [BATCH])
    for layer in random.choice(weighted_layers(reference), 3, replace=False):
        ranking = rank_layers(*plant(fault, layer, reference, quantised, BATCH, random), [BATCH])
        assert ranking.layers[0].node == layer
        errors = [each.error for each in ranking.layers]
        assert errors == sorted(errors, reverse=True)
        if fault == "overflow":
            assert ranking.overflow == (layer, pytest.approx(200_000, rel=0.01))
            assert ranking.beyond_float16 == [layer, "down1"]


def test_the_error_is_what_a_layer_adds_and_not_what_flows_through_it():
    scale_weights(write_residual_net("m.onnx"), "port.onnx", "conv0.w1", 1.25)
    ranking = rank("m.onnx", "port.onnx")
    first, *others = ranking.layers
    assert (first.node, first.op, first.depth, first.error) == ("conv0", "Conv", 1, pytest.approx(0.25, 1e-4))
    assert max(each.error for each in others) < 1e-6
    assert [each.accumulated for each in others] == pytest.approx([0.25] * 14, 1e-4)
    assert (ranking.output_error, ranking.samples) == (pytest.approx(0.25, 1e-4), 6)


@pytest.mark.parametrize("named", [True, False])
def test_a_relu_that_the_quantiser_dropped_is_not_blamed(named):
    model = onnx.load(write_residual_net("m.onnx"))
    for node in () if named else model.graph.node:
        node.name = ""
    onnx.save(model, "m.onnx")
    import_onnxruntime()
    from onnxruntime.quantization import QuantType

    write_quantised(Path("m.onnx"), "q.onnx", [BATCH], activation_type=QuantType.QUInt8)
    assert "Relu" not in {node.op_type for node in onnx.load("q.onnx").graph.node}
    layers = rank("m.onnx", "q.onnx").layers
    assert len(layers) == 10
    assert 0 < layers[0].error < 0.05
    assert {each.precision for each in layers} == {"quantised"}


def test_a_fixed_batch_is_filled_and_two_different_ones_are_refused():
    scale_weights(write_residual_net("m.onnx", batch=4), "port.onnx", "conv2.w1", 2)
    assert rank(write_residual_net("dynamic.onnx"), "port.onnx").layers[0].node == "conv2"
    with pytest.raises(BinfeedError, match="Export one of them with a dynamic batch"):
        rank(write_residual_net("two.onnx", batch=2), "port.onnx")


def test_weights_that_are_not_numbers_come_first_with_a_finite_error():
    scale_weights(write_residual_net("m.onnx"), "port.onnx", "conv4.w1", np.nan)
    first, second = rank("m.onnx", "port.onnx").layers[:2]
    assert (first.node, first.error, first.accumulated, second.error) == ("conv4", 1, None, 0)


def test_an_overflow_that_follows_from_altered_weights_does_not_take_their_place():
    scale_weights(write_residual_net("m.onnx"), "port.onnx", "conv0.w1", 8000)
    ranking = rank("m.onnx", cached_fp16(read_onnx_file(Path("port.onnx"))).path)
    assert (ranking.layers[0].node, ranking.beyond_float16) == ("conv0", [])
    assert ranking.overflow.node != "conv0"


def test_a_mask_is_no_error():
    nodes = [make_node("Add", ["x", "mask"], ["scores"]), make_node("Softmax", ["scores"], ["y"])]
    tensor, mask = ("float32", ["N", 3]), np.array([0, 0, -1e9], np.float32)
    write_graph("m.onnx", nodes, inputs={"x": tensor}, outputs={"y": tensor}, weights={"mask": mask})
    batch = np.array([[-20.1, -21.3, -30]], np.float32)
    ranking = rank("m.onnx", cached_fp16(read_onnx_file(Path("m.onnx"))).path, batch)
    assert ranking.overflow is None
    assert 0 < ranking.layers[0].error < 0.01


def test_a_model_with_nothing_in_common_is_refused():
    tensors = {"inputs": {"x": ("float32", ["N", 3, 8, 8])}, "outputs": {"y": ("float32", ["N", 192])}}
    write_graph("other.onnx", [make_node("Flatten", ["x"], ["y"])], **tensors)
    with pytest.raises(BinfeedError, match="has no float tensor with the name and shape of one in"):
        rank(write_residual_net("m.onnx"), "other.onnx")


def test_a_scale_that_wipes_out_scores_beside_boxes_comes_first():
    def write(path, *last):
        nodes = [
            make_node("Conv", ["input", "head.weight"], ["raw"], name="conv"),
            make_node("Sigmoid", ["raw"], ["scores"], name="sigmoid"),
            make_node("Mul", ["scores", "side"], ["boxes"], name="boxes"),
            make_node("Concat", ["boxes", "scores"], ["joined"], name="concat", axis=1),
            *last,
        ]
        weights = {"head.weight": BATCH[:4, :, :1, :1] * np.float32(1.03 if len(last) > 1 else 1)}
        weights |= {"side": np.float32([640]), "scale": np.array(2.5, np.float32)}
        shapes = {"inputs": {"input": ("float32", ["n", 3, 8, 8])}, "outputs": {"y": ("float32", None)}}
        return write_graph(path, nodes, weights=weights, **shapes)

    rounding = (
        make_node("QuantizeLinear", ["joined", "scale"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale"], ["y"]),
    )
    layers = rank(
        write("m.onnx", make_node("Identity", ["joined"], ["y"], name="end")), write("q.onnx", *rounding)
    ).layers
    assert [(each.node, each.module) for each in layers[:2]] == [("end", None), ("conv", "head")]
    assert layers[0].error == pytest.approx(1)
