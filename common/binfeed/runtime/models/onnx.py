"""Reads what an ONNX file says about itself."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.core.checked_json import from_json, parsing
from binfeed.core.decoding import built_in_decoder
from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.resources import usable_cores
from binfeed.core.files import files_sha256
from binfeed.core.text import byte_size, counted, some_names
from binfeed.recipes.recipe import Recipe
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY
from binfeed.runtime.models.model_file import (
    LOAD_A_PICKLE,
    Origin,
    TensorSpec,
    model_file_start,
    total_bytes,
    unchanged,
)
from binfeed.runtime.models.ultralytics import UltralyticsMetadata

CAVEATS_KEY = "binfeed.caveats"
CLASSES_KEY = "binfeed.class_names"
DECODER_KEY = "binfeed.decoder"
INT8_TARGET_KEY = "binfeed.int8_target"
MODEL_KEY = "binfeed.model"
RECIPE_KEY = "binfeed.recipe"
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
TASK_KEY = "binfeed.task"
UNTRAINED_KEY = "binfeed.untrained"
WEIGHTS_KEY = "binfeed.weights_sha256"

FIRST_BYTE = b"\x08"  # the tag of ir_version, which every writer puts first
LARGEST_FILE = 2_100_000_000  # a protobuf ends at 2 GiB

GIVE_A_MODEL = "Give an ONNX file or the name of a timm model."
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NARROWEST_FIRST = ("float4", "int4", "uint4", "float8", "int8", "uint8")
_FLOAT_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_QUANTISED_OPERATOR = re.compile(
    "Integer|NBits|^Q(Linear|Gemm|Attention|Ordered)|^DynamicQuantize(MatMul|LSTM)"
)
_FIRST_IR_WITH_OPSETS = 3


@dataclass(frozen=True)
class Metadata:
    """What binfeed's export, or Ultralytics', recorded in the file `path`. Converters carry it along."""

    path: Path
    metadata: dict[str, str]
    input_type: str = field(default="float32", kw_only=True)

    @property
    def untrained(self) -> bool:
        return self.metadata.get(UNTRAINED_KEY) == "true"

    @property
    def recipe(self) -> Recipe | None:
        if RECIPE_KEY not in self.metadata:
            return self._ultralytics.recipe(self.input_type)
        try:
            return Recipe.from_json(json.loads(self.metadata[RECIPE_KEY]))
        except (ValueError, AttributeError, BinfeedError) as error:
            raise BinfeedError(f"The recipe in {self.path} is damaged. Export the model again.") from error

    @property
    def task(self) -> str | None:
        return self.metadata.get(TASK_KEY) or self._ultralytics.task

    @property
    def decoder(self) -> str | None:
        return built_in_decoder(self.metadata.get(DECODER_KEY)) or self._ultralytics.decoder

    @property
    def _ultralytics(self) -> UltralyticsMetadata:
        return UltralyticsMetadata(self.path, self.metadata)

    @property
    def class_names(self) -> tuple[str, ...]:
        if CLASSES_KEY not in self.metadata:
            return self._ultralytics.class_names
        with parsing(self.path, "Export the model again."):
            return from_json(tuple[str, ...], json.loads(self.metadata[CLASSES_KEY]))

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        with parsing(self.path, "Quantise the model again."):
            return from_json(tuple[Caveat, ...], json.loads(self.metadata.get(CAVEATS_KEY, "[]")))

    def model_fields(self) -> dict[str, Any]:
        """Give the fields of a Model that the metadata decides."""
        return {
            "recipe": self.recipe,
            "untrained": self.untrained,
            "class_names": self.class_names,
            "task": self.task,
            "decoder": self.decoder,
            "caveats": self.caveats,
            "calibrated_on": tuple(self.metadata.get(SAMPLES_KEY, "").split()),
        }

    @property
    def origin(self) -> Origin | None:
        name, weights = self.metadata.get(MODEL_KEY), self.metadata.get(WEIGHTS_KEY)
        return Origin(name, weights) if name and weights else None


@dataclass(frozen=True)
class OnnxFile(Metadata):
    """What an ONNX file says about itself. An input has no shape where none is stated.

    `weight_type` is the type that takes up most of the weights, if there are any, and `float_type` is that
    among the plain floats. `quantised_type` is set where the graph has Q/DQ nodes, and `integer_type` where
    it has operators such as MatMulInteger, beside which it may have `float_layers`. `uses_float16` says that
    it has float16 weights, or casts something to float16 on its way.
    """

    external_data: tuple[Path, ...]
    weight_type: str | None
    float_type: str | None
    quantised_type: str | None
    integer_type: str | None
    float_layers: bool
    uses_float16: bool
    inputs: tuple[TensorSpec, ...]

    @property
    def files(self) -> tuple[Path, ...]:
        return self.path, *self.external_data

    @property
    def narrow_type(self) -> str | None:
        """The type that the graph is quantised to, in either way."""
        return self.quantised_type or self.integer_type

    @property
    def precision(self) -> str | None:
        """What the graph computes in, for reports. None: it has no weights to tell by."""
        if self.integer_type and self.float_layers and not self.quantised_type:
            return f"{self.integer_type} and {self.float_type or 'float32'}"
        return self.narrow_type or self.float_type or self.weight_type

    @cached_property
    def sha256(self) -> str:
        """The hash of the file with its external data."""
        return files_sha256(self.files)

    def loading(self) -> AbstractContextManager[None]:
        """Guard a block that reads the file. It fails if what it read does not have the hash `sha256`."""
        return unchanged(self.files, self.sha256)

    def require_one_input(self, action: str) -> None:
        """Refuse a model with further inputs. `action` is a sentence's subject."""
        if len(self.inputs) != 1:
            listed = f" ({some_names([each.name for each in self.inputs])})" if self.inputs else ""
            raise BinfeedError(
                f"{self.path} has {counted(len(self.inputs), 'input')}{listed}, and {action} feeds one. "
                "Export it with the batch as its only input."
            )

    def require_one_protobuf(self, action: str, way_out: str) -> None:
        """Refuse a model that is too large to be written as one file. `action` is a sentence's subject."""
        if (size := total_bytes(self.files)) > LARGEST_FILE:
            raise BinfeedError(
                f"{self.path} has {byte_size(size)}, and {action} takes {byte_size(LARGEST_FILE)}. {way_out}"
            )

    def require_float32(self, action: str) -> None:
        """Refuse --precision fp32 for a narrower file. `action` is `run` or `be built`."""
        if self.narrow_type or self.float_type not in (None, "float32", "float64"):
            cause = f"is stored in {self.narrow_type or self.float_type}"
            raise BinfeedError(
                f"{self.path} {cause}{', with Q/DQ nodes' if self.quantised_type else ''}, so it cannot "
                f"{action} in float32. Leave --precision out, or give the float32 model."
            )


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    import onnxruntime

    return onnxruntime


