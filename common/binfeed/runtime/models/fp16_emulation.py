"""Runs a float16 graph on a CPU as a GPU would: each node sums in float32, and its result is rounded.

CPU runtimes keep the values between float16 nodes in float32, where 128,000 passes unharmed. ONNX Runtime
does honour a written cast to float16 and back, which OpenVINO removes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from binfeed.core.files import cache_folder, writing
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.fp16 import LARGEST_FLOAT16, MASK_VALUE
from binfeed.runtime.models.graph import add_outputs, set_items, tensor_types
from binfeed.runtime.models.onnx import LARGEST_FILE, cpu_session, subgraphs

_ROUNDS_TO_INFINITY = 65_520.0
_NO_ARITHMETIC = {"Cast", "CastLike", "Identity", "Shape", "Size", "If", "Loop", "Scan"}


class Overflow(NamedTuple):
    """A node whose result reaches `value`, in magnitude, and so is infinite in float16."""

    node: str
    value: float

    def __str__(self) -> str:
        reached = f"reaches {self.value:,.0f}" if math.isfinite(self.value) else "is not finite"
        return f"float16 overflows at the node {self.node}, whose result {reached} (the limit is 65,504)"


class _Watched(NamedTuple):
    """A float16 tensor. The graph's output `peak` is its largest magnitude before it is rounded."""

    node: str
    op: str
    inputs: Sequence[str]
    peak: str


class RoundingSession:
    """A model on ONNX Runtime's CPU provider, with every float16 tensor really rounded. It edits `model`.

    A graph without float16 runs as it is. `name` is the model's, for errors.
    """

    def __init__(self, model: Any, name: object) -> None:
        self._name = name
        fault = f"ONNX Runtime cannot load {name} to follow its nodes"
        with failing_as(fault, "Export it with ONNX's own operators."):
            types = tensor_types(model)
            graphs = subgraphs(model.graph)
            self._watched = _add_rounding(next(graphs), types, watch=True)
            for inner in graphs:
                _add_rounding(inner, types, watch=False)
            self._session = _open(model)

    def run(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> tuple[dict[str, NDArray[Any]], list[Overflow]]:
        """Give the outputs, and in the graph's order the nodes that overflowed from finite inputs."""
        peak_names = [each.peak for each in self._watched.values()]
        with failing_as(f"{self._name} failed on ONNX Runtime", "Check that it takes this set."):
            values = self._session.run([*outputs, *peak_names], dict(inputs))
        results = dict(zip(outputs, values, strict=False))
        peaks = dict(zip(self._watched, map(float, values[len(outputs) :]), strict=True))
        return results, list(self._overflows(peaks, results))

    def _overflows(self, peaks: dict[str, float], results: dict[str, NDArray[Any]]) -> Iterator[Overflow]:
        for tensor, (node, op, inputs, _) in self._watched.items():
            if peaks[tensor] < _ROUNDS_TO_INFINITY:
                continue
            read = [peaks[name] for name in inputs if name in peaks]
            is_inherited = not all(peak < _ROUNDS_TO_INFINITY for peak in read)
            # Attention adds the most negative number as a mask, and means minus infinity by it.
            is_mask = op == "Add" and LARGEST_FLOAT16 in read
            # So may log(0), or a float32 mask that is cast down, where the outputs are none the worse.
            is_meant = not peaks[tensor] < -MASK_VALUE and all(
                np.isfinite(each).all() for each in results.values() if each.dtype.kind == "f"
            )
            if node and not (is_inherited or is_mask or is_meant):
                yield Overflow(node, peaks[tensor])


def _add_rounding(graph: Any, types: Mapping[str, int], *, watch: bool) -> dict[str, _Watched]:
    """Put each float16 node between casts to float32 and back, and with `watch`, output its peak."""
    nodes: list[Any] = []
    watched: dict[str, _Watched] = {}
    producers: dict[str, str] = {}

    def add(op: str, source: str, result: str, **attributes: int) -> str:
        nodes.append(helper.make_node(op, [source], [result], **attributes))
        return result

    def widened(name: str, reader: str) -> str:
        return add("Cast", name, f"{name}:float32:{reader}", to=TensorProto.FLOAT)

    def add_peak(name: str, unrounded: str, node: str, op: str = "", inputs: Sequence[str] = ()) -> None:
        peak = add("ReduceMax", add("Abs", unrounded, f"{name}:abs"), f"{name}:peak", keepdims=0)
        watched[name] = _Watched(node, op, inputs, peak)

    for node in list(graph.node):
        inputs, outputs = list(node.input), list(node.output)
        halves = [name for name in dict.fromkeys(inputs) if types.get(name) == TensorProto.FLOAT16]
        # A cast that overflows does so with another node's result.
        producer = producers.get(inputs[0], node.name) if node.op_type in ("Cast", "Identity") else node.name
        producers |= dict.fromkeys(outputs, producer)
        for name in (name for name in halves if watch and name not in watched):  # weights and inputs
            add_peak(name, widened(name, "peak"), "")
        all_tensors = all(name in types for name in (*inputs, *outputs) if name)
        computes = bool(halves) and all_tensors and node.op_type not in _NO_ARITHMETIC
        results = [name for name in outputs if types.get(name) == TensorProto.FLOAT16]
        if computes:
            wide = {name: widened(name, next(filter(None, outputs))) for name in halves}
            node.input[:] = [wide.get(name, name) for name in inputs]
            node.output[:] = [f"{name}:unrounded" if name in results else name for name in outputs]
        nodes.append(node)
        for name in results:
            if computes:
                add("Cast", f"{name}:unrounded", name, to=TensorProto.FLOAT16)
            if watch and node.op_type != "Constant":
                source = f"{name}:unrounded" if computes else inputs[0] if node.op_type == "Cast" else name
                add_peak(name, widened(source, f"{name}:peak"), producer, node.op_type, halves)
    set_items(graph.node, nodes)
    if watch:
        add_outputs(graph, [each.peak for each in watched.values()])
    return watched


def _open(model: Any) -> Any:
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < LARGEST_FILE // 2:
        return cpu_session(model.SerializeToString(), as_written=True)
    folder = cache_folder("models")
    with writing(folder), TemporaryDirectory(dir=folder) as scratch:  # a protobuf ends at 2 GiB
        onnx.save(model, Path(scratch, "model.onnx"), save_as_external_data=True, location="weights")
        return cpu_session(Path(scratch, "model.onnx"), as_written=True)
