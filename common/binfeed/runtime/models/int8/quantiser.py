"""Calibrates an ONNX file on a batch set, and writes it in INT8."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from binfeed.batches.reader import BatchSet
from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import replacing
from binfeed.core.progress import note, progress
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY, fingerprints
from binfeed.runtime.models.graph import load_model, require_nodes
from binfeed.runtime.models.int8 import KEPT_KEY, LAYER_TYPES, METHOD_KEY, METHODS, Target
from binfeed.runtime.models.int8 import layers as graphs
from binfeed.runtime.models.int8.layers import Feed, Method, Quantise
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.onnx import (
    INT8_TARGET_KEY,
    MODEL_KEY,
    OnnxFile,
    cpu_session,
    import_onnxruntime,
    read_onnx_file,
)
from binfeed.runtime.models.onnx_model import OnnxModel

QUICK_METHOD = "percentile"

_CODE = [
    Path(__file__).parent / name for name in ("quantiser.py", "layers.py", "percentile.py", "../graph.py")
]
_MOST_OF_THE_SIZE = 0.44
_LEAST_ROOM = 0.03  # of the size


class Quantiser:
    """A float model and its calibration samples, from which any number of INT8 files can be written.

    Attributes:
        layers: The nodes that can be quantised. Those in `keep_float` never are.
        weighted: Those, and the nodes of their types whose weights have a form that stays in float.
    """

    def __init__(
        self, file: OnnxFile, calibration: BatchSet, target: Target, keep_float: Sequence[str] = ()
    ) -> None:
        self.file, self._target, self._keep_float = file, target, list(keep_float)
        self._name, self._calibration = file.metadata.get(MODEL_KEY, str(file.path)), calibration
        _require_quantisable(file)
        with self._explained("Check that it runs in float, with binfeed bench --backend onnxruntime."):
            model = load_model(file)
            require_nodes(model.graph, keep_float, self._name)
            self._model = graphs.prepared(model, float16=file.float_type == "float16")
        self.layers = [node.name for node in graphs.layers(self._model.graph)]
        self.weighted = [node.name for node in graphs.weighted_nodes(self._model.graph)]
        self.uncounted = graphs.uncounted_nodes(self._model.graph)
        if not set(self.layers) - set(keep_float):
            cause = "--keep-float names every" if self.layers else "it has no"
            raise BinfeedError(
                f"Nothing in {self._name} would be in INT8: {cause} {'/'.join(LAYER_TYPES)} node with "
                "constant weights. Run it in float."
            )
        self._feeds = partial(_feeds, calibration, file.inputs[0])
        self._calibrated: dict[str, Quantise] = {}

    def methods(self, named: str | None) -> list[str]:
        """List those that serve this model and target, or refuse the one that is `named` unless it does."""
        objections = {
            name: _method(name).objection(self._model, self._target)
            for name in ([named] if named else METHODS)
        }
        if named and objections[named]:
            raise UsageError(f"--method {named} does not apply, since {objections[named]}. Leave it out.")
        return [name for name, objection in objections.items() if not objection]

    def calibrate(self, method: str) -> None:
        if method not in self._calibrated:
            with self._explained("Check that it runs in float, with binfeed bench --backend onnxruntime."):
                self._calibrated[method] = _method(method).calibrate(self._model, self._feeds, self._target)

    def write(
        self, path: Path, method: str, also_float: Sequence[str] = (), metadata: Mapping[str, str] = {}
    ) -> list[str]:
        """Write an INT8 file with `metadata` besides the float model's, and name its layers in INT8."""
        kept = list(dict.fromkeys([*self._keep_float, *also_float]))
        self.calibrate(method)
        with self._explained("Name the layer at fault with --keep-float, or export the model again."):
            model = self._calibrated[method](kept)
            own = {INT8_TARGET_KEY: self._target, METHOD_KEY: method, KEPT_KEY: json.dumps(kept)}
            onnx.helper.set_model_props(model, {**self.file.metadata, **own, **metadata})
            content = model.SerializeToString()
        with replacing(path) as draft:
            draft.write_bytes(content)
        return graphs.in_int8(model.graph, self._model.graph)

    def with_only(self, method: str, layers: Sequence[str]) -> Any:
        """Give the model with just these layers in INT8."""
        with self._explained("Name the layer at fault with --keep-float, or export the model again."):
            return self._calibrated[method]([*self._keep_float, *(set(self.layers) - set(layers))])

    def layers_that_fail(self, method: str) -> tuple[str, ...]:
        """Find, by halving, the layers with which a model cannot be made or run."""

        def failing(some: list[str]) -> list[str]:
            try:
                content = self.with_only(method, some).SerializeToString()
                with self._explained(""):
                    cpu_session(content, as_written=self._target != "cpu").run(None, self._first_feed)
            except BinfeedError:
                half = len(some) // 2
                return failing(some[:half]) + failing(some[half:]) if half else some
            return []

        return tuple(failing(self.layers))

    def affordable(self, method: str, ranked: Sequence[str]) -> tuple[str, ...]:
        """Take each of the `ranked` nodes that can stay in float with the file well under half its size."""
        weights = graphs.weights_of(self._model.graph)
        counts = {
            node.name: math.prod(weights[node.input[1]].dims) for node in graphs.layers(self._model.graph)
        }
        spare_bytes = np.dtype(self.file.float_type or "float32").itemsize - 1
        quantised, whole = self._calibrated[method](self._keep_float), self._model.ByteSize()
        size = quantised.ByteSize()
        if self._target == "tensorrt":  # whose files hold floats, which an engine does not
            size -= spare_bytes * sum(
                counts[name] for name in graphs.in_int8(quantised.graph, self._model.graph)
            )
        room, taken = max(_MOST_OF_THE_SIZE * whole - size, _LEAST_ROOM * whole), []
        for name in ranked:
            if (cost := spare_bytes * counts.get(name, 0)) <= room:
                room -= cost
                taken.append(name)
        return tuple(taken)

    @cached_property
    def multiplications(self) -> dict[str, int]:
        """Those of each convolution and matrix product, for the smallest batch."""
        return graphs.multiplications(self._model, self._first_feed)

    @cached_property
    def _first_feed(self) -> Feed:
        return next(self._feeds())

    @contextmanager
    def _explained(self, way_out: str) -> Iterator[None]:
        with failing_as(f"Cannot quantise {self._name}", way_out, unless=(OSError,)), library_logs_hidden():
            yield


