"""A tiny ONNX model with Q/DQ nodes."""

import numpy as np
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
