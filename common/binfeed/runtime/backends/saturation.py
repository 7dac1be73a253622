"""Whether a CPU's 8-bit sums would change a quantised model's answers, and what a backend does about it.

An x86 CPU without VNNI adds pairs of 8-bit products in 16 bits, which can saturate unless a factor has 7.
No GPU does so, so the same file would have two accuracies.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.runtime.models.onnx import INT8_TARGET_KEY, Metadata, OnnxFile, cpu_session, subgraphs

_LARGEST_SAFE_WEIGHT = 64  # 2 x 255 x 64 fits in 16 bits


class Sums(NamedTuple):
    """How to sum 8-bit products: `widen` keeps them from saturating. `remark` goes after the precision."""

    widen: bool = False
    remark: str = ""
    note: str | None = None


WIDENED = Sums(
    True,
    " (sums without saturation)",
    "The model's INT8 is meant for a GPU, so its sums are kept from saturating, which is slower.",
)
SATURATING = Sums(
    False,
    " (sums may saturate)",
    "This CPU has no VNNI, so the sums of the model's 8-bit weights can saturate, and its accuracy may "
    "be lower here than elsewhere. binfeed quantize --target cpu writes a file that avoids this.",
)


def plan_sums(file: OnnxFile) -> Sums:
    """Decide for a run of `file` on this CPU. One that is meant for a GPU gets a GPU's sums."""
    if not file.narrow_type or not can_saturate(file):
        return Sums()
    import onnx

    graphs = list(subgraphs(onnx.load(file.path, format="protobuf").graph))
    nodes = [node for graph in graphs for node in graph.node]
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    stored |= {node.output[0]: each.t for node in nodes for each in node.attribute if each.HasField("t")}
    signed = {
        name: onnx.numpy_helper.to_array(tensor)
        for name, tensor in stored.items()
        if tensor.data_type == onnx.TensorProto.INT8
    }
    steps = [node.input for node in nodes if node.op_type == "QuantizeLinear"]
    zero_points = [signed.get(inputs[2]) if len(inputs) > 2 else None for inputs in steps]
    if steps and all(zero is not None and not zero.any() for zero in zero_points):
        return WIDENED
    is_quantised_in_graph = any(inputs[0] in stored for inputs in steps)
    return SATURATING if is_quantised_in_graph or any(map(needs_8_bits, signed.values())) else Sums()


def can_saturate(file: Metadata) -> bool:
    """Whether an INT8 file may saturate here. binfeed's own for a CPU keep one factor to 7 bits."""
    return file.metadata.get(INT8_TARGET_KEY) != "cpu" and cpu_saturates()


def needs_8_bits(weights: NDArray[Any]) -> bool:
    """Whether these are weights whose sums can saturate. Zero points have fewer axes."""
    return weights.ndim > 1 and bool((np.abs(weights, dtype=np.int16) > _LARGEST_SAFE_WEIGHT).any())


@cache
def cpu_saturates() -> bool:
    """Try the largest products on ONNX Runtime's kernels, which use the same instructions as OpenVINO's."""
    from onnx import TensorProto, helper, numpy_helper

    side = 16
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["rows", "weights"], ["sums"])],
        "sums",
        [helper.make_tensor_value_info("rows", TensorProto.UINT8, (side, side))],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, (side, side))],
        [numpy_helper.from_array(np.full((side, side), 127, np.int8), "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    [sums] = cpu_session(model.SerializeToString()).run(None, {"rows": np.full((side, side), 255, np.uint8)})
    return bool((sums != side * 255 * 127).any())
