"""The scale and zero point with which an ONNX model quantises its input."""

from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.recipes.quantisation import Quantisation
from binfeed.runtime.models import tflite
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import load_structure, read_onnx_file

_QUANTISING = ("QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMatMul")
_KEEPING_VALUES = ("Identity", "Transpose", "Reshape", "Flatten")


def input_quantisation(path: Path) -> Quantisation | None:
    """Find the one int8 scale and zero point that the model applies to its input first, if it does."""
    from onnx.numpy_helper import to_array

    tensors = {each.name for each in read_onnx_file(path).inputs}
    graph = load_structure(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    found = set()
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.input[:1] and node.input[0] in tensors:
            if node.op_type in _KEEPING_VALUES:
                tensors.add(node.output[0])
            elif node.op_type in _QUANTISING and node.input[1] in constants:
                named = (name for name in node.input[1:3] if name in constants)
                scale, *zero_points = (to_array(constants[name], str(path.parent)) for name in named)
                # Without a zero point, DequantizeLinear takes the input's own type, and QuantizeLinear uint8.
                is_int8 = zero_points[0].dtype == "int8" if zero_points else node.op_type != "QuantizeLinear"
                if scale.size != 1 or not is_int8:
                    return None
                found.add(Quantisation(scale.item(), zero_points[0].item() if zero_points else 0))
    return found.pop() if len(found) == 1 else None


def given_quantisation(text: str) -> Quantisation:
    """Read --quantize: SCALE,ZERO_POINT or an ONNX or TFLite file."""
    if not (text.endswith((".onnx", tflite.SUFFIX)) or Path(text).is_file()):
        return Quantisation.parse(text)
    if tflite.KIND.claims(text):
        spec = tflite.KIND.find(text, ModelOptions()).input
        found = spec.quantisation if spec and spec.dtype == "int8" else None
    else:
        found = input_quantisation(Path(text))
    if found is None:
        raise BinfeedError(
            f"{text} does not begin by quantising its input to int8 with one scale and zero point. "
            "Give --quantize the two numbers that the device's converter reports, such as 0.0187,-14."
        )
    return found
