"""ONNX Runtime's static quantisation, with each range up to a percentile. It also takes float16 graphs."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from onnx import helper

from binfeed.core.errors import BinfeedError
from binfeed.runtime.models.graph import sort_nodes, with_outputs
from binfeed.runtime.models.int8 import LAYER_TYPES, Target
from binfeed.runtime.models.int8 import layers as graphs
from binfeed.runtime.models.int8.layers import CONVOLUTIONS, Feed, Method, Quantise, layers
from binfeed.runtime.models.onnx import cpu_session, import_onnxruntime

import_onnxruntime()  # switches its telemetry off
from onnxruntime.quantization import QDQQuantizer, QuantType, calibrate, quant_utils  # noqa: E402

_ACTIVATIONS = ("Relu", "Clip")
_BINS, _MOST_BINS = 2048, 1 << 18
_RANGE_PERCENTILE, _SEVEN_BIT_PERCENTILE = 99.999, 99.9
_JUST_ABOVE = 1.001


def _calibrate(model: Any, feeds: Callable[[], Iterable[Feed]], target: Target) -> Quantise:
    histograms = collect_histograms(model, feeds())
    return lambda keep_float: quantised(model, histograms, keep_float, for_gpu=target == "tensorrt")


def collect_histograms(model: Any, feeds: Iterable[Feed]) -> Any:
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
            # The last bin's edge can round to below a new peak, which would then not be counted.
            padded = np.append(values.astype(np.float32, copy=False), np.float32(peak) * _JUST_ABOVE)
            collector.collect_absolute_value({name: padded})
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
            "AddQDQPairToWeight": for_gpu,  # weights stay floats, for TensorRT to convert
            "QuantizeBias": not for_gpu,
        },
    )
    for name in tensors:
        quantiser.quantize_activation_tensor(name)
    result = quantiser.quantize_model()
    result.graph.output.extend(model.graph.output)
    graphs.restore(result.graph, model.graph, keep_float)
    graphs.state_axes(result.graph)
    sort_nodes(result.graph)
    return result


def _tensors_to_quantise(
    graph: Any, chosen: list[Any], keep_float: Collection[str], *, for_gpu: bool
) -> list[str]:
    """Name the layers' inputs, and the other tensors that a runtime needs quantised to fuse a convolution.

    TensorRT needs the skip input of a residual Add. A CPU's kernels also write integers, so they need the
    outputs of the convolution and of the Add, after any ReLU.
    """
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def activated(tensor: str) -> str:
        only, *others = readers[tensor] or [None]
        return str(only.output[0]) if only and not others and only.op_type in _ACTIVATIONS else tensor

    tensors = [node.input[0] for node in chosen]
    if not for_gpu:  # but a head's stay in float, where boxes would share a scale with scores
        outputs = (activated(node.output[0]) for node in chosen if node.op_type in CONVOLUTIONS)
        tensors += sorted(graphs.before_a_layer(graph).intersection(outputs))
    for add, skip in graphs.residual_adds(graph, chosen):
        if add.name not in keep_float:
            tensors += [skip] if for_gpu else [skip, activated(add.output[0])]
    return tensors


METHOD = Method(_calibrate)
