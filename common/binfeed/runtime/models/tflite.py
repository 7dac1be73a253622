"""TFLite's files as a kind of model."""

import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from binfeed.core.errors import BinfeedError
from binfeed.core.extras import require_extra
from binfeed.core.files import files_sha256
from binfeed.recipes.quantisation import Quantisation
from binfeed.runtime.models.model import Kind, Model, ModelOptions, Reference
from binfeed.runtime.models.model_file import TensorSpec, model_file_start, unchanged

SUFFIX = ".tflite"

_IDENTIFIER = b"TFL3"
_PLAIN_TYPES = ("bool", "float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")
# Which of a layer's inputs are its activations and its weights.
_WEIGHTED = {
    "CONV_2D": (0, 1),
    "DEPTHWISE_CONV_2D": (0, 1),
    "CONV_3D": (0, 1),
    "TRANSPOSE_CONV": (2, 1),
    "FULLY_CONNECTED": (0, 1),
    "BATCH_MATMUL": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class TfliteModel(Model):
    """A .tflite file. `inputs` and `outputs` go by their tensors' numbers in its first graph."""

    inputs: dict[int, TensorSpec]
    outputs: dict[int, TensorSpec]
    precision: str

    forms = frozenset({"tflite"})
    description = "a TFLite file"
    always_converts = True
    reference = Reference("litert", "with LiteRT on the CPU")

    @property
    def input(self) -> TensorSpec | None:
        only, *others = self.inputs.values()
        return only if only.shape and not others else None

    @property
    def only_output(self) -> TensorSpec | None:
        only, *others = self.outputs.values()
        return None if others or only.dtype.kind not in "fiu" else only

    @property
    def identity(self) -> object:
        return self.sha256


class _Graph:
    """A file's first graph, read by LiteRT's own schema."""

    def __init__(self, path: Path) -> None:
        from ai_edge_litert import schema_py_generated as schema

        self._file = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        self._graph = self._file.subgraphs[0]
        self._signature = next(
            (each for each in self._file.signatureDefs or () if not each.subgraphIndex), None
        )
        types = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
        self._types = [types.get(tensor.type, "unknown") for tensor in self._graph.tensors]
        names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
        codes = [
            names.get(max(each.builtinCode, each.deprecatedBuiltinCode)) for each in self._file.operatorCodes
        ]
        self._operators = [(codes[each.opcodeIndex], each) for each in self._graph.operators or ()]

    def ends(self, side: str) -> dict[int, TensorSpec]:
        """Describe the `inputs` or `outputs`. A signature has the names that they had before conversion."""
        named = {each.tensorIndex: each.name for each in getattr(self._signature, side, None) or ()}
        specs = {int(index): self._spec(index, named.get(index)) for index in getattr(self._graph, side)}
        uses = Counter(spec.name for spec in specs.values())
        return {
            index: replace(spec, name=f"{spec.name}#{index}") if uses[spec.name] > 1 else spec
            for index, spec in specs.items()
        }

    def _spec(self, index: int, name: bytes | None) -> TensorSpec:
        tensor, kind = self._graph.tensors[index], self._types[index]
        sides: Sequence[int] | None = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        shape = () if sides is None else tuple(None if side < 0 else int(side) for side in sides)
        scales = getattr(tensor.quantization, "scale", None)
        quantisation = None
        if scales is not None and len(scales) > 1:
            kind = "quantised by channel"
        elif scales is not None and len(scales) and scales[0] and "int" in kind:
            quantisation = Quantisation(float(scales[0]), int(tensor.quantization.zeroPoint[0]))
        title = (name or tensor.name or b"%d" % index).decode(errors="replace")
        return TensorSpec(title, np.dtype(kind if kind in _PLAIN_TYPES else object), shape, quantisation)

    def precision(self) -> str:
        """Name what the weighted layers compute in, which a file's name or its input often belies."""
        stored = {op.outputs[0]: op.inputs[0] for code, op in self._operators if code == "DEQUANTIZE"}
        layers: Counter[str] = Counter()
        narrow_weights = set()
        for code, operator in self._operators:
            if code in _WEIGHTED:
                data, weights = (operator.inputs[place] for place in _WEIGHTED[code])
                is_dynamic = "float" in self._types[data] and "int" in self._types[weights]
                layers[f"dynamic {self._types[weights]}" if is_dynamic else self._types[data]] += 1
                narrow_weights |= {f"{self._types[stored[weights]]} weights"} if weights in stored else set()
        if len(layers) > 1:
            return " and ".join(
                f"{name} ({count} of {layers.total()} layers)" for name, count in layers.most_common()
            )
        computed = next(iter(layers), self._types[self._graph.inputs[0]])
        remarks = sorted(narrow_weights)
        if "float" in computed and any(code == "QUANTIZE" for code, _ in self._operators):
            remarks.append("some tensors rounded to integers")
        return f"{computed} ({', '.join(remarks)})" if remarks else computed


def _find(name: str, options: ModelOptions) -> Model:
    path = Path(name)
    if model_file_start(path, "The model", "Give the file that the converter wrote.")[4:8] != _IDENTIFIER:
        raise BinfeedError(f"{path} is not a TFLite file. Give the file that the converter wrote.")
    require_extra("litert", "A TFLite file")
    with unchanged([path]):
        try:
            graph = _Graph(path)
            inputs, outputs, precision = graph.ends("inputs"), graph.ends("outputs"), graph.precision()
        except (struct.error, LookupError, TypeError, ValueError) as error:
            raise BinfeedError(f"{path} is truncated or damaged. Copy or convert it again.") from error
        sha256 = files_sha256([path])
    return TfliteModel(
        name=name, sha256=sha256, files=(path,), inputs=inputs, outputs=outputs, precision=precision
    )


KIND = Kind(TfliteModel.description, lambda name: name.lower().endswith(SUFFIX), _find)
