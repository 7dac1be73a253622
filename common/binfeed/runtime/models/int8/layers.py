"""Finds a graph's layers, and puts them in the plain form that quantisers expect.

A layer here is a node with constant weights that 8-bit hardware speeds up. Every other node stays in float,
though it may read a tensor that was quantised for a layer.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter
from onnx.reference import ReferenceEvaluator

from binfeed.core.errors import BinfeedError, first_line
from binfeed.runtime.models.graph import producers_of, reads, set_items, tensor_types, with_outputs
from binfeed.runtime.models.int8 import LAYER_TYPES, Target
from binfeed.runtime.models.onnx import cpu_session, opset_of, subgraphs

Feed = Mapping[str, NDArray[Any]]
Quantise = Callable[[Collection[str]], Any]
"""Gives a new model in INT8, but for the nodes that it is given."""

CONVOLUTIONS = ("Conv", "ConvTranspose")
ARITHMETIC = ("Add", "Sub", "Mul", "Div")

_WEIGHT_STEPS = (
    "Constant",
    "Identity",
    "Transpose",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    *ARITHMETIC,
)
_UNCOUNTED = ("LSTM", "GRU", "RNN", "Einsum", "Attention", "DeformConv")
_WIDEST_DECODING, _MOST_DECODING_VALUES = 256, 8
_PER_CHANNEL_OPSET, _FLOAT16_SCALES_OPSET = 13, 19


class Method(NamedTuple):
    """A way to quantise.

    Attributes:
        calibrate: Takes a `prepared` model, a function that yields its feeds, and the target.
        objection: May say why it does not serve such a model and target.
    """

    calibrate: Callable[[Any, Callable[[], Iterable[Feed]], Target], Quantise]
    objection: Callable[[Any, Target], str | None] = lambda model, target: None


def attribute(node: Any, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def weights_of(graph: Any) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in graph.initializer}


def prepared(model: Any, *, float16: bool) -> Any:
    """Give the model with an opset that suffices, known types, and initializers for each layer alone."""
    _fold_weights(model)
    model = _in_opset(model, _FLOAT16_SCALES_OPSET if float16 else _PER_CHANNEL_OPSET)
    graph = model.graph
    _separate_weights(graph)
    del graph.value_info[:]
    types = tensor_types(model)  # ONNX's own inference stops at another domain's operator
    inner = {name for node in graph.node for name in node.output} - {each.name for each in graph.output}
    graph.value_info.extend(
        helper.make_tensor_value_info(name, types[name], None) for name in sorted(inner & types.keys())
    )
    return model


def _fold_weights(model: Any) -> None:
    graph, opsets = model.graph, {"": opset_of(model) or _PER_CHANNEL_OPSET}
    weights = weights_of(graph)
    for node in graph.node:
        if node.op_type in _WEIGHT_STEPS and set(node.input) <= weights.keys():
            inputs = {name: numpy_helper.to_array(weights[name]) for name in node.input}
            [value] = ReferenceEvaluator(node, opsets=opsets).run(None, inputs)
            weights[node.output[0]] = numpy_helper.from_array(value, node.output[0])
            graph.initializer.append(weights[node.output[0]])
    set_items(graph.node, [node for node in graph.node if node.output[0] not in weights])


def _in_opset(model: Any, least: int) -> Any:
    if (opset_of(model) or least) >= least:
        return model
    weights = weights_of(model.graph)
    for node in model.graph.node:
        # MXNet's spatial=0 stops the converter, and means nothing with one scale a channel.
        if node.op_type == "BatchNormalization" and len(getattr(weights.get(node.input[1]), "dims", ())) == 1:
            set_items(node.attribute, [each for each in node.attribute if each.name != "spatial"])
    try:
        model = version_converter.convert_version(model, least)
    except RuntimeError as error:
        cause = first_line(error).rpartition(" failed: ")[2]  # without the assertion's C++
        raise BinfeedError(
            f"INT8 needs opset {least}, and ONNX cannot convert the model from opset {opset_of(model)}: "
            f"{cause}. Export it again, in opset {least} or later."
        ) from error
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, True))
    return model


def _separate_weights(graph: Any) -> None:
    """Give each layer weights and a bias of its own, with a Gemm's factors folded into them."""
    weights, readers = weights_of(graph), Counter(name for node in graph.node for name in reads(node))
    for node in layers(graph):
        factors = [attribute(node, name, 1.0) for name in ("alpha", "beta")]
        for place, (name, factor) in enumerate(zip(node.input[1:], factors, strict=False), 1):
            is_row = place == 2 and name and len(weights[name].dims) > 1
            if name and (readers[name] > 1 or factor != 1 or is_row):
                values = numpy_helper.to_array(weights[name])
                values = (values * factor).astype(values.dtype)
                node.input[place] = f"{name}:{node.name}"
                graph.initializer.append(
                    numpy_helper.from_array(values.ravel() if is_row else values, node.input[place])
                )
        set_items(node.attribute, [each for each in node.attribute if each.name not in ("alpha", "beta")])
    drop_unused(graph)


