"""Ranks a port's layers by the error that each one adds.

Error that merely flows through a layer grows with depth, and would always blame the end. So each layer of the
port is given the reference's own inputs, and its result is held against the reference's.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import ChannelSums
from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.runtime.models.fp16 import LARGEST_FLOAT16, MASK_VALUE
from binfeed.runtime.models.fp16_emulation import Overflow, RoundingSession
from binfeed.runtime.models.graph import (
    load_model,
    module_paths,
    producers_of,
    reads,
    tensor_types,
    with_outputs,
)
from binfeed.runtime.models.int8.layers import before_a_layer
from binfeed.runtime.models.onnx import OnnxFile
from binfeed.runtime.views import Feed, filled, regroup

SAMPLES = 32
FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

_CONVERSIONS = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_NEAR_OVERFLOW = LARGEST_FLOAT16 / 2  # other samples will reach further than these few
_OUTPUT_CAST = 1e-3  # the most error that casting an output to float16 adds
_ALONE = ":alone"

Precision = Literal["quantised", "float16", "float"]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One of the reference's nodes, the `depth`th of those compared. `precision` is the port's for it.

    `error` is the norm of the difference that the port's node makes on the reference's inputs, over the norm
    of the reference's result. It includes the Q/DQ or casts of the node's inputs and weights. A result that
    is not finite gets the largest error of all, and at least 1. `accumulated` is the same share with the port
    run whole, or None if that is not finite. `peak` is the largest magnitude in the reference's result, and
    `overflow` the one in the port's, if that is too much for float16. `module` is its path in PyTorch, if the
    export tells. In outputs that were joined, `error` is that of the small channels where that is larger.
    """

    node: str
    module: str | None
    op: str
    error: float
    accumulated: float | None
    depth: int
    precision: Precision
    peak: float
    overflow: float | None


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The `layers` that both models have, the most to blame first, out of `reference_layers`.

    `output_error` is the worst output's `accumulated`. The port's `altered_outputs` get most of theirs after
    the last layer, and its `unmatched_outputs` have no like in the reference. `overflow` is the first in the
    port run whole, and `beyond_float16` then names the nodes around the reference's largest values.
    """

    layers: list[Layer]
    reference_layers: int
    samples: int
    output_error: float | None
    altered_outputs: list[str]
    unmatched_outputs: list[str]
    overflow: Overflow | None
    beyond_float16: list[str]


class _Pair:
    """The result of one of the reference's nodes, its counterpart in the port, and how they have differed."""

    def __init__(self, tensor: str, port_tensor: str, node: str = "", op: str = "") -> None:
        self.node, self.op, self.tensor, self.port_tensor = node, op, tensor, port_tensor
        self.port_nodes: set[str] = set()  # those between the port's paired tensors and this one
        self.port_reads: set[str] = set()
        self.precision: Precision = "float"
        self.module: str | None = None
        self.channels: dict[int, ChannelSums] | None = None  # by axis, where small ones may be decisive
        self.peak = 0.0
        self._squares = {"expected": 0.0, "alone": 0.0, "whole": 0.0}

    def add(self, expected: NDArray[Any], alone: NDArray[Any], whole: NDArray[Any]) -> None:
        if not expected.size or expected.shape != alone.shape:  # such as a list of boxes
            return
        expected = expected.astype(np.float32, copy=False)
        whole = whole if whole.shape == alone.shape else alone
        low, high = float(expected.min()), float(expected.max())
        if not (low > MASK_VALUE / 2 and high < math.inf):  # a mask is minus infinity in any precision
            counts = (expected > MASK_VALUE / 2) & (expected < math.inf)
            self.add(expected[counts], alone[counts], whole[counts])
            return
        self.peak = max(self.peak, high, -low)
        if self.channels is not None and expected.ndim > 1:
            for axis in (1, -1):
                self.channels.setdefault(axis, ChannelSums(axis)).add(expected, alone - expected)
        for name, values in zip(self._squares, (expected, alone - expected, whole - expected), strict=True):
            self._squares[name] += float(np.vdot(values, values))

    def error(self, run: Literal["alone", "whole"]) -> float | None:
        if not (squares := self._squares[run]) < math.inf:
            return None
        small = [each.small_error() or 0 for each in (self.channels or {}).values() if run == "alone"]
        return max([math.sqrt(squares / (self._squares["expected"] or squares or 1)), *small])


