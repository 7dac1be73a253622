"""ONNX Runtime's dynamic quantisation: a CPU finds each MatMul's range anew for every batch."""

import copy
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import onnx

from binfeed.runtime.models.int8 import Target
from binfeed.runtime.models.int8.layers import Feed, Method, Quantise, is_transformer, layers
from binfeed.runtime.models.onnx import import_onnxruntime

import_onnxruntime()  # switches its telemetry off
from onnxruntime.quantization import quantize_dynamic  # noqa: E402


def _objection(model: Any, target: Target) -> str | None:
    if target != "cpu":
        return "TensorRT cannot run it"
    if any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer):
        return "it takes only float32"
    return None if is_transformer(model.graph) else "it is for models that are mostly MatMul layers"


def _calibrate(model: Any, _feeds: Callable[[], Iterable[Feed]], _target: Target) -> Quantise:
    def quantise(keep_float: Collection[str]) -> Any:
        chosen = {node.name for node in layers(model.graph)} - set(keep_float)
        # It turns each Gemm into a MatMul of another name, before it reads what to leave out.
        renamed = {f"{node.name}_MatMul": node.name for node in model.graph.node if node.op_type == "Gemm"}
        names = [*renamed, *(node.name for node in model.graph.node)]
        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(
                copy.deepcopy(model),
                path := Path(folder, "int8.onnx"),
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,  # sums of 7-bit weights cannot saturate on any CPU
                nodes_to_exclude=[name for name in names if renamed.get(name, name) not in chosen],
            )
            result = onnx.load(path)
        for node in result.graph.node:
            node.name = renamed.get(node.name, node.name)
        return result

    return quantise


METHOD = Method(_calibrate, _objection)