def cpu_session(model: Path | bytes, *, as_written: bool = False) -> Any:
    """Open a model on ONNX Runtime's CPU provider, for binfeed's own checks.

    `as_written` runs the nodes in their order, and Q/DQ layers in float, so that no kernel adds to an error.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4  # errors are raised
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # sessions take turns
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def read_onnx_file(path: Path) -> OnnxFile:
    """Describe an ONNX file. Fails unless the file is whole, and its external data too."""
    start = model_file_start(path, "The model", GIVE_A_MODEL)
    if not start.startswith(FIRST_BYTE):
        raise BinfeedError(
            f"{path} is not an ONNX file (it begins {start[:8]!r}). For PyTorch weights, name the model "
            f"that they are of, and pass the file as --checkpoint. {LOAD_A_PICKLE}. A device's own "
            "file needs --run."
        )
    from google.protobuf.message import DecodeError

    try:
        model = load_structure(path)
        if model.graph.output and model.ir_version < _FIRST_IR_WITH_OPSETS and not model.opset_import:
            raise BinfeedError(
                f"{path} is of ONNX's IR version {model.ir_version}, from before a file named its operator "
                "set, and no runtime takes it. Export the model again."
            )
        if not model.HasField("graph") or not model.opset_import:
            raise ValueError("no graph or no operator set")
        return _describe(path, model)
    except (DecodeError, ValueError, TypeError) as error:
        raise BinfeedError(f"{path} is truncated or damaged. Copy or export it again.") from error


def load_structure(path: Path) -> Any:
    """Load a model as it is stored, without its external data."""
    import onnx

    return onnx.load(path, format="protobuf", load_external_data=False)


def opset_of(model: Any) -> int | None:
    """Give the version of ONNX's own operators that a model uses."""
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), None)