def spread_samples(batch_set: BatchSet, model: OnnxFile, count: int = SAMPLES) -> Iterator[NDArray[Any]]:
    """Yield batches of one sample, or one view, from all over a set, since it may be in order of class.

    A sample that is not finite is refused, and so is one from a damaged file.
    """
    single_views = Feed(batch_set, model.inputs[0].shape).splits_views
    total = batch_set.sample_count
    indices = np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()
    batch_set.require_intact(indices)
    for index in indices:
        place, row = divmod(index, batch_set.batch_size)
        sample = batch_set[place].data[row]
        if not np.isfinite(sample).all():
            raise BinfeedError(
                f"{batch_set.path} holds NaN or infinite values, in {printable(batch_set.sources[index])}. "
                "Check its normalisation, or what it was imported from, and make it again."
            )
        yield np.array(sample[index % len(sample)] if single_views else sample)[None]


def rank_layers(reference: OnnxFile, port: OnnxFile, batches: Iterable[NDArray[Any]]) -> Ranking:
    """Rank the layers of `port`, a quantised, converted or edited copy of `reference`, on `batches`.

    Samples run one at a time, unless a model's batch is fixed, so memory does not grow with their number.
    """
    rows = _batch_size(reference, port)
    model, ported = load_model(reference), load_model(port)
    nodes, port_types = _layer_nodes(model), tensor_types(ported)
    pairs = _pair_up(nodes, model.graph, ported.graph, port_types)
    _require_pairs(pairs, reference, port)
    joined, modules = _joined_outputs(model.graph), module_paths(model.graph)
    for pair in pairs:
        pair.module, pair.channels = modules.get(pair.node), {} if pair.tensor in joined else None
    ends = _pair_outputs(model, ported, pairs)
    ours = list(dict.fromkeys(pair.tensor for pair in (*pairs, *ends)))
    theirs = list(dict.fromkeys(pair.port_tensor for pair in (*pairs, *ends)))
    reference_session = RoundingSession(with_outputs(model, ours), reference.path)
    whole = RoundingSession(with_outputs(ported, theirs), port.path)
    del model, ported
    alone, first_overflow, samples = None, None, 0
    overflows: dict[str, float] = {}
    compared: set[_Pair] = set()
    for real in regroup(batches, rows):
        batch, samples = filled(real, rows), samples + len(real)
        feed = {port.inputs[0].name: batch.astype(port.inputs[0].dtype, copy=False)}
        expected, _ = reference_session.run({reference.inputs[0].name: batch}, ours)
        port_results, in_whole = whole.run(feed, theirs)
        _require_numbers(reference, [end.tensor for end in ends], expected)
        if alone is None:  # only a run tells every shape
            pairs = [
                pair for pair in pairs if expected[pair.tensor].shape == port_results[pair.port_tensor].shape
            ]
            _require_pairs(pairs, reference, port)
            alone = RoundingSession(_cut(load_model(port), pairs, port_types), port.path)
        with np.errstate(over="ignore", invalid="ignore"):
            for pair in pairs:
                feed[pair.port_tensor] = np.asarray(
                    expected[pair.tensor], port_results[pair.port_tensor].dtype
                )
            own, in_alone = alone.run(feed, [pair.port_tensor + _ALONE for pair in pairs])
            for pair in pairs:
                pair.add(
                    expected[pair.tensor], own[pair.port_tensor + _ALONE], port_results[pair.port_tensor]
                )
            for end in ends:
                reference_end, port_end = (
                    np.squeeze(expected[end.tensor]),
                    np.squeeze(port_results[end.port_tensor]),
                )
                if reference_end.shape == port_end.shape:
                    end.add(reference_end, port_end, port_end)
                    compared.add(end)
        first_overflow = first_overflow or next(iter(in_whole), None)
        for node, value in in_alone:
            overflows[node] = max(overflows.get(node, 0), value)
    layers = _ranked(pairs, overflows)
    if layers[0].overflow:  # over all samples, and under the reference's name
        first_overflow = Overflow(layers[0].node, layers[0].overflow)
    errors = [pair.error("whole") for pair in compared or pairs[-1:]]
    return Ranking(
        layers=layers,
        reference_layers=len({node.name for node in nodes.values()}),
        samples=samples,
        output_error=None if None in errors else max(filter(None, errors), default=0.0),
        altered_outputs=[end.port_tensor for end in ends if _is_altered(end, pairs)],
        unmatched_outputs=[end.port_tensor for end in ends if end not in compared],
        overflow=first_overflow,
        beyond_float16=_beyond_float16(pairs) if first_overflow else [],
    )


