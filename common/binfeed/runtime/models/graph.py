"""Reading and editing an ONNX graph. Every command that names a node names it as `load_model` does."""

import difflib
import re
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx.inliner import inline_local_functions

from binfeed.core.errors import BinfeedError
from binfeed.core.text import some_names
from binfeed.runtime.models.onnx import SCOPES_KEY, OnnxFile, cpu_session, subgraphs


def load_model(file: OnnxFile) -> Any:
    """Load a model with its weights and its functions inlined. A node without a name becomes `Op:output`."""
    with file.loading():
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
    sort_nodes(model.graph)
    return model


def module_paths(graph: Any) -> dict[str, str]:
    """Give the path of each node's PyTorch module, by the exporter's record or else by its names."""
    paths = {}
    for node in graph.node:
        # As ['', 'blocks', 'blocks.3', 'linear_2'], which ends with the operator's own name.
        scopes = [
            re.findall(r"'([^']*)'", each.value) for each in node.metadata_props if each.key == SCOPES_KEY
        ]
        named = [name.removesuffix(".weight") for name in node.input[1:2] if name.endswith(".weight")]
        named += [".".join(node.name.split("/")[1:-1])] if node.name.startswith("/") else []  # TorchScript's
        if path := next(filter(None, [*(scopes[0][-2:-1] if scopes else ()), *named]), None):
            paths[node.name] = path.removeprefix("model.")  # binfeed's own wrapper
    return paths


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


def tensor_types(model: Any) -> dict[str, int]:
    """Give ONNX's element type for each tensor, within loops and branches too. Sequences are left out."""
    # Types need no weights, and inference copies the model twice.
    graph = model.graph
    weights = [onnx.helper.make_tensor_value_info(w.name, w.data_type, None) for w in graph.initializer]
    bare = onnx.helper.make_model(
        onnx.helper.make_graph(graph.node, "types", [*graph.input, *weights], graph.output),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    types = _inferred_types(bare)
    if untyped := [name for node in graph.node for name in node.output if name and name not in types]:
        # Only ONNX Runtime knows its own operators, such as com.microsoft's Gelu.
        add_outputs(bare.graph, untyped)
        for each in cpu_session(bare.SerializeToString()).get_outputs():
            if each.type.startswith("tensor("):
                code = onnx.TensorProto.DataType.Value(each.type[7:-1].upper())
                bare.graph.value_info.append(onnx.helper.make_tensor_value_info(each.name, code, None))
        del bare.graph.output[:]
        types |= _inferred_types(bare)
    return types


def _inferred_types(model: Any) -> dict[str, int]:
    types = {}
    for inner in subgraphs(onnx.shape_inference.infer_shapes(model).graph):
        for each in (*inner.input, *inner.value_info, *inner.output):
            types[each.name] = each.type.tensor_type.elem_type
        types |= {tensor.name: tensor.data_type for tensor in inner.initializer}
    return {name: code for name, code in types.items() if code}


def reads(node: Any) -> Iterator[str]:
    """Name the tensors that a node reads, within its loops and branches too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def producers_of(graph: Any) -> dict[str, Any]:
    """Give the node that writes each tensor."""
    return {name: node for node in graph.node for name in node.output}


def add_outputs(graph: Any, tensors: Iterable[str]) -> None:
    """Make the graph give these tensors too, unless it does already."""
    present = {each.name for each in graph.output}
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(n) for n in tensors if n not in present)


def with_outputs(model: Any, tensors: Iterable[str]) -> Any:
    """Edit a model to give just these tensors, and return it."""
    set_items(model.graph.output, list(map(onnx.helper.make_empty_tensor_value_info, tensors)))
    return model


def used_tensors(graph: Any) -> set[str]:
    """Name the tensors that a node reads or that the graph gives."""
    return {name for node in graph.node for name in reads(node)} | {each.name for each in graph.output}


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