def subgraphs(graph: Any) -> Iterator[Any]:
    """Yield a graph, and those within its loops and branches."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
            yield from subgraphs(inner)


def _describe(path: Path, model: Any) -> OnnxFile:
    graphs = list(subgraphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    weights = [tensor for graph in graphs for tensor in graph.initializer]
    constants = [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    # Weights that are only kept in float16, and cast before any use, leave the arithmetic as it is.
    read_as_stored = {name for node in nodes if _cast_type(node) != "float32" for name in node.input}
    widened = {node.input[0] for node in nodes if _cast_type(node) == "float32"} - read_as_stored
    bytes_by_type: Counter[str] = Counter()
    for tensor in (*weights, *constants):
        dtype = _dtype(tensor.data_type)
        if dtype == "float16" and tensor.name in widened:
            dtype = np.dtype("float32")
        # float8_e4m3fn and its like are one type here.
        bytes_by_type[dtype.name.partition("_")[0]] += math.prod(tensor.dims) * dtype.itemsize
    by_size = [name for name, _ in bytes_by_type.most_common() if name in (*_FLOATS, *_NARROWEST_FIRST)]
    # Weights may be stored as floats and quantised in the graph, but zero points have the narrow type.
    narrowest = next((name for name in _NARROWEST_FIRST if name in by_size), "int8")
    is_quantised = any(node.op_type.endswith("DequantizeLinear") for node in nodes)
    outputs = {each.name for each in model.graph.output}
    cast_to = {_cast_type(node) for node in nodes if not outputs.issuperset(node.output)}
    widths = [_integer_bits(node) for node in nodes if _QUANTISED_OPERATOR.search(node.op_type)]
    weight_names = {tensor.name for tensor in weights}  # before IR version 4, these were inputs too
    inputs = tuple(_tensor_spec(each) for each in model.graph.input if each.name not in weight_names)
    return OnnxFile(
        path,
        {entry.key: os.fsdecode(entry.value) for entry in model.metadata_props},
        _external_data(path, [*weights, *constants]),
        weight_type=next(iter(by_size), None),
        float_type=next((name for name in by_size if name in _FLOATS), None),
        quantised_type=narrowest if is_quantised else None,
        integer_type=f"int{min(widths)}" if widths else None,
        float_layers=any(node.op_type in _FLOAT_LAYERS for node in nodes),
        uses_float16="float16" in {*by_size, *cast_to},
        inputs=inputs,
        input_type=inputs[0].dtype.name if inputs else "float32",
    )


def _cast_type(node: Any) -> str | None:
    casts = node.op_type == "Cast" and node.input
    return next((_dtype(each.i).name for each in node.attribute if casts and each.name == "to"), None)


def _integer_bits(node: Any) -> int:
    default = 4 if "NBits" in node.op_type else 8
    return next((each.i for each in node.attribute if each.name == "bits"), default)


def _external_data(path: Path, tensors: list[Any]) -> tuple[Path, ...]:
    least_sizes: dict[Path, int] = {}
    for tensor in tensors:
        if "location" in (external := {entry.key: entry.value for entry in tensor.external_data}):
            file = path.parent / os.fsdecode(external["location"])
            end = int(external.get("offset", 0)) + int(external.get("length", 0))
            least_sizes[file] = max(least_sizes.get(file, 0), end)
    for file, least_size in least_sizes.items():
        if not file.is_file() or file.stat().st_size < least_size:
            cause = "truncated" if file.is_file() else "missing"
            raise BinfeedError(
                f"{path} keeps its weights in {file}, which is {cause}. Copy the two together."
            )
    return tuple(sorted(least_sizes))


def _tensor_spec(value_info: Any) -> TensorSpec:
    tensor = value_info.type.tensor_type
    # Some exporters write -1 for a dynamic size.
    shape = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
    return TensorSpec(value_info.name, _dtype(tensor.elem_type), shape)


def _dtype(code: int) -> np.dtype[Any]:
    """Give NumPy's type for one of ONNX's, with `object` for what is no tensor of numbers."""
    from onnx import helper

    known = code in helper.get_all_tensor_dtypes()
    return np.dtype(helper.tensor_dtype_to_np_dtype(code) if known else object)
