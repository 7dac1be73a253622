"""Where an ONNX graph gets its Q/DQ nodes. ONNX Runtime's quantiser finds the ranges and the scales.

A layer here is a node with constant weights that 8-bit hardware speeds up. Every other node stays in float,
though it may read a tensor that was quantised for a layer.
"""

import copy
import io
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator

from binfeed.core.errors import BinfeedError, first_line
from binfeed.runtime.models.graph import set_items, sort_nodes, tensor_types, used_tensors, with_outputs
from binfeed.runtime.models.onnx import cpu_session, import_onnxruntime, opset_of

import_onnxruntime()  # switches its telemetry off
from onnxruntime.quantization import QDQQuantizer, QuantType, calibrate, quant_utils  # noqa: E402

_CONVOLUTIONS = ("Conv", "ConvTranspose")
LAYER_TYPES = (*_CONVOLUTIONS, "Gemm", "MatMul")
_ACTIVATIONS = ("Relu", "Clip")
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_WEIGHT_STEPS = ("Constant", "Identity", "Transpose", "Cast")
_PER_CHANNEL_OPSET, _FLOAT16_SCALES_OPSET = 13, 19
_BINS, _MOST_BINS = 2048, 1 << 18
_RANGE_PERCENTILE, _SEVEN_BIT_PERCENTILE = 99.999, 99.9


def prepared(model: Any, *, float16: bool) -> Any:
    """Give the model with its weights as initializers, known types, and an opset that suffices."""
    least = _FLOAT16_SCALES_OPSET if float16 else _PER_CHANNEL_OPSET
    if (opset_of(model) or least) < least:
        try:
            model = version_converter.convert_version(model, least)
        except RuntimeError as error:
            cause = first_line(error).rpartition(" failed: ")[2]  # without the assertion's C++
            raise BinfeedError(
                f"INT8 needs opset {least}, and ONNX cannot convert the model from opset {opset_of(model)}: "
                f"{cause}. Export it again, in opset {least} or later."
            ) from error
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, True))
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in _WEIGHT_STEPS and set(node.input) <= weights.keys():
            inputs = {name: numpy_helper.to_array(weights[name]) for name in node.input}
            [value] = ReferenceEvaluator(node, opsets={"": opset_of(model) or least}).run(None, inputs)
            weights[node.output[0]] = numpy_helper.from_array(value, node.output[0])
            graph.initializer.append(weights[node.output[0]])
    set_items(graph.node, [node for node in graph.node if node.output[0] not in weights])
    del graph.value_info[:]
    types = tensor_types(model)  # ONNX's own inference stops at another domain's operator
    inner = {name for node in graph.node for name in node.output} - {each.name for each in graph.output}
    graph.value_info.extend(
        helper.make_tensor_value_info(name, types[name], None) for name in sorted(inner & types.keys())
    )
    return model


def layers(graph: Any) -> list[Any]:
    """List the nodes to quantise, in the graph's order."""
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if node.op_type in LAYER_TYPES
        and node.input[0] not in weights
        and (weight := weights.get(node.input[1])) is not None
        and weight.data_type in floats
        and (node.op_type != "MatMul" or len(weight.dims) == 2)
    ]


def collect_histograms(model: Any, feeds: Iterable[Mapping[str, NDArray[Any]]]) -> Any:
    """Count the magnitudes in each tensor that may be quantised. A batch is forgotten once it is counted."""
    # A CPU's include a GPU's.
    names = list(dict.fromkeys(_tensors_to_quantise(model.graph, layers(model.graph), (), for_gpu=False)))
    session = cpu_session(with_outputs(copy.deepcopy(model), names).SerializeToString())
    collector = calibrate.HistogramCollector("percentile", True, _BINS, None, _RANGE_PERCENTILE, None)
    for feed in feeds:
        for name, values in zip(names, session.run(names, feed), strict=True):
            peak = np.abs(values).max(initial=0)
            if not np.isfinite(peak):
                raise BinfeedError(
                    f"The model gives NaN or infinite values in {name}, which then has no range. "
                    "Check the weights and the calibration set's normalisation."
                )
            # Bins keep their first width, so after a nearly blank sample there would be billions.
            if name in collector.histogram_dict and peak > collector.histogram_dict[name][1][1] * _MOST_BINS:
                del collector.histogram_dict[name]
            collector.collect_absolute_value({name: values.astype(np.float32, copy=False)})
    return collector