def _batch_size(reference: OnnxFile, port: OnnxFile) -> int:
    fixed = {size for file in (reference, port) for size in file.inputs[0].shape[:1] if size}
    if len(fixed) > 1:
        raise BinfeedError(
            f"{reference.path} takes {reference.inputs[0]}, and {port.path} takes {port.inputs[0]}. "
            "Export one of them with a dynamic batch."
        )
    return max(fixed, default=1)


def _layer_nodes(model: Any) -> dict[str, Any]:
    """Find the node that gives each float activation. Casts and Q/DQ belong to the layer that reads them."""
    types, outputs = tensor_types(model), {each.name for each in model.graph.output}
    activations, nodes = {each.name for each in model.graph.input}, {}
    for node in model.graph.node:
        if activations.intersection(reads(node)):
            activations.update(node.output)
            for name in node.output:
                if types.get(name) in FLOATS and (node.op_type not in _CONVERSIONS or name in outputs):
                    nodes[name] = node
    return nodes


def _joined_outputs(graph: Any) -> set[str]:
    """Name the tensors from a Concat on that no layer reads, such as a detector's boxes beside its scores."""
    joined, inner = set[str](), before_a_layer(graph)
    for node in graph.node:
        if node.op_type == "Concat" or joined.intersection(node.input):
            joined.update(set(node.output) - inner)
    return joined


def _pair_up(nodes: Mapping[str, Any], graph: Any, port: Any, port_types: Mapping[str, int]) -> list[_Pair]:
    """Find each result in the port: by its own name, else by its node's, else as the output in its place."""
    producers = {name: node for node in port.node for name in node.output if port_types.get(name) in FLOATS}
    named = {node.name: node for node in port.node}
    found = {name: name for name in nodes if name in producers}
    for name, node in nodes.items():
        # ONNX Runtime's quantiser drops a ReLU that a Q node does anyway, and gives its name to its input.
        if node.op_type in ("Relu", "Clip") and name in found:
            before = nodes.get(node.input[0])
            if before and before.op_type == producers[name].op_type and node.input[0] not in found:
                found[node.input[0]] = found.pop(name)
    twins = [
        pair
        for node in nodes.values()
        if node.name in named and named[node.name].op_type == node.op_type
        for pair in zip(node.output, named[node.name].output, strict=False)
    ]
    ends = [(ours.name, theirs.name) for ours, theirs in zip(graph.output, port.output, strict=False)]
    taken = set(found.values())
    for name, theirs in (*twins, *ends):
        if name in nodes and name not in found and theirs in producers and theirs not in taken:
            found[name] = theirs
            taken.add(theirs)
    # Where the port has fused nodes, such as a Conv and its BatchNormalization, it keeps the first name.
    by_name = {node.name: node for node in nodes.values() if found.keys().isdisjoint(node.output)}
    owners = {
        name: by_name.get(producers[found[name]].name, node) for name, node in nodes.items() if name in found
    }
    return [_Pair(name, found[name], node.name, node.op_type) for name, node in owners.items()]


