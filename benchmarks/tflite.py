"""Writes TFLite files by LiteRT's schema, since its converters need TensorFlow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

Scale = tuple[float, int]


class Graph:
    """A graph that is built tensor by tensor. A side of -1 is open, and a `scale` has its zero point."""

    def __init__(self) -> None:
        self._graph = schema.SubGraphT(tensors=[], operators=[])
        self._file = schema.ModelT(
            version=3, subgraphs=[self._graph], operatorCodes=[], buffers=[schema.BufferT()]
        )

    def tensor(self, shape: Sequence[int], dtype: str, scale: Scale | None = None) -> int:
        number = len(self._graph.tensors)
        self._graph.tensors.append(
            schema.TensorT(
                name=f"tensor{number}",
                shape=[abs(side) for side in shape],
                shapeSignature=list(shape),
                type=getattr(schema.TensorType, dtype.upper()),
                quantization=scale and schema.QuantizationParametersT(scale=[scale[0]], zeroPoint=[scale[1]]),
            )
        )
        return number

    def constant(self, values: NDArray[Any], scale: Scale | None = None) -> int:
        number = self.tensor(values.shape, values.dtype.name, scale)
        self._graph.tensors[number].buffer = len(self._file.buffers)
        self._file.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return number

    def operator(self, name: str, inputs: Sequence[int], output: int) -> int:
        code = getattr(schema.BuiltinOperator, name)
        self._graph.operators.append(
            schema.OperatorT(opcodeIndex=len(self._file.operatorCodes), inputs=list(inputs), outputs=[output])
        )
        self._file.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return output

    def convolution(self, inputs: Sequence[int], output: int, stride: int = 1) -> int:
        """Add one without padding, of a map, its kernels [out, height, width, in] and their biases."""
        self.operator("CONV_2D", inputs, output)
        last = self._graph.operators[-1]
        last.builtinOptionsType = schema.BuiltinOptions.Conv2DOptions
        last.builtinOptions = schema.Conv2DOptionsT(
            padding=schema.Padding.VALID, strideW=stride, strideH=stride
        )
        return output

    def write(self, path: Path, inputs: Sequence[int], outputs: Sequence[int]) -> Path:
        self._graph.inputs, self._graph.outputs = list(inputs), list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self._file.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def write_small_network(path: Path) -> Path:
    """Write seeded convolutions from 224 x 224 pixels to 1,000 scores, of a mobile model's cost."""
    graph, random = Graph(), np.random.default_rng(0)
    side, channels = 224, 3
    first = last = graph.tensor((-1, side, side, channels), "float32")
    for width, kernel in ((32, 3), (64, 3), (128, 3), (256, 3), (256, 3), (128, 6), (1000, 1)):
        kernels = random.normal(0, 1 / kernel / channels**0.5, (width, kernel, kernel, channels))
        side, channels = (side - kernel) // 2 + 1, width
        weights = map(graph.constant, (kernels.astype(np.float32), np.zeros(width, np.float32)))
        last = graph.convolution([last, *weights], graph.tensor((-1, side, side, width), "float32"), 2)
    flat = graph.constant(np.array([-1, channels], np.int32))
    return graph.write(
        path, [first], [graph.operator("RESHAPE", [last, flat], graph.tensor((-1, channels), "float32"))]
    )
