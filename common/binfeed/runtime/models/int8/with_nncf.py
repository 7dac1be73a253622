"""NNCF's quantisation: asymmetric activations, bias correction, and SmoothQuant for transformers."""

import copy
import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from binfeed.runtime.models.graph import sort_nodes
from binfeed.runtime.models.int8 import Target
from binfeed.runtime.models.int8 import layers as graphs
from binfeed.runtime.models.int8.layers import Feed, Method, Quantise
from binfeed.runtime.models.onnx import import_onnxruntime

import_onnxruntime()
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # or the import itself sends an event
import nncf  # noqa: E402
from nncf.quantization import advanced_parameters as advanced  # noqa: E402

_MOST_BATCHES = 300
_FUSED = ("Relu", "Clip", "BatchNormalization")
_SMOOTHING = 0.5


@dataclass(frozen=True)
class _Again:
    """Feeds that NNCF can read once for each of its steps, without holding them."""

    feeds: Callable[[], Iterable[Feed]]

    def __iter__(self) -> Iterator[Feed]:
        return iter(self.feeds())


def _objection(model: Any, _target: Target) -> str | None:
    has_halves = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
    return "it takes only float32" if has_halves else None


def _calibrate(model: Any, feeds: Callable[[], Iterable[Feed]], target: Target) -> Quantise:
    graph, for_gpu = model.graph, target == "tensorrt"
    layers = graphs.layers(graph)
    adds = {add.name: skip for add, skip in graphs.residual_adds(graph, layers)}
    quantised = {node.name for node in layers} | (set() if for_gpu else adds.keys())
    # Left to itself, it also quantises gates and pools, which costs a MobileNet most of its answers.
    others = [node.name for node in graph.node if node.name not in quantised and node.op_type not in _FUSED]
    is_transformer = graphs.is_transformer(graph)
    settings = advanced.AdvancedQuantizationParameters(
        overflow_fix=advanced.OverflowFix.DISABLE if for_gpu else advanced.OverflowFix.ENABLE,
        activations_quantization_params=advanced.QuantizationParameters(
            per_channel=False if for_gpu else None
        ),
        smooth_quant_alphas=advanced.AdvancedSmoothQuantParameters(matmul=_SMOOTHING),
        backend_params={"compress_weights": not for_gpu},
    )
    with redirect_stdout(io.StringIO()):
        whole = nncf.quantize(
            copy.deepcopy(model),
            nncf.Dataset(_Again(feeds)),
            preset=nncf.QuantizationPreset.PERFORMANCE if for_gpu else nncf.QuantizationPreset.MIXED,
            subset_size=_MOST_BATCHES,
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            ignored_scope=nncf.IgnoredScope(names=others, validate=False),
            advanced_parameters=settings,
        )
    if for_gpu:
        _make_signed(whole.graph)
    graphs.state_axes(whole.graph)

    def quantise(keep_float: Collection[str]) -> Any:
        result, kept = copy.deepcopy(whole), {*keep_float}
        outputs = {node.output[0] for node in graph.node if node.name in kept}
        # An Add that follows holds a layer's bias, or would be fused with it.
        kept |= {
            node.name for node in graph.node if node.op_type == "Add" and outputs.intersection(node.input)
        }
        graphs.restore(result.graph, graph, kept)
        sort_nodes(result.graph)
        return result

    return quantise


def _make_signed(graph: Any) -> None:
    """Give each tensor that is never negative the same range in int8, since TensorRT has no uint8."""
    weights = graphs.weights_of(graph)
    for scale, zero in {tuple(node.input[1:]) for node in graph.node if node.op_type == "QuantizeLinear"}:
        if weights[zero].data_type == onnx.TensorProto.UINT8:
            steps = numpy_helper.to_array(weights[scale]) * np.float32(255 / 127)
            weights[scale].CopyFrom(numpy_helper.from_array(steps, scale))
            weights[zero].CopyFrom(numpy_helper.from_array(np.zeros(steps.shape, np.int8), zero))


METHOD = Method(_calibrate, _objection)