def _pair_outputs(model: Any, port: Any, pairs: Sequence[_Pair]) -> list[_Pair]:
    """Pair the real outputs that hold numbers: as their layers are, else by name, else in their order."""
    ours, theirs = (
        [
            output.name
            for output in each.graph.output
            if output.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
        ]
        for each in (model, port)
    )
    paired = {pair.tensor: pair.port_tensor for pair in pairs}
    found = {name: twin for name in ours if (twin := paired.get(name, name)) in theirs}
    left = [name for name in theirs if name not in found.values()]
    found |= zip([name for name in ours if name not in found], left, strict=False)
    return [_Pair(*names) for names in found.items()]


def _is_altered(end: _Pair, pairs: Sequence[_Pair]) -> bool:
    """Whether an output is much further from the reference's than the result of the layer behind it."""
    errors = [pair.error("whole") for pair in pairs if pair.tensor == end.tensor]
    if not errors or errors[0] is None:
        return False
    error = end.error("whole")
    return error is None or error > 2 * errors[0] + _OUTPUT_CAST


def _require_numbers(
    reference: OnnxFile, outputs: Sequence[str], results: Mapping[str, NDArray[Any]]
) -> None:
    for name in outputs:
        if np.isnan(results[name]).any():
            raise BinfeedError(
                f"The reference {reference.path} itself gives NaN in {printable(name)}, so no layer of the "
                "port can be blamed. Check its weights and the set's normalisation."
            )


def _require_pairs(pairs: Sequence[_Pair], reference: OnnxFile, port: OnnxFile) -> None:
    if not pairs:
        raise BinfeedError(
            f"{port.path} has no float tensor with the name and shape of one in {reference.path}. "
            "Give a port that was quantised, converted or edited from that very file."
        )


def _cut(model: Any, pairs: Sequence[_Pair], types: Mapping[str, int]) -> Any:
    """Make each paired tensor its readers' input and its node's output, and note what lies between."""
    paired = {pair.port_tensor for pair in pairs}
    producers = producers_of(model.graph)
    for pair in pairs:
        between, waiting = {}, [producers[pair.port_tensor]]
        while waiting:
            if (node := waiting.pop()).name not in between:
                between[node.name] = node
                pair.port_reads |= paired.intersection(reads(node))
                waiting += [
                    producers[name] for name in reads(node) if name in producers and name not in paired
                ]
        pair.port_nodes = set(between)
        if any(node.op_type.endswith(("DequantizeLinear", "Integer")) for node in between.values()):
            pair.precision = "quantised"
        elif any(types.get(name) == TensorProto.FLOAT16 for n in between.values() for name in n.output):
            pair.precision = "float16"
    for node in model.graph.node:
        node.output[:] = [name + _ALONE if name in paired else name for name in node.output]
    del model.graph.value_info[:]
    model.graph.input.extend(helper.make_tensor_value_info(name, types[name], None) for name in paired)
    return with_outputs(model, [pair.port_tensor + _ALONE for pair in pairs])


def _ranked(pairs: Sequence[_Pair], overflows: Mapping[str, float]) -> list[Layer]:
    largest = max(1.0, *(pair.error("alone") or 0.0 for pair in pairs))
    depths = {node: depth for depth, node in enumerate(dict.fromkeys(pair.node for pair in pairs), 1)}
    layers = []
    for pair in pairs:
        reached = [value for node, value in overflows.items() if node in pair.port_nodes and value < math.inf]
        error = pair.error("alone")
        layers.append(
            Layer(
                node=pair.node,
                module=pair.module,
                op=pair.op,
                error=largest if error is None or reached else error,
                accumulated=pair.error("whole"),
                depth=depths[pair.node],
                precision=pair.precision,
                peak=pair.peak,
                overflow=max(reached, default=None),
            )
        )
    worst: dict[str, Layer] = {}  # of a node's several results
    for layer in sorted(layers, key=lambda layer: (-layer.error, not layer.overflow, layer.depth)):
        worst.setdefault(layer.node, layer)
    return list(worst.values())


def _beyond_float16(pairs: Sequence[_Pair]) -> list[str]:
    large = {pair.port_tensor for pair in pairs if pair.peak > _NEAR_OVERFLOW}
    halves = [pair for pair in pairs if pair.precision == "float16"]
    return list(dict.fromkeys(pair.node for pair in halves if large & {pair.port_tensor, *pair.port_reads}))
