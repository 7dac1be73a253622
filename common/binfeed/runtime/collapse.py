"""Runs an INT8 file beside its float model, and tells whether its outputs have collapsed. It needs no labels.

The error is held against an output's norm, and also against its spread between samples, since most of the
norm may be a constant: ResNet-18's logits are within 25% of float's when most predictions have changed.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.runtime.layers import FLOATS
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.graph import add_outputs, load_model, reads, tensor_types
from binfeed.runtime.models.int8 import LAYER_TYPES
from binfeed.runtime.models.int8.layers import ARITHMETIC
from binfeed.runtime.models.onnx import INT8_TARGET_KEY, MODEL_KEY, OnnxFile, cpu_session
from binfeed.runtime.views import filled, regroup

# Of eight models, those that lost up to 3 points of top-1 were below both, and those that lost 5 were not.
_MOST_OF_NORM = 0.4
_MOST_OF_SPREAD = 0.75  # the mean output, given for every sample, would score 1

_MOST_KEPT_BYTES = 500_000_000

_REARRANGING = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_BRANCHING = {"If", "Loop", "Scan"}


@dataclass(frozen=True, kw_only=True)
class Damage:
    """How far INT8 moves `tensor`, which is `output` or a part that it is made from, on `samples`.

    The root mean square of the difference is `of_spread` times that of the float tensor about its mean over
    the samples, and `of_norm` times that of the float tensor. Both are infinite if a value is not finite.
    """

    output: str
    tensor: str
    samples: int
    of_spread: float
    of_norm: float

    @property
    def collapsed(self) -> bool:
        return self.of_norm > _MOST_OF_NORM or self.of_spread > _MOST_OF_SPREAD

    def __str__(self) -> str:
        part = "" if self.tensor == self.output else f"{printable(self.tensor)}, for "
        name = f"{part}the output {printable(self.output)}{',' if part else ''}"
        if self.of_norm == math.inf:
            return f"{name} is not finite"
        return (
            f"{name} differs from the float model's by {self.of_norm:.1%} of its norm, and "
            f"{self.of_spread:.0%} of its spread between samples"
        )


class _Sums:
    """One tensor's running sums, so that memory does not grow with the samples."""

    def __init__(self) -> None:
        self._count, self._error, self._norm, self._spread = 0, 0.0, 0.0, 0.0
        self._mean = np.zeros(0)

    def add(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        size = max(expected.size, actual.size, self._mean.size)  # a list of boxes has any length
        expected, actual, mean = (
            np.pad(each.astype(np.float64).ravel(), (0, size - each.size))
            for each in (expected, actual, self._mean)
        )
        masked = np.isinf(expected) & (expected == actual)
        expected[masked] = actual[masked] = 0
        self._count += 1
        with np.errstate(invalid="ignore"):
            self._mean = mean + (expected - mean) / self._count  # Welford's
            self._spread += float(np.vdot(expected - mean, expected - self._mean))
            self._error += float(np.vdot(actual - expected, actual - expected))
            self._norm += float(np.vdot(expected, expected))

    def shares(self) -> dict[str, float]:
        if not math.isfinite(self._error):
            return {"of_spread": math.inf, "of_norm": math.inf}
        norm = self._norm or self._error or 1
        # Where all samples give one answer, the norm is the only scale.
        spread = self._spread * self._count / (self._count - 1) if self._spread else norm
        return {"of_spread": math.sqrt(self._error / spread), "of_norm": math.sqrt(self._error / norm)}


def worst_damage(reference: OnnxFile, int8: OnnxFile, batches: Iterable[NDArray[Any]]) -> Damage:
    """Run both files on the CPU, and give the tensor that fares worst of those behind any output."""
    model, input_spec = load_model(reference), reference.inputs[0]
    outputs = _tensors_to_judge(model)
    if not outputs:
        raise BinfeedError(f"No output of {reference.path} depends on its input's values. Export it again.")
    sums = {name: _Sums() for name in outputs}
    rows, samples, target = input_spec.shape[0] or 1, 0, int8.metadata[INT8_TARGET_KEY]
    with _running_float(reference):
        float_session = _session(model, outputs, as_written=True)
    with _running_int8(reference, target):  # a CPU's integer kernels say nothing of a GPU's
        int8_session = _session(load_model(int8), outputs, as_written=target != "cpu")
    for real in regroup(batches, rows):
        feed = {input_spec.name: filled(real, rows)}
        with _running_float(reference):
            expected = _results(float_session, feed)
        with _running_int8(reference, target):
            _add(sums, expected, _results(int8_session, feed), rows, len(real))
            if not samples:  # the very file too, since more outputs change how its nodes are fused
                cpu_session(int8.path, as_written=target != "cpu").run(None, feed)
        samples += len(real)
    found = [
        Damage(output=outputs[name], tensor=name, samples=samples, **sums[name].shares()) for name in sums
    ]
    return max(found, key=lambda damage: (damage.collapsed, damage.of_spread))


def squared_errors(
    reference: OnnxFile, models: Iterable[Any], batches: Iterable[NDArray[Any]]
) -> Iterator[float]:
    """Yield each INT8 model's error in what the outputs are made from, in squared shares of its spread."""
    model, input_spec = load_model(reference), reference.inputs[0]
    outputs, rows, known = _tensors_to_judge(model), input_spec.shape[0] or 1, []
    with _running_float(reference):
        session = _session(model, outputs, as_written=True)
        for real in regroup(batches, rows):
            expected = _results(session, feed := {input_spec.name: filled(real, rows)})
            known.append((feed, expected, len(real)))
            if len(known) * sum(expected[name].nbytes for name in outputs) > _MOST_KEPT_BYTES:
                break
    for each in models:
        sums = {name: _Sums() for name in outputs}
        with _running_int8(reference, "one layer"):
            session = _session(each, outputs, as_written=True)
            for feed, expected, count in known:
                _add(sums, expected, _results(session, feed), rows, count)
        yield sum(tensor.shares()["of_spread"] ** 2 for tensor in sums.values())


def _session(model: Any, outputs: Iterable[str], *, as_written: bool) -> Any:
    add_outputs(model.graph, outputs)
    return cpu_session(model.SerializeToString(), as_written=as_written)


def _add(
    sums: dict[str, _Sums], expected: dict[str, Any], actual: dict[str, Any], rows: int, real: int
) -> None:
    for name, tensor in sums.items():
        has_rows = expected[name].shape[:1] == actual[name].shape[:1] == (rows,)
        for row in range(real) if has_rows else [...]:
            tensor.add(expected[name][row], actual[name][row])


def _running_float(file: OnnxFile) -> AbstractContextManager[None]:
    fault = f"{file.path} does not run in float on ONNX Runtime"
    return failing_as(fault, "Export it again.", unless=(OSError,))


def _running_int8(reference: OnnxFile, target: str) -> AbstractContextManager[None]:
    way_out = "Name the layers at that node with --keep-float, or export the model again."
    if reference.uses_float16:
        way_out = "The model is in float16. Quantise its float32 form."
    name = reference.metadata.get(MODEL_KEY, reference.path)
    return failing_as(f"{name} in INT8 for {target} does not run on ONNX Runtime", way_out, unless=(OSError,))


def _results(session: Any, feed: dict[str, NDArray[Any]]) -> dict[str, Any]:
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def _tensors_to_judge(model: Any) -> dict[str, str]:
    """Map the float tensors that the outputs are made from to those outputs.

    Each part of a Concat counts alone, or a detector's boxes would hide its scores. Classes, and boxes after
    NMS, jump at the least change, so what they were chosen from counts in their place.
    """
    types = tensor_types(model)
    parts = {each.name: [each.name] for each in model.graph.input}  # of each tensor that the input decides
    chosen: set[str] = set()
    for node in model.graph.node:
        read = [name for name in reads(node) if name in parts]
        if not read or node.op_type in ("Shape", "Size"):
            continue
        gives_floats = all(types.get(name) in FLOATS for name in node.output if name)
        chooses = not gives_floats and any(types.get(name) in FLOATS for name in read)
        follows_choice = node.op_type not in LAYER_TYPES and not chosen.isdisjoint(read)
        if is_chosen := chooses or follows_choice or node.op_type in _BRANCHING:
            chosen.update(node.output)
        sources = list(dict.fromkeys(part for name in read for part in parts[name]))
        only_rescales = node.op_type in ARITHMETIC and len(read) == 1 and len(sources) > 1
        for name in node.output:
            parts[name] = sources if is_chosen or only_rescales or node.op_type in _REARRANGING else [name]
    judged: dict[str, str] = {}
    for output in (each.name for each in model.graph.output if each.name in parts):
        is_whole = len(parts[output]) == 1 and output not in chosen
        judged |= dict.fromkeys([output] if is_whole else parts[output], output)
    return judged
