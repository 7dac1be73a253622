"""Calibrates an ONNX file on a batch set, and writes it in INT8."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.cache import cache_path, made_once
from binfeed.core.errors import BinfeedError
from binfeed.core.files import replacing
from binfeed.core.progress import note, progress
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models import int8_graph
from binfeed.runtime.models.calibration_samples import SAMPLES_KEY, fingerprints
from binfeed.runtime.models.graph import load_model, require_nodes
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.onnx import (
    INT8_TARGET_KEY,
    MODEL_KEY,
    OnnxFile,
    import_onnxruntime,
    read_onnx_file,
)
from binfeed.runtime.models.onnx_model import OnnxModel

Target = Literal["tensorrt", "cpu"]

KEPT_KEY = "binfeed.keep_float"

_CODE = [Path(__file__).with_name(name) for name in ("int8.py", "int8_graph.py", "graph.py")]


class Calibrated:
    """A float model and the histograms of its tensors, from which any number of INT8 files can be written.

    `layers` names the nodes that can be quantised. Those in `keep_float` never are.
    """

    def __init__(self, file: OnnxFile, calibration: BatchSet, keep_float: Sequence[str] = ()) -> None:
        self._file, self._keep_float = file, list(keep_float)
        self._name = file.metadata.get(MODEL_KEY, str(file.path))
        _require_quantisable(file)
        with self._explained("Check that it runs in float, with binfeed bench --backend onnxruntime."):
            model = load_model(file)
            require_nodes(model.graph, keep_float, self._name)
            self._model = int8_graph.prepared(model, float16=file.float_type == "float16")
            self.layers: list[str] = [node.name for node in int8_graph.layers(self._model.graph)]
            if not set(self.layers) - set(keep_float):
                cause = "--keep-float names every" if self.layers else "it has no"
                raise BinfeedError(
                    f"Nothing in {self._name} would be in INT8: {cause} "
                    f"{'/'.join(int8_graph.LAYER_TYPES)} node with constant weights. Run it in float."
                )
            self._histograms = int8_graph.collect_histograms(self._model, _feeds(calibration, file.inputs[0]))
        self._samples = " ".join(fingerprints(calibration))

    def write(
        self, path: Path, target: Target, also_float: Sequence[str] = (), metadata: Mapping[str, str] = {}
    ) -> None:
        """Write an INT8 file, which has `metadata` besides the float model's. It is not run."""
        kept = list(dict.fromkeys([*self._keep_float, *also_float]))
        with self._explained("Name the layer at fault with --keep-float, or export the model again."):
            model = int8_graph.quantised(self._model, self._histograms, kept, for_gpu=target == "tensorrt")
            own = {INT8_TARGET_KEY: target, KEPT_KEY: json.dumps(kept), SAMPLES_KEY: self._samples}
            onnx.helper.set_model_props(model, {**self._file.metadata, **own, **metadata})
            content = model.SerializeToString()
        with replacing(path) as draft:
            draft.write_bytes(content)

    @contextmanager
    def _explained(self, way_out: str) -> Iterator[None]:
        with failing_as(f"Cannot quantise {self._name}", way_out, unless=(OSError,)), library_logs_hidden():
            yield


def quantised_model(model: Model, calibration: BatchSet, target: Target, keep_float: Sequence[str]) -> Model:
    """Give the model in INT8, under its own name. It is quantised once for each calibration set."""
    file = model.onnx_file()

    def make(path: Path) -> None:
        samples = counted(calibration.sample_count, "sample")
        note(f"Quantising for {target}, on the {samples} in {calibration.path}.")
        Calibrated(file, calibration, keep_float).write(path, target)

    versions = [onnx.__version__, import_onnxruntime().__version__]
    parts = [file.sha256, fingerprints(calibration), target, sorted(set(keep_float)), versions]
    int8 = read_onnx_file(made_once(cache_path("models", f"{file.path.stem}-int8.onnx", parts, _CODE), make))
    return OnnxModel.of(model.name, int8)


def _feeds(calibration: BatchSet, input_spec: TensorSpec) -> Iterator[dict[str, NDArray[Any]]]:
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
