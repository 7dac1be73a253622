"""The `onnxruntime` backend."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.runtime.backends import onnxruntime_cuda as cuda
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.emulated_fp16 import with_real_float16
from binfeed.runtime.backends.gpu_state import driver_version
from binfeed.runtime.backends.input_choice import split_inputs
from binfeed.runtime.backends.saturation import Sums, plan_sums
from binfeed.runtime.backends.session import (
    DATA_DEPENDENT,
    UNREADABLE,
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    OutputChoice,
    OutputFault,
    Session,
)
from binfeed.runtime.backends.timing import Speed, time_on_gpu
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.model_file import total_bytes
from binfeed.runtime.models.onnx import OnnxFile, import_onnxruntime, load_structure, opset_of, subgraphs

_OLDEST_OPSET = 7
_DATA_DEPENDENT_OPS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name for name in ("float16", "bool", *_INTEGERS)
}


class OnnxRuntimeSession(Session):
    def __init__(self, file: OnnxFile, device: Device, options: BackendOptions) -> None:
        self.model_name = str(file.path)
        self.model_bytes = total_bytes(file.files)
        sums = plan_sums(file) if device.gpu is None else Sums()
        if sums.note:
            self.note(sums.note)
        self._session = _open_session(
            file, device, options.thread_count, tf32=options.tf32, wide_sums=sums.widen
        )
        inputs = {each.name: each for each in self._session.get_inputs()}
        self.input, self.further_inputs = split_inputs(file.path, list(map(_spec, inputs.values())), options)
        _require_batch(file.path, inputs[self.input.name])
        self.output_choice: OutputChoice = OutputChoice(
            file.path,
            self.input,
            _outputs(file.path, self._session, inputs[self.input.name].shape[0], options),
            options,
        )
        precision = (file.precision or str(self.input.dtype)) + sums.remark
        versions, hardware = (
            {"onnxruntime": import_onnxruntime().__version__},
            device.hardware_name(options.threads),
        )
        if device.gpu is not None:
            placed = cuda.placement(self._session, file, device, tf32=options.tf32)
            precision += f" ({', '.join(placed.on_precision)})" if placed.on_precision else ""
            versions, hardware = versions | driver_version(), ", ".join([hardware, *placed.on_device])
            for message in placed.warnings:
                self.warn(message)
        self.info = BackendInfo(BACKEND.name, str(device), hardware, precision, versions, emulated=sums.widen)
        self._device = device
        self._checked: tuple[object, ...] = ()

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        if (batch.shape, batch.dtype) != self._checked:  # a timing loop repeats one shape
            self.input.check(batch)
            self._checked = (batch.shape, batch.dtype)
        names = self.output_choice.names
        try:
            outputs = dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise self.failure(batch, error) from error
        return {
            name: output if output.flags.owndata or not np.may_share_memory(output, batch) else output.copy()
            for name, output in self.output_choice.pick(outputs, len(batch)).items()
        }

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """On a GPU, time the copies and the compute apart."""
        if self._device.gpu is None:
            return super().measure_speed(batches, budget_s)
        first = batches[0][self.input.name]
        trace = partial(cuda.trace, self._session, self._device, batches, self.output_choice.names)
        try:
            speed = time_on_gpu(trace, len(first), budget_s, self._device, self.warn)
        except Exception as error:
            raise self.failure(first, error) from error
        return speed.with_gpu(enqueue_ms=None, overlapped=False)

    def close(self) -> None:
        del self._session


def _probe(device: Device, options: BackendOptions) -> None:
    device.hardware_name()
    if device.gpu is not None:
        cuda.require_cuda(device)


def _open(model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> Session:
    file = model.onnx_file()
    if options.precision == "fp16":
        file = cached_fp16(file, options.keep_float)
    elif options.precision == "fp32":
        file.require_float32("run")
    session = stack.enter_context(closing(OnnxRuntimeSession(file, device, options)))
    session.model_name = model.name
    return with_real_float16(session, file) if device.gpu is None else session


BACKEND = Backend(
    name="onnxruntime",
    title="ONNX Runtime",
    forms=frozenset({"onnx"}),
    options=frozenset({"output_name", "inputs", "keep_float", "threads", "tf32"}),
    precisions=("fp32", "fp16"),
    probe=_probe,
    open=_open,
)


def _open_session(file: OnnxFile, device: Device, threads: int, *, tf32: bool, wide_sums: bool) -> Any:
    path, onnxruntime = file.path, import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = cuda.ONLY_FATAL_LOGS
    if wide_sums:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if device.gpu is not None or file.float_type == "float16":
        # Q/DQ rewrites assume float32 scales. In float16 a bias overflows, and a fused Concat is invalid.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        if device.gpu is not None:
            session = cuda.open_on_gpu(str(path), options, device, tf32=tf32)
        else:
            with library_logs_hidden():
                providers = ["CPUExecutionProvider"]
                session = onnxruntime.InferenceSession(str(path), options, providers, enable_fallback=False)
    except DeviceUnavailableError:
        raise
    except Exception as error:
        raise BinfeedError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {path} on {device}: {first_line(error)}. "
            + _way_to_load(path)
        ) from error
    session.disable_fallback()  # older versions ignore the argument above
    return session


def _way_to_load(path: Path) -> str:
    if (opset := opset_of(load_structure(path)) or _OLDEST_OPSET) >= _OLDEST_OPSET:
        return "Export the model again, or upgrade ONNX Runtime."
    return (
        f"It is in opset {opset}, and ONNX Runtime runs opset {_OLDEST_OPSET} and later. Export it again, or "
        "convert it with onnx.version_converter."
    )


def _require_batch(path: Path, tensor: Any) -> None:
    name, kind, shape = tensor.name, tensor.type, tensor.shape
    if kind not in _DTYPES or not shape:
        raise BinfeedError(
            f"The input {name} of {path} is a {kind}{'' if shape else ' of no stated shape'}. "
            "Export it to take a batch of floats or integers, with the batch as the first dimension."
        )


def _spec(tensor: Any) -> TensorSpec:
    sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in tensor.shape)
    return TensorSpec(tensor.name, np.dtype(_DTYPES.get(tensor.type, "object")), sizes)


def _outputs(
    path: Path, session: Any, batch: object, options: BackendOptions
) -> dict[str, TensorSpec | OutputFault]:
    readable = {each.name: each for each in session.get_outputs() if each.type in _DTYPES}
    open_ended = {
        name for name, each in readable.items() if each.shape[:1] != [batch] or None in _spec(each).shape[1:]
    }
    varying: set[str] = set()
    is_chosen = options.output_name is not None or options.last_output or options.any_length
    if open_ended and len(readable) > 1 and not is_chosen:
        varying = open_ended & _after_data_dependent_nodes(path)
    if varying == set(readable):  # the main one may still have a row for each sample, and can be timed
        varying -= {min(readable, key=lambda name: _spec(readable[name]).dtype.kind != "f", default="")}
    specs = {name: DATA_DEPENDENT if name in varying else _spec(each) for name, each in readable.items()}
    return {each.name: specs.get(each.name, UNREADABLE) for each in session.get_outputs()}


def _after_data_dependent_nodes(path: Path) -> set[str]:
    """Name the tensors that follow from a node such as NMS. ONNX Runtime's shapes do not tell them apart."""
    after: set[str] = set()
    for graph in subgraphs(load_structure(path).graph):
        for node in graph.node:
            if node.op_type in _DATA_DEPENDENT_OPS or after.intersection(node.input):
                after.update(filter(None, node.output))
    return after
