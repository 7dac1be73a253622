"""The `onnxruntime` backend."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.backends.devices import Device, DeviceUnavailableError
from binfeed.backends.session import (
    DEFAULT_OPTIONS,
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    Session,
    choose_outputs,
    has_rows_for,
    not_a_row_each,
    require_one_input,
)
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.execution.resources import usable_cores
from binfeed.models.fp16 import cached_fp16
from binfeed.models.model import Model, TensorSpec
from binfeed.models.onnx import OnnxFile, import_onnxruntime

_CUDA = "CUDAExecutionProvider"
_ONLY_FATAL_LOGS = 4  # errors arrive as exceptions
_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"} | {
    f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class OnnxRuntimeSession(Session):
    def __init__(self, file: OnnxFile, device: Device, options: BackendOptions = DEFAULT_OPTIONS) -> None:
        self.model_name = str(file.path)
        self._session = _open_session(file.path, device, tf32=options.tf32)
        self.input = _only_input(file.path, self._session.get_inputs())
        self._outputs = _outputs(file.path, self._session.get_outputs(), options)
        precision = file.weight_type or str(self.input.dtype)
        if device.gpu is not None and self._session.get_provider_options()[_CUDA].get("use_tf32") != "0":
            precision += " (TF32 allowed)"
        versions = {"onnxruntime": import_onnxruntime().__version__}
        self.info = BackendInfo(BACKEND.name, str(device), device.hardware_name(), precision, versions)
        self._options = options
        self._checked: tuple[object, ...] = ()

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        if (batch.shape, batch.dtype) != self._checked:  # a timing loop repeats one shape
            self.input.check(batch)
            self._checked = (batch.shape, batch.dtype)
        try:
            outputs = self._session.run(self._outputs, inputs)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise self.failure(batch, error) from error
        if not has_rows_for(outputs[0].shape, len(batch), self._options):
            raise not_a_row_each(outputs[0].dtype, outputs[0].shape, len(batch))
        return {
            name: output if output.flags.owndata or not np.may_share_memory(output, batch) else output.copy()
            for name, output in zip(self._outputs, outputs, strict=True)
        }

    def close(self) -> None:
        del self._session


def _probe(device: Device, options: BackendOptions) -> None:
    device.hardware_name()
    if device.gpu is not None and _CUDA not in import_onnxruntime().get_available_providers():
        raise DeviceUnavailableError(
            "This build of ONNX Runtime has no CUDA support. "
            "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )


def _open(model: Model, device: Device, options: BackendOptions) -> AbstractContextManager[Session]:
    file = model.onnx_file()
    if options.precision == "fp16":
        file = cached_fp16(file)
    elif options.precision == "fp32":
        file.require_float32("run")
    session = OnnxRuntimeSession(file, device, options)
    session.model_name = model.name
    return closing(session)


BACKEND = Backend(
    name="onnxruntime",
    title="ONNX Runtime",
    forms=frozenset({"onnx"}),
    options=frozenset({"output_name", "tf32"}),
    precisions=("fp32", "fp16"),
    probe=_probe,
    open=_open,
)


def _open_session(path: Path, device: Device, *, tf32: bool) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.log_severity_level = _ONLY_FATAL_LOGS
    provider: object = "CPUExecutionProvider"
    if device.gpu is not None:
        provider = (_CUDA, {"device_id": device.gpu, "use_tf32": int(tf32)})
        if hasattr(onnxruntime, "preload_dlls"):  # from 1.21: finds the CUDA libraries that pip installed
            onnxruntime.preload_dlls()
    try:
        with library_logs_hidden():
            session = onnxruntime.InferenceSession(str(path), options, [provider], enable_fallback=False)
    except Exception as error:
        raise BinfeedError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {path} on {device}: {first_line(error)}. "
            "Export the model again, or upgrade ONNX Runtime."
        ) from error
    session.disable_fallback()  # older versions ignore the argument above
    # A provider whose libraries are missing is dropped with no more than a log line.
    if device.gpu is not None and _CUDA not in session.get_providers():
        raise DeviceUnavailableError(
            f"ONNX Runtime could not start CUDA on {device}. "
            "Install the CUDA and cuDNN versions that its build needs, or pass --device cpu."
        )
    return session


def _only_input(path: Path, inputs: list[Any]) -> TensorSpec:
    require_one_input(path, [each.name for each in inputs])
    name, kind, shape = inputs[0].name, inputs[0].type, inputs[0].shape
    if kind not in _DTYPES or not shape:
        raise BinfeedError(
            f"The input {name} of {path} is a {kind}{'' if shape else ' of no stated shape'}. "
            "Export it to take a batch of floats or integers, with the batch as the first dimension."
        )
    sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape)
    return TensorSpec(name, np.dtype(_DTYPES[kind]), sizes)


def _outputs(path: Path, outputs: list[Any], options: BackendOptions) -> list[str]:
    dtypes = {each.name: np.dtype(_DTYPES[each.type]) if each.type in _DTYPES else None for each in outputs}
    names = choose_outputs(path, dtypes, options)
    if all(dtype is None for dtype in dtypes.values()):
        raise BinfeedError(f"{path} has no output of floats or integers. Export it to give class scores.")
    if dtypes[names[0]] is None:
        raise BinfeedError(
            f"The output {names[0]} of {path} holds neither floats nor integers. Name another."
        )
    return names