def layers(graph: Any) -> list[Any]:
    """List the nodes to quantise, in the graph's order."""
    weights = weights_of(graph)
    return [node for node in graph.node if node.op_type in LAYER_TYPES and _is_plain(node, weights)]


def weighted_nodes(graph: Any) -> list[Any]:
    """List the layers, and the nodes that do such work in a form that is not quantised."""
    weights, others = weights_of(graph), uncounted_nodes(graph)
    return [
        node
        for node in graph.node
        if node.op_type in CONVOLUTIONS
        or (node.op_type in LAYER_TYPES and weights.keys() & set(node.input[:2]))
        or node.name in others
    ]


def uncounted_nodes(graph: Any) -> list[str]:
    """Name the nodes with multiplications that `multiplications` cannot count, such as an If with a Conv."""

    def holds_layers(node: Any) -> bool:
        inner = (each for body in node.attribute for own in subgraphs(body.g) for each in own.node)
        return any(each.op_type in (*LAYER_TYPES, *_UNCOUNTED) for each in inner)

    return [node.name for node in graph.node if node.op_type in _UNCOUNTED or holds_layers(node)]


def _decodes(weight: Any) -> bool:
    """Whether a matrix was written by hand, as for xywh to corners. It may read boxes beside scores."""
    if len(weight.dims) != 2 or not weight.dims[0] == weight.dims[1] <= _WIDEST_DECODING:
        return False
    values = numpy_helper.to_array(weight)
    return 2 * np.count_nonzero(values) <= values.size and len(np.unique(values)) <= _MOST_DECODING_VALUES


def _is_plain(node: Any, weights: Mapping[str, Any]) -> bool:
    weight, bias = weights.get(node.input[1]), "".join(node.input[2:])
    if node.input[0] in weights or weight is None or (bias and bias not in weights):
        return False
    if weight.data_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16) or _decodes(weight):
        return False
    if node.op_type == "Gemm" and bias:
        width = weight.dims[0 if attribute(node, "transB", 0) else 1]
        return list(weights[bias].dims) in ([width], [1, width])
    if node.op_type == "ConvTranspose":  # in groups, no one axis has its channels
        return bool(attribute(node, "group", 1) == 1)
    return node.op_type != "MatMul" or len(weight.dims) == 2


def is_transformer(graph: Any) -> bool:
    """Whether MatMul layers hold most of the weights."""
    weights, sizes = weights_of(graph), Counter[bool]()
    for node in layers(graph):
        sizes[node.op_type == "MatMul"] += int(np.prod(weights[node.input[1]].dims))
    return sizes[True] > sizes[False]


def before_a_layer(graph: Any) -> set[str]:
    """Name the tensors from which a later layer's input is made. The others are only decoded into outputs."""
    names = {node.input[0] for node in graph.node if node.op_type in LAYER_TYPES}
    for node in reversed(graph.node):
        if names.intersection(node.output):
            names.update(reads(node))
    return names