def _ranges(histograms: Any, dtypes: Mapping[str, Any], seven_bits: Collection[str]) -> Any:
    """Give each tensor's range. Those in `seven_bits` get room above, so that few values use the eighth bit.

    A CPU without VNNI adds pairs of products in 16 bits, which holds any two 7-bit values by 8-bit weights.
    """

    def within(percentile: float) -> Any:
        histograms.percentile = percentile
        with redirect_stdout(io.StringIO()):
            return histograms.compute_percentile()

    whole, usual = within(_RANGE_PERCENTILE), within(_SEVEN_BIT_PERCENTILE)
    ranges = {}
    for name, dtype in dtypes.items():
        low, high = min(whole[name][0], 0), whole[name][1]
        if name in seven_bits:
            high = max(high, 2 * usual[name][1] - low)
        ranges[name] = (np.array(low, dtype), np.array(high, dtype))
    return calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ranges)


def quantised(model: Any, histograms: Any, keep_float: Collection[str], *, for_gpu: bool) -> Any:
    """Give a copy with Q/DQ nodes. Nodes in `keep_float` read their inputs and weights as they were."""
    graph = model.graph
    chosen = [node for node in layers(graph) if node.name not in keep_float]
    tensors = _tensors_to_quantise(graph, chosen, keep_float, for_gpu=for_gpu)
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    dtypes = {name: helper.tensor_dtype_to_np_dtype(types[name]) for name in tensors}
    ranges = _ranges(histograms, dtypes, () if for_gpu else {node.input[0] for node in chosen})
    draft = copy.deepcopy(model)
    draft.graph.value_info.extend(draft.graph.output)
    del draft.graph.output[:]  # or an output that a layer reads would be quantised too
    quant_utils.add_infer_metadata(draft)  # its types are known, so it need not go through the disk
    quantiser = QDQQuantizer(
        draft,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if for_gpu else QuantType.QUInt8,
        tensors_range=ranges,
        nodes_to_quantize=[node.name for node in chosen],
        nodes_to_exclude=[],
        op_types_to_quantize=LAYER_TYPES,
        extra_options={
            "OpTypesToExcludeOutputQuantization": LAYER_TYPES,
            "ActivationSymmetric": for_gpu,
            "AddQDQPairToWeight": for_gpu,
            "QuantizeBias": not for_gpu,
        },
    )
    for name in tensors:
        quantiser.quantize_activation_tensor(name)
    result = quantiser.quantize_model()
    result.graph.output.extend(model.graph.output)
    _restore(result.graph, model.graph, keep_float)
    for node in result.graph.node:
        # The default has changed, and TensorRT's parser has its own.
        if node.op_type in _QDQ and not any(each.name == "axis" for each in node.attribute):
            node.attribute.append(helper.make_attribute("axis", 0))
    sort_nodes(result.graph)
    return result


def _tensors_to_quantise(
    graph: Any, chosen: list[Any], keep_float: Collection[str], *, for_gpu: bool
) -> list[str]:
    """Name the layers' inputs, and the other tensors that a runtime needs quantised to fuse a convolution.

    TensorRT needs the skip input of a residual Add. A CPU's kernels also write integers, so they need the
    outputs of the convolution and of the Add, after any ReLU.
    """
    depth: dict[str, int] = defaultdict(int)
    readers, inputs = defaultdict(list), {each.name for each in graph.input}
    for node in graph.node:
        depth.update(dict.fromkeys(node.output, 1 + max((depth[name] for name in node.input), default=0)))
        for name in node.input:
            readers[name].append(node)

    def after(tensor: str, kinds: Collection[str]) -> str:
        only, *others = readers[tensor] or [None]
        return str(only.output[0]) if only and not others and only.op_type in kinds else tensor

    tensors = [node.input[0] for node in chosen]
    for output in (node.output[0] for node in chosen if node.op_type in _CONVOLUTIONS):
        if not for_gpu:
            tensors.append(after(output, _ACTIVATIONS))
        branch = after(output, ["BatchNormalization"])
        for add in readers[branch]:
            if add.op_type == "Add" and add.name not in keep_float:
                skip, deeper = sorted(add.input, key=lambda name: depth[name])
                if deeper == branch and (depth[skip] or skip in inputs):  # a constant is no skip
                    tensors += [skip] if for_gpu else [skip, after(add.output[0], _ACTIVATIONS)]
    return tensors


def _restore(graph: Any, original: Any, keep_float: Collection[str]) -> None:
    """Give the kept nodes their first inputs, and drop whatever nothing then reads."""
    inputs = {node.name: node.input for node in original.node if node.name in keep_float}
    for node in graph.node:
        if node.name in inputs:
            node.input[:] = inputs[node.name]
    for kind in reversed(_QDQ):  # an unread DQ goes first, and then its Q
        used = used_tensors(graph)
        set_items(graph.node, [node for node in graph.node if node.op_type != kind or node.output[0] in used])
    used = used_tensors(graph) - {name for node in graph.node for name in node.output}
    weights = {each.name: each for each in (*original.initializer, *graph.initializer) if each.name in used}
    set_items(graph.initializer, list(weights.values()))
    del graph.value_info[:]
