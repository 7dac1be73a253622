"""What an ONNX file says about itself, read without the onnx package and without loading its weights.

ONNX Runtime could tell some of it, but only by building a session, and it names no external data files.
The field numbers are those of onnx.proto, where they are fixed for good.
"""

import json
import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.files import files_sha256
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe

Recipe = TypeVar("Recipe")

MODEL_KEY = "binfeed.model"
RECIPE_KEY = "binfeed.recipe"
UNTRAINED_KEY = "binfeed.untrained"
WEIGHTS_KEY = "binfeed.weights_sha256"

_IR_VERSION, _GRAPH, _OPSET, _METADATA = 1, 7, 8, 14  # of ModelProto
_INPUT = 11  # of GraphProto
_OP_TYPE = 4  # of NodeProto
_DATA_TYPE, _TENSOR_NAME, _EXTERNAL_DATA = 2, 8, 13  # of TensorProto
_NAME, _WAY_TO_TENSOR_TYPE = 1, (2, 1)  # of ValueInfoProto, and on through its type
_ELEMENT_TYPE, _SHAPE = 1, 2  # of TypeProto.Tensor
_DIMENSION = _DIMENSION_VALUE = 1  # of TensorShapeProto, and of its Dimension
_WAYS_TO_TENSORS = {
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_WEIGHT_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 10: "float16", 11: "float64", 16: "bfloat16",
    17: "float8", 18: "float8", 19: "float8", 20: "float8", 21: "uint4", 22: "int4", 23: "float4",
}  # fmt: skip
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NARROWEST_FIRST = ("float4", "int4", "uint4", "float8", "int8", "uint8")
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class OnnxFile:
    """`weight_type` is the type that takes up most of the weights, if there are any, and `float_type` is
    that among the plain floats. `quantised_type` is set where the graph has Q/DQ nodes.

    `inputs` holds each input's shape, with None for a dynamic size. It is empty where none is stated.
    `takes_pixels` is whether the only input is uint8.
    """

    path: Path
    metadata: dict[str, str]
    external_data: tuple[Path, ...]
    weight_type: str | None
    float_type: str | None
    quantised_type: str | None
    inputs: dict[str, tuple[int | None, ...]]
    takes_pixels: bool

    def sha256(self) -> str:
        """Of the file with its external data."""
        return files_sha256([self.path, *self.external_data])

    @property
    def untrained(self) -> bool:
        return self.metadata.get(UNTRAINED_KEY) == "true"

    @property
    def recipe(self) -> ImageRecipe | None:
        return self._recipe(ImageRecipe.from_json)

    @property
    def config_recipe(self) -> ConfigRecipe | None:
        return self._recipe(ConfigRecipe.from_json)

    def _recipe(self, from_json: Callable[[Mapping[str, Any]], Recipe | None]) -> Recipe | None:
        if RECIPE_KEY not in self.metadata:
            return None
        try:
            return from_json(json.loads(self.metadata[RECIPE_KEY]))
        except (ValueError, AttributeError, BinfeedError) as error:
            raise BinfeedError(f"The recipe in {self.path} is damaged. Export the model again.") from error


def read_onnx_file(path: Path) -> OnnxFile:
    """Fails unless the file is whole, and its external data too."""
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise BinfeedError(f"The model {path} {cause}. Give an ONNX file or the name of a timm model.")
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
            if start[:1] != bytes([_IR_VERSION << 3 | _VARINT]):
                raise BinfeedError(_not_onnx(path, start))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read_model(path, data)
    except OSError as error:
        raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
    except (ValueError, IndexError, RecursionError) as error:
        raise BinfeedError(f"{path} is truncated or damaged. Copy or export it again.") from error


def _not_onnx(path: Path, start: bytes) -> str:
    if not start:
        return f"{path} is empty. Copy or export it again."
    if start == _LFS_POINTER:
        return f"{path} is only a Git LFS pointer. Fetch the model with: git lfs pull"
    return (
        f"{path} is not an ONNX file (it begins {start[:8]!r}). "
        "For PyTorch weights, name the timm model or the config, and pass the file as --checkpoint."
    )


