"""ONNX Runtime's float16 converter, with the care around it that a strongly typed TensorRT network needs."""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx

from binfeed.models.onnx import import_onnxruntime

_LARGEST = float(np.finfo(np.float16).max)
_MASK_VALUE = -1e9  # and below: stands for minus infinity, so the most negative float16 does as well
_WITHIN_A_NORM = {"Add", "Clip", "Div", "Max", "ReduceMean", "ReduceSum"}


def to_float16(model: Any) -> tuple[Any, list[str]]:
    """Convert a model, and name the nodes that stay in float32 because their constants are too large."""
    import_onnxruntime()
    from onnxruntime.transformers.float16 import convert_float_to_float16

    if model.functions:  # the converter does not look inside them
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be listed as inputs
    _lift_constants(model.graph)
    own_nodes = _name_nodes(model.graph)
    too_large = _users_of_large_constants(model.graph)
    kept = [*too_large, *_sums_of_squares(model.graph)]
    model = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
    _drop_round_trips(model.graph, own_nodes)
    _sort_nodes(model.graph)
    # A mixture of types fails here, by name, and not deep inside TensorRT.
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return model, too_large


def _lift_constants(graph: Any) -> None:
    """Turn Constant nodes into initializers: the converter spares only those where float32 is needed."""
    outputs = {each.name for each in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "Constant":
            continue
        attribute = node.attribute[0]
        if attribute.name in ("value_float", "value_floats"):
            values = np.array(onnx.helper.get_attribute_value(attribute), np.float32)
            attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(values)))
        if attribute.t.data_type == onnx.TensorProto.FLOAT and node.output[0] not in outputs:
            attribute.t.name = node.output[0]
            graph.initializer.append(attribute.t)
            del graph.node[index]
    weights = {each.name for each in graph.initializer}
    # Old files list weights as inputs too, and the converter would cast those at every run.
    for listed in (graph.input, graph.value_info):
        _replace(listed, [each for each in listed if each.name not in weights])


def _name_nodes(graph: Any) -> set[str]:
    """Give every node a name of its own, since nodes are kept in float32 by name."""
    names: set[str] = set()
    for node in graph.node:
        if not node.name or node.name in names:
            node.name = f"{node.op_type}:{node.output[0]}"
        names.add(node.name)
    return names


def _users_of_large_constants(graph: Any) -> list[str]:
    """Name the nodes whose constants the converter would clip without a word."""
    large = set()
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            if (np.isfinite(values) & (np.abs(values) > _LARGEST) & (values > _MASK_VALUE)).any():
                large.add(tensor.name)
    return [node.name for node in graph.node if large.intersection(node.input)]


def _sums_of_squares(graph: Any) -> Iterator[str]:
    """Name the nodes from the square to the root of each norm. In float16, 256 squared is infinite."""
    producers = {output: node for node in graph.node for output in node.output}
    for root in (node for node in graph.node if node.op_type == "Sqrt"):
        chain = [root]
        while node := next((producers[name] for name in chain[-1].input if name in producers), None):
            chain.append(node)
            if node.op_type == "Pow" or (node.op_type == "Mul" and node.input[0] == node.input[1]):
                yield from (each.name for each in chain)
            if node.op_type not in _WITHIN_A_NORM:
                break


def _drop_round_trips(graph: Any, own_nodes: set[str]) -> None:
    """Remove the casts down and up again between two float32 nodes, which undo keeping them."""
    casts = {node.output[0]: node for node in graph.node if node.name not in own_nodes}
    for cast in casts.values():
        if cast.attribute[0].i == onnx.TensorProto.FLOAT and cast.input[0] in casts:
            cast.op_type, cast.input[0] = "Identity", casts[cast.input[0]].input[0]
            del cast.attribute[:]
    used = {name for node in graph.node for name in _reads(node)} | {each.name for each in graph.output}
    unused = casts.keys() - used
    _replace(graph.node, [node for node in graph.node if node.output[0] not in unused])
    _replace(graph.value_info, [each for each in graph.value_info if each.name not in unused])


def _sort_nodes(graph: Any) -> None:
    """Put each node after those that it reads, since the converter appends its casts."""
    nodes = list(graph.node)
    places = {output: index for index, node in enumerate(nodes) for output in node.output if output}
    needs = {i: [places[name] for name in _reads(node) if name in places] for i, node in enumerate(nodes)}
    _replace(graph.node, [nodes[index] for index in TopologicalSorter(needs).static_order()])


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)