def _method(name: str) -> Method:
    method: Method = import_module(METHODS[name]).METHOD
    return method


def samples_metadata(calibration: BatchSet) -> dict[str, str]:
    return {SAMPLES_KEY: " ".join(fingerprints(calibration))}


def quantised_model(model: Model, calibration: BatchSet, target: Target, keep_float: Sequence[str]) -> Model:
    """Give the model in INT8, under its own name. It is quantised once for each calibration set."""
    file = model.onnx_file()

    def make(path: Path) -> None:
        samples = counted(calibration.sample_count, "sample")
        note(f"Quantising for {target}, on the {samples} in {calibration.path}.")
        Quantiser(file, calibration, target, keep_float).write(
            path, QUICK_METHOD, (), samples_metadata(calibration)
        )

    versions = [onnx.__version__, import_onnxruntime().__version__]
    parts = [file.sha256, fingerprints(calibration), target, sorted(set(keep_float)), versions]
    int8 = read_onnx_file(made_once(cache_path("models", f"{file.path.stem}-int8.onnx", parts, _CODE), make))
    return OnnxModel.of(model.name, int8)


def _feeds(calibration: BatchSet, input_spec: TensorSpec) -> Iterator[Feed]:
    """Yield the smallest batches that the model takes. A short one is filled with repeats."""
    rows, sample_shape = input_spec.shape[0] or 1, calibration.sample_shape[1 - len(input_spec.shape) :]
    with progress("Calibrating", calibration.sample_count, "samples") as advance:
        for batch in calibration.read(rows):
            views = batch.data.reshape(-1, *sample_shape)  # a model may take a video's views one by one
            for first in range(0, len(views), rows):
                data = np.resize(views[first : first + rows], (rows, *sample_shape))
                input_spec.check(data)
                yield {input_spec.name: data}
            advance(len(batch.data))


def _require_quantisable(file: OnnxFile) -> None:
    if file.narrow_type or file.weight_type == "int8":
        raise BinfeedError(f"{file.path} is quantised already. Give the float model that it was made from.")
    file.require_one_input("calibration")
    if len(file.inputs[0].shape) < 2:
        raise BinfeedError(
            f"{file.path} takes {file.inputs[0]}, and a batch set feeds one batch. "
            "Export it with the batch as its only input."
        )
    file.require_one_protobuf("quantising", "Use NVIDIA's Model Optimizer or NNCF.")
