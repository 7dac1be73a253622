"""The `onnxruntime` backend."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.devices import Device, DeviceUnavailableError
from binfeed.backends.session import (
    DEFAULT_OPTIONS,
    BackendInfo,
    BackendOptions,
    TensorSpec,
    choose_output,
    has_rows_for,
    not_a_row_each,
    require_one_input,
    run_failure,
)
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.execution.resources import usable_cores
from binfeed.models.onnx import read_onnx_file

_CUDA = "CUDAExecutionProvider"
_ONLY_FATAL_LOGS = 4  # errors arrive as exceptions
_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"} | {
    f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    import onnxruntime

    return onnxruntime


def require_provider(device: Device) -> None:
    if device.gpu is not None and _CUDA not in import_onnxruntime().get_available_providers():
        raise DeviceUnavailableError(
            "This build of ONNX Runtime has no CUDA support. "
            "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )


class OnnxRuntimeBackend:
    def __init__(self, path: Path, device: Device, options: BackendOptions = DEFAULT_OPTIONS) -> None:
        weight_type = read_onnx_file(path).weight_type
        device_name = device.hardware_name()
        self._session = _open_session(path, device, tf32=options.tf32)
        self.input = _only_input(path, self._session.get_inputs())
        self._outputs = [_scores_output(path, self._session.get_outputs(), options)]
        precision = weight_type or str(self.input.dtype)
        if device.gpu is not None and self._session.get_provider_options()[_CUDA].get("use_tf32") != "0":
            precision += " (TF32 allowed)"
        versions = {"onnxruntime": import_onnxruntime().__version__}
        self.info = BackendInfo("onnxruntime", str(device), device_name, precision, versions)
        self._options = options
        self._checked: tuple[object, ...] = ()

    def run(self, batch: NDArray[Any]) -> NDArray[Any]:
        if (batch.shape, batch.dtype) != self._checked:  # a timing loop repeats one shape
            self.input.check(batch)
            self._checked = (batch.shape, batch.dtype)
        try:
            output: NDArray[Any] = self._session.run(self._outputs, {self.input.name: batch})[0]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise run_failure(self.info, batch, error) from error
        if not has_rows_for(output.shape, len(batch), self._options):
            raise not_a_row_each(output.dtype, output.shape, len(batch))
        return output if output.flags.owndata or not np.may_share_memory(output, batch) else output.copy()

    def close(self) -> None:
        del self._session


def _open_session(path: Path, device: Device, *, tf32: bool) -> Any:
    require_provider(device)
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


def _scores_output(path: Path, outputs: list[Any], options: BackendOptions) -> str:
    dtypes = {each.name: np.dtype(_DTYPES[each.type]) if each.type in _DTYPES else None for each in outputs}
    name = choose_output(path, dtypes, options)
    if all(dtype is None for dtype in dtypes.values()):
        raise BinfeedError(f"{path} has no output of floats or integers. Export it to give class scores.")
    if dtypes[name] is None:
        raise BinfeedError(f"The output {name} of {path} holds neither floats nor integers. Name another.")
    return name
