"""Converts an ONNX file to float16, keeping the types of its inputs and outputs.

The converter is ONNX Runtime's, with the care around it that a strongly typed TensorRT network needs.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import BinfeedError
from binfeed.core.files import replacing
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted, some_names
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.graph import (
    load_model,
    producers_of,
    require_nodes,
    set_items,
    sort_nodes,
    used_tensors,
)
from binfeed.runtime.models.onnx import MODEL_KEY, OnnxFile, import_onnxruntime, read_onnx_file, subgraphs

CONVERTER_CODE = (Path(__file__), Path(__file__).with_name("graph.py"))
LARGEST_FLOAT16 = 65_504.0
MASK_VALUE = -1e9  # and below: stands for minus infinity, so the most negative float16 does as well

_WITHIN_A_NORM = {"Add", "Clip", "Div", "Max", "ReduceMean", "ReduceSum"}
_WAY_OUT = "Leave --precision out, or convert the file with NVIDIA's Model Optimizer."


def cached_fp16(file: OnnxFile, keep_float: Sequence[str] = ()) -> OnnxFile:
    """Convert a file once. One that is in float16 already is given back."""
    if file.float_type == "float16" and not keep_float:
        return file
    _require_convertible(file)
    parts = [file.sha256, sorted(set(keep_float)), onnx.__version__, import_onnxruntime().__version__]
    path = cache_path("models", f"{file.path.stem}-fp16.onnx", parts, CONVERTER_CODE)
    return read_onnx_file(made_once(path, lambda path: write_fp16(file, path, keep_float)))


def write_fp16(file: OnnxFile, path: Path, keep_float: Sequence[str] = ()) -> None:
    """Convert a file, but for the nodes named in `keep_float`, and those that could not work in float16."""
    _require_convertible(file)
    import_onnxruntime()
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with failing_as(f"Cannot convert {file.path} to float16", _WAY_OUT):
        model = load_model(file)
        require_nodes(model.graph, keep_float, file.metadata.get(MODEL_KEY, file.path))
        _lift_constants(model.graph)
        own_nodes = {node.name for node in model.graph.node}
        too_large = _users_of_large_constants(model.graph)
        kept = [*keep_float, *too_large, *_sums_of_squares(model.graph)]
        with library_logs_hidden():
            model = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
        _move_casts_inward(model.graph, own_nodes)
        _drop_round_trips(model.graph, own_nodes)
        sort_nodes(model.graph)  # the converter appends its casts
        # A mixture of types fails here, by name, and not deep inside TensorRT.
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        content = model.SerializeToString()
    if too_large:
        note(
            f"Kept {counted(len(too_large), 'node')} in float32, for constants beyond float16's range: "
            f"{some_names(too_large)}."
        )
    with replacing(path) as draft:
        draft.write_bytes(content)


def _require_convertible(file: OnnxFile) -> None:
    if file.quantised_type:
        # Casts between a Q/DQ pair and its layer would stop that layer from running in 8 bits.
        raise BinfeedError(f"{file.path} has Q/DQ nodes, which decide its precision. {_WAY_OUT}")
    if file.float_type not in (None, "float32"):
        raise BinfeedError(f"{file.path} is in {file.float_type}, and only float32 is converted. {_WAY_OUT}")
    file.require_one_protobuf("the conversion to float16", _WAY_OUT)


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
    set_items(graph.value_info, [each for each in graph.value_info if each.name not in weights])


def _users_of_large_constants(graph: Any) -> list[str]:
    """Name the nodes whose constants the converter would clip without a word."""
    large = set()
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            if (np.isfinite(values) & (np.abs(values) > LARGEST_FLOAT16) & (values > MASK_VALUE)).any():
                large.add(tensor.name)
    return [node.name for node in graph.node if large.intersection(node.input)]


def _sums_of_squares(graph: Any) -> Iterator[str]:
    """Name the nodes from the square to the root of each norm. In float16, 256 squared is infinite."""
    producers = producers_of(graph)
    for root in (node for node in graph.node if node.op_type == "Sqrt"):
        chain = [root]
        while node := next((producers[name] for name in chain[-1].input if name in producers), None):
            chain.append(node)
            if node.op_type == "Pow" or (node.op_type == "Mul" and node.input[0] == node.input[1]):
                yield from (each.name for each in chain)
            if node.op_type not in _WITHIN_A_NORM:
                break


def _move_casts_inward(graph: Any, own_nodes: set[str]) -> None:
    """Move casts into the branches that they belong to, such as NMS's. The converter puts them outside."""
    casts, moved = [node for node in graph.node if node.name not in own_nodes], set()
    for inner in reversed(list(subgraphs(graph))[1:]):  # innermost first, since sorting copies nodes
        within = {*producers_of(inner), *(each.name for each in (*inner.input, *inner.initializer))}
        while own := [cast for cast in casts if cast.input[0] in within and cast.output[0] not in moved]:
            inner.node.extend(own)
            moved |= (written := {cast.output[0] for cast in own})
            within |= written
        sort_nodes(inner)
    set_items(graph.node, [node for node in graph.node if node.output[0] not in moved])


def _drop_round_trips(graph: Any, own_nodes: set[str]) -> None:
    """Remove the casts down and up again between two float32 nodes, which undo keeping them."""
    casts = {node.output[0]: node for node in graph.node if node.name not in own_nodes}
    for cast in casts.values():
        if cast.attribute[0].i == onnx.TensorProto.FLOAT and cast.input[0] in casts:
            cast.op_type, cast.input[0] = "Identity", casts[cast.input[0]].input[0]
            del cast.attribute[:]
    unused = casts.keys() - used_tensors(graph)
    set_items(graph.node, [node for node in graph.node if node.output[0] not in unused])
    set_items(graph.value_info, [each for each in graph.value_info if each.name not in unused])