def _read_model(path: Path, data: mmap.mmap) -> OnnxFile:
    whole = slice(0, len(data))
    graphs = _messages(data, whole, _GRAPH)
    if not graphs or not _messages(data, whole, _OPSET):
        raise ValueError("no graph or no operator set")
    least_sizes: dict[Path, int] = {}
    bytes_by_type: Counter[str] = Counter()
    parts = list(_parts(data, graphs[0], "graph"))
    operators = {_text(data, part, _OP_TYPE) for kind, part in parts if kind == "node"}
    quantised = any(operator.endswith("DequantizeLinear") for operator in operators)
    weight_names = set()
    for tensor in (part for kind, part in parts if kind == "tensor"):
        weight_names.add(_text(data, tensor, _TENSOR_NAME))
        external = _text_pairs(data, tensor, _EXTERNAL_DATA)
        size = int(external.get("length", 0)) if external else tensor.stop - tensor.start
        if "location" in external:
            file = path.parent / external["location"]
            least_sizes[file] = max(least_sizes.get(file, 0), int(external.get("offset", 0)) + size)
        for number, value in _fields(data, tensor):
            if number == _DATA_TYPE and isinstance(value, int) and value in _WEIGHT_TYPES:
                bytes_by_type[_WEIGHT_TYPES[value]] += size
    for file, least_size in least_sizes.items():
        if not file.is_file() or file.stat().st_size < least_size:
            cause = "truncated" if file.is_file() else "missing"
            raise BinfeedError(
                f"{path} keeps its weights in {file}, which is {cause}. Copy the two together."
            )
    by_size = [name for name, _ in bytes_by_type.most_common()]
    # Weights may be stored as floats and quantised in the graph, but zero points have the narrow type.
    narrowest = next((name for name in _NARROWEST_FIRST if name in by_size), "int8")
    # Before IR version 4, weights were listed as inputs too.
    inputs = {_text(data, each, _NAME): each for each in _messages(data, graphs[0], _INPUT)}
    inputs = {name: each for name, each in inputs.items() if name not in weight_names}
    return OnnxFile(
        path,
        _text_pairs(data, whole, _METADATA),
        tuple(sorted(least_sizes)),
        weight_type=next(iter(by_size), None),
        float_type=next((name for name in by_size if name in _FLOATS), None),
        quantised_type=narrowest if quantised else None,
        inputs={name: _shape(data, each) for name, each in inputs.items()},
        takes_pixels=[_element_type(data, each) for each in inputs.values()] == ["uint8"],
    )


def _follow(data: mmap.mmap, message: slice, *numbers: int) -> list[slice]:
    found = [message]
    for number in numbers:
        found = [inner for outer in found for inner in _messages(data, outer, number)]
    return found


def _element_type(data: mmap.mmap, value_info: slice) -> str | None:
    tensor_types = _follow(data, value_info, *_WAY_TO_TENSOR_TYPE)
    code = dict(_fields(data, tensor_types[0])).get(_ELEMENT_TYPE) if tensor_types else None
    return _WEIGHT_TYPES.get(code) if isinstance(code, int) else None


def _shape(data: mmap.mmap, value_info: slice) -> tuple[int | None, ...]:
    found = _follow(data, value_info, *_WAY_TO_TENSOR_TYPE, _SHAPE, _DIMENSION)
    sizes = [dict(_fields(data, dimension)).get(_DIMENSION_VALUE) for dimension in found]
    # Some exporters write -1 for a dynamic size, which is read here as a 64-bit unsigned number.
    return tuple(size if isinstance(size, int) and 0 < size < 1 << 63 else None for size in sizes)


def _parts(data: mmap.mmap, message: slice, kind: str) -> Iterator[tuple[str, slice]]:
    yield kind, message
    if kind == "tensor":
        return
    for number, value in _fields(data, message):
        if isinstance(value, slice) and number in _WAYS_TO_TENSORS[kind]:
            yield from _parts(data, value, _WAYS_TO_TENSORS[kind][number])


def _text(data: mmap.mmap, message: slice, number: int) -> str:
    return "".join(data[part].decode(errors="surrogateescape") for part in _messages(data, message, number))


def _text_pairs(data: mmap.mmap, message: slice, number: int) -> dict[str, str]:
    return {_text(data, entry, 1): _text(data, entry, 2) for entry in _messages(data, message, number)}


def _messages(data: mmap.mmap, message: slice, number: int) -> list[slice]:
    return [value for found, value in _fields(data, message) if found == number and isinstance(value, slice)]


def _fields(data: mmap.mmap, message: slice) -> Iterator[tuple[int, int | slice]]:
    """Each field of a protobuf message: its number, and its integer or the place of its bytes."""
    position = message.start
    while position < message.stop:
        tag, position = _varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
            continue
        value, position = _varint(data, position)
        if number and wire_type == _VARINT:
            yield number, value
        elif number and wire_type == _LENGTH_PREFIXED and position + value <= message.stop:
            yield number, slice(position, position + value)
            position += value
        else:
            raise ValueError("not a whole protobuf field")


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("an integer without an end")
