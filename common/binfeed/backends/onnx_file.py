"""What an ONNX file says about itself, read without the onnx package and without loading its weights.

ONNX Runtime could tell some of it, but only by building a session, and it names no external data files.
The field numbers are those of onnx.proto, where they are fixed for good.
"""

import json
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from binfeed.errors import BinfeedError, describe_os_error
from binfeed.recipes.image import ImageRecipe

MODEL_KEY = "binfeed.model"
RECIPE_KEY = "binfeed.recipe"
UNTRAINED_KEY = "binfeed.untrained"
WEIGHTS_KEY = "binfeed.weights_sha256"

_IR_VERSION, _GRAPH, _OPSET, _METADATA = 1, 7, 8, 14  # of ModelProto
_DATA_TYPE, _EXTERNAL_DATA = 2, 13  # of TensorProto
_WAYS_TO_TENSORS = {
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_WEIGHT_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 10: "float16", 11: "float64", 16: "bfloat16",
    17: "float8", 18: "float8", 19: "float8", 20: "float8", 21: "uint4", 22: "int4",
}  # fmt: skip
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class OnnxFile:
    """`weight_type` is the type that takes up most of the weights, if there are any."""

    path: Path
    metadata: dict[str, str]
    external_data: tuple[Path, ...]
    weight_type: str | None

    @property
    def untrained(self) -> bool:
        return self.metadata.get(UNTRAINED_KEY) == "true"

    @property
    def recipe(self) -> ImageRecipe | None:
        if RECIPE_KEY not in self.metadata:
            return None
        try:
            return ImageRecipe.from_json(json.loads(self.metadata[RECIPE_KEY]))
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
        "For PyTorch weights, name the timm model and pass the file as --checkpoint."
    )


def _read_model(path: Path, data: mmap.mmap) -> OnnxFile:
    whole = slice(0, len(data))
    graphs = _messages(data, whole, _GRAPH)
    if not graphs or not _messages(data, whole, _OPSET):
        raise ValueError("no graph or no operator set")
    least_sizes: dict[Path, int] = {}
    bytes_by_type: Counter[str] = Counter()
    for tensor in _tensors(data, graphs[0], "graph"):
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
    weight_type = max(bytes_by_type, key=bytes_by_type.__getitem__, default=None)
    return OnnxFile(path, _text_pairs(data, whole, _METADATA), tuple(sorted(least_sizes)), weight_type)


def _tensors(data: mmap.mmap, message: slice, kind: str) -> Iterator[slice]:
    if kind == "tensor":
        yield message
        return
    for number, value in _fields(data, message):
        if isinstance(value, slice) and number in _WAYS_TO_TENSORS[kind]:
            yield from _tensors(data, value, _WAYS_TO_TENSORS[kind][number])


def _text_pairs(data: mmap.mmap, message: slice, number: int) -> dict[str, str]:
    def text(entry: slice, field: int) -> str:
        return "".join(data[part].decode(errors="surrogateescape") for part in _messages(data, entry, field))

    return {text(entry, 1): text(entry, 2) for entry in _messages(data, message, number)}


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
