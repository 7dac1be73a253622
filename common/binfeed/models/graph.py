"""Reading and editing an ONNX graph. Every command that names a node names it as `load_model` does."""

import difflib
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx.inliner import inline_local_functions

from binfeed.core.errors import BinfeedError
from binfeed.core.text import some_names
from binfeed.models.onnx import OnnxFile


def load_model(file: OnnxFile) -> Any:
    """Load a model with its weights and its functions inlined. A node without a name becomes `Op:output`."""
    model = onnx.load(file.path, format="protobuf")
    if model.functions:
        model = inline_local_functions(model)
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be listed as inputs
    weights = {each.name for each in model.graph.initializer}
    set_items(model.graph.input, [each for each in model.graph.input if each.name not in weights])
    names: set[str] = set()
    for node in model.graph.node:
        if not node.name or node.name in names:
            node.name = f"{node.op_type}:{node.output[0]}"
        names.add(node.name)
    return model


def require_nodes(graph: Any, names: Iterable[str], model: object) -> None:
    """Refuse a --keep-float that names no node of the graph."""
    known = [node.name for node in graph.node]
    for name in names:
        if name not in known:
            nearest = some_names(difflib.get_close_matches(name, known, cutoff=0))
            raise BinfeedError(
                f"{model} has no node {name!r} to keep in float. The nearest names are {nearest}, and "
                "binfeed compare-layers --json lists them all."
            )


def reads(node: Any) -> Iterator[str]:
    """Name the tensors that a node reads, within its loops and branches too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def sort_nodes(graph: Any) -> None:
    """Put each node after those that it reads."""
    nodes = list(graph.node)
    places = {output: index for index, node in enumerate(nodes) for output in node.output}
    needs = {i: [places[name] for name in reads(node) if name in places] for i, node in enumerate(nodes)}
    if any(need > index for index in needs for need in needs[index]):
        set_items(graph.node, [nodes[index] for index in TopologicalSorter(needs).static_order()])


def set_items(field: Any, items: list[Any]) -> None:
    """Replace the content of a repeated protobuf field."""
    del field[:]
    field.extend(items)