def residual_adds(graph: Any, chosen: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Yield each Add that a runtime can fuse with one of the `chosen` convolutions, and its skip input."""
    depth = dict.fromkeys((each.name for each in graph.input), 1)
    for node in graph.node:
        if known := [depth[name] for name in node.input if name in depth]:
            depth.update(dict.fromkeys(node.output, 1 + max(known)))
    branches = {node.output[0] for node in chosen if node.op_type in CONVOLUTIONS}
    inner = before_a_layer(graph)
    for node in graph.node:
        if node.op_type == "BatchNormalization" and node.input[0] in branches:
            branches.add(node.output[0])
        elif node.op_type == "Add" and depth.keys() >= set(node.input) and node.output[0] in inner:
            skip, deeper = sorted(node.input, key=depth.__getitem__)
            if deeper in branches:
                yield node, skip


def in_int8(quantised: Any, original: Any) -> list[str]:
    """Name the `original` graph's layers that the `quantised` one has in INT8."""
    floats = weights_of(quantised)
    in_float = {
        node.name for node in quantised.node if node.op_type in LAYER_TYPES and node.input[1] in floats
    }
    return [node.name for node in layers(original) if node.name not in in_float]


def multiplications(model: Any, feed: Feed) -> dict[str, int]:
    """Count those of each node of a layer's type for one batch, whether it has weights or not."""
    nodes, weights = (
        [each for each in model.graph.node if each.op_type in LAYER_TYPES],
        weights_of(model.graph),
    )
    shapes = {name: tuple(each.dims) for name, each in weights.items()}
    names = list({name for node in nodes for name in (*node.input[:2], node.output[0])} - shapes.keys())
    results = cpu_session(with_outputs(copy.deepcopy(model), names).SerializeToString()).run(names, feed)
    shapes |= {name: each.shape for name, each in zip(names, results, strict=True)}
    counts = {}
    for node in nodes:
        given, weight, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type in CONVOLUTIONS:
            counts[node.name] = int(np.prod([*(result if node.op_type == "Conv" else given), *weight[1:]]))
        else:
            counts[node.name] = int(np.prod([*result, given[0 if attribute(node, "transA", 0) else -1]]))
    return counts


def drop_unused(graph: Any) -> None:
    """Remove the nodes and initializers from which no output is made."""
    needed, producers = {each.name for each in graph.output}, producers_of(graph)
    waiting = list(needed)
    while waiting:
        node = producers.get(waiting.pop())
        waiting += (new := set(reads(node)) - needed if node else set())
        needed |= new
    set_items(graph.node, [node for node in graph.node if needed.intersection(node.output)])
    for index in reversed([n for n, each in enumerate(graph.initializer) if each.name not in needed]):
        del graph.initializer[index]


def state_axes(graph: Any) -> None:
    """Write each Q and DQ node's axis, from the front. The default has changed, and TensorRT has its own."""
    ranks = {each.name: len(each.dims) for each in graph.initializer}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            axis, rank = (
                attribute(node, "axis", 0),
                ranks.setdefault(node.output[0], ranks.get(node.input[0], 0)),
            )
            others = [each for each in node.attribute if each.name != "axis"]
            set_items(node.attribute, [*others, helper.make_attribute("axis", axis % rank if rank else axis)])


def restore(graph: Any, original: Any, keep_float: Collection[str]) -> None:
    """Give the kept nodes their first inputs and weights, and drop whatever nothing then reads."""
    inputs = {node.name: node.input for node in original.node if node.name in keep_float}
    for node in graph.node:
        if node.name in inputs:
            node.input[:] = inputs[node.name]
    theirs, own = weights_of(original), weights_of(graph)
    for name in theirs.keys() & {name for names in inputs.values() for name in names}:
        (own[name] if name in own else graph.initializer.add()).CopyFrom(theirs[name])
    drop_unused(graph)
    del graph.value_info[:]
