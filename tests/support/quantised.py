"""A tiny ONNX model with Q/DQ nodes, and what TensorRT asks of such graphs."""

import re

import numpy as np
from onnx import numpy_helper
from onnx.helper import make_node

from tests.support.models import write_graph


def write_quantised(path, *, sample_shape=(3, 8, 8), classes=10):
    """As NVIDIA's tools write one: the weights are stored as floats, and quantised in the graph."""
    weights = np.random.default_rng(0).standard_normal((np.prod(sample_shape), classes), dtype=np.float32)
    nodes = [make_node("Flatten", ["input"], ["rows"])]
    for name in ("rows", "weights"):
        nodes.append(make_node("QuantizeLinear", [name, "scale", "zero"], [f"{name}_q"]))
        nodes.append(make_node("DequantizeLinear", [f"{name}_q", "scale", "zero"], [f"{name}_dq"]))
    return write_graph(
        path,
        [*nodes, make_node("MatMul", ["rows_dq", "weights_dq"], ["logits"])],
        inputs={"input": ("float32", ["batch", *sample_shape])},
        outputs={"logits": ("float32", ["batch", classes])},
        weights={"weights": weights, "scale": np.array(1 / 32, np.float32), "zero": np.array(0, np.int8)},
    )


def tensorrt_faults(model):
    """List where a Q/DQ graph breaks the rules of TensorRT's parser, or would keep it from fusing a layer."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    faults = []
    for node in model.graph.node:
        attributes = {each.name: each.i for each in node.attribute}
        broken = {
            "an integer operator": bool(node.domain or re.search("QLinear|Integer|Dynamic", node.op_type))
        }
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = (stored[name] for name in node.input[1:])
            broken["not int8 about 0"] = zero.dtype != np.int8 or zero.any()
            broken["a scale that is not positive"] = not (scale > 0).all()
            broken["no axis"] = "axis" not in attributes
            broken["float16 scales before opset 19"] = (
                scale.dtype == np.float16 and model.opset_import[0].version < 19
            )
        elif node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            given, weights, *bias = (makers.get(name) for name in node.input)
            if weights is None or weights.op_type != "DequantizeLinear":
                continue
            axis = 0 if node.op_type == "Conv" or attributes.get("transB") else 1
            channels = stored[makers.get(weights.input[0], weights).input[0]].shape[axis]
            by_channel = stored[weights.input[1]].shape == (channels,)
            broken["weights not per channel"] = not by_channel or weights.attribute[0].i != axis
            broken["input not per tensor"] = (
                given.op_type != "DequantizeLinear" or stored[given.input[1]].ndim
            )
            broken["a quantised bias"] = any(bias)
        elif node.op_type == "Relu":
            broken["Q/DQ before a ReLU"] = makers[node.input[0]].op_type == "DequantizeLinear"
        elif node.op_type == "Add":
            kinds = sorted(makers[name].op_type for name in node.input if name in makers)
            broken["not one skip input"] = kinds != ["Conv", "DequantizeLinear"]
        faults += [f"{node.name}: {rule}" for rule, is_broken in broken.items() if is_broken]
    return faults
