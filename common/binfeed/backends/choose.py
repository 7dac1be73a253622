"""Opens the backend that was asked for, or the best one at hand."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from binfeed.backends.base import Backend
from binfeed.backends.devices import Device, DeviceUnavailableError, gpu_names, parse_device
from binfeed.backends.models import Model, cache_key
from binfeed.backends.onnx_file import read_onnx_file
from binfeed.backends.onnx_runtime import OnnxRuntimeBackend, require_provider
from binfeed.errors import BinfeedError, UsageError
from binfeed.files import cache_folder
from binfeed.progress import note

if TYPE_CHECKING:
    from binfeed.backends.pytorch import TorchBackend

BackendName = Literal["auto", "onnxruntime", "torch"]

_EXPORT_REVISION = "1"  # raise it when export.py writes something else for the same libraries


@contextmanager
def open_backend(model: Model, *, backend: BackendName, device: str | None) -> Iterator[Backend]:
    """Only what was left open ("auto", None) is chosen. A timm model is exported when first needed."""
    passed_over: list[str] = []
    *preferred, last = _candidates(model, backend, device)
    for candidate in preferred:
        try:
            opened = _open(model, *candidate)
            break
        except DeviceUnavailableError as error:
            passed_over.append(str(error))
    else:
        try:
            opened = _open(model, *last)
        except DeviceUnavailableError as error:
            raise DeviceUnavailableError("\n".join(dict.fromkeys([*passed_over, str(error)]))) from error
    if backend == "auto" or passed_over:
        note(" ".join([f"Chose {opened.info.name} on {opened.info.device}.", *passed_over]))
    with closing(opened):
        yield opened


def _candidates(model: Model, backend: BackendName, device: str | None) -> list[tuple[BackendName, Device]]:
    """Best first: any GPU before the CPU, and ONNX Runtime before torch."""
    if backend == "torch" and model.onnx_file is not None:
        raise UsageError(
            f"The torch backend runs timm models, and {model.name} is an ONNX file. "
            "Pass --backend onnxruntime, or the timm model's name."
        )
    if device is not None:
        devices = [parse_device(device)]
    else:
        devices = [Device(gpu=0), Device()] if gpu_names() else [Device()]
    names: list[BackendName] = [backend]
    if backend == "auto":
        names = ["onnxruntime", "torch"] if model.onnx_file is None else ["onnxruntime"]
    return [(name, each) for each in devices for name in names]


def _open(model: Model, backend: BackendName, device: Device) -> "OnnxRuntimeBackend | TorchBackend":
    device.hardware_name()  # a missing device fails before a slow import or export
    if backend == "torch":
        from binfeed.backends.pytorch import TorchBackend

        return TorchBackend(model, device)
    require_provider(device)
    return OnnxRuntimeBackend(model.onnx_file or _cached_export(model), device)


def _cached_export(model: Model) -> Path:
    key = cache_key(model.name, model.sha256, _EXPORT_REVISION)
    stem = re.sub(r"[^\w.-]", "_", model.name)
    path = cache_folder("models") / f"{stem}-{key[:16]}.onnx"
    with suppress(BinfeedError):  # missing or damaged
        return read_onnx_file(path).path
    from binfeed.backends.export import export_timm_model

    export_timm_model(model, path)
    return path
