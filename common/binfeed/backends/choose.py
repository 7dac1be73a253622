"""Opens the backend that was asked for, or the best one at hand."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from binfeed.backends.devices import Device, DeviceUnavailableError, gpu_names, parse_device
from binfeed.backends.onnxruntime import OnnxRuntimeBackend, require_provider
from binfeed.backends.session import DEFAULT_OPTIONS, Backend, BackendOptions
from binfeed.backends.tensorrt.backend import TensorRTBackend
from binfeed.backends.tensorrt.build import cached_engine
from binfeed.backends.tensorrt.cuda import open_cuda
from binfeed.backends.tensorrt.library import import_tensorrt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.files import cache_folder
from binfeed.core.progress import note
from binfeed.models.engine import read_engine_facts
from binfeed.models.fp16 import cached_fp16
from binfeed.models.model import Model, cache_key
from binfeed.models.onnx import read_onnx_file

BackendName = Literal["auto", "tensorrt", "onnxruntime", "torch"]

_BEST_FIRST: tuple[BackendName, ...] = ("tensorrt", "onnxruntime", "torch")
_ONLY_TENSORRT = ("--plugin", "--dla-core", "--cuda-adapter", "--no-cuda-graph")
_EXPORT_REVISION = "1"  # raise it when export.py writes something else for the same libraries


@contextmanager
def open_backend(
    model: Model,
    *,
    backend: BackendName,
    device: str | None,
    options: BackendOptions = DEFAULT_OPTIONS,
    sample_shape: tuple[int, ...] | None = None,
) -> Iterator[Backend]:
    """Only what was left open ("auto", None) is chosen. Exports and engines are made when first needed.

    `sample_shape` is what an engine is built for, where the model leaves that open.
    """
    passed_over: list[str] = []
    candidates = backends_to_try(model, backend, device, options)
    for candidate in candidates:
        with ExitStack() as stack:
            try:
                opened = _open(model, *candidate, options, sample_shape, stack)
            except DeviceUnavailableError as error:
                passed_over.append(str(error))
                continue
            if backend == "auto" or passed_over:
                why = _why(model, candidates, opened, device) if backend == "auto" else []
                note(" ".join([f"Chose {opened.info.name} on {opened.info.device}.", *why, *passed_over]))
            yield opened
            return
    raise DeviceUnavailableError("\n".join(dict.fromkeys(passed_over)))


def backends_to_try(
    model: Model, backend: BackendName, device: str | None, options: BackendOptions
) -> list[tuple[BackendName, Device]]:
    """Best first: any GPU before the CPU, and then in the order of _BEST_FIRST."""
    asked = _BEST_FIRST if backend == "auto" else (backend,)
    objections = {name: _objection(name, model, options) for name in asked}
    names = [name for name in asked if not objections[name]]
    if not names:
        raise UsageError(objections[asked[0]])
    if device is not None:
        devices = [parse_device(device)]
    else:
        devices = [Device(gpu=0), Device()] if gpu_names() else [Device()]
    pairs = [(name, each) for each in devices for name in names if name != "tensorrt" or each.gpu is not None]
    # Where only TensorRT will do, it gets to say what is missing.
    return pairs or [("tensorrt", Device(gpu=0) if device is None else devices[0])]


def _objection(backend: BackendName, model: Model, options: BackendOptions) -> str | None:
    """Why a backend cannot take this model with these options, on any machine."""
    flags = options.flags()
    if backend == "tensorrt":
        if model.engine_file and (fixed := [flag for flag in ("--precision", "--no-tf32") if flag in flags]):
            return (
                f"{fixed[0]} is settled when an engine is built, and {model.name} is built already. "
                "Give it to build-engine, or pass the ONNX file as the model."
            )
        return None
    if model.engine_file:
        return (
            f"{model.name} is a TensorRT engine, which the {backend} backend cannot run. "
            "Pass --backend tensorrt, or the ONNX file as the model."
        )
    if backend == "torch" and model.onnx_file:
        return (
            f"The torch backend runs timm models and configs, and {model.name} is an ONNX file. "
            "Pass --backend onnxruntime, or the timm model's name."
        )
    refused = [flag for flag in _ONLY_TENSORRT if flag in flags]
    if backend == "torch":
        refused += ["--output-name"] * ("--output-name" in flags) + ["--precision fp16"] * (
            options.precision == "fp16"
        )
    if refused:
        return (
            f"{refused[0]} does not apply to the {backend} backend. Leave it out, or pass --backend tensorrt."
        )
    return None


def _why(
    model: Model, candidates: list[tuple[BackendName, Device]], opened: Backend, device: str | None
) -> list[str]:
    """Why auto took TensorRT, or never tried it."""
    if opened.info.name == "tensorrt":
        return ["The model is an engine." if model.engine_file else "TensorRT and a GPU are both here."]
    if candidates[0][0] == "tensorrt":
        return []
    return [
        "TensorRT does not run on a CPU." if device else "TensorRT needs an NVIDIA GPU, and none is visible."
    ]


def _open(
    model: Model,
    backend: BackendName,
    device: Device,
    options: BackendOptions,
    sample_shape: tuple[int, ...] | None,
    stack: ExitStack,
) -> Backend:
    """A missing device or library fails before a slow import, export or build."""
    if backend == "tensorrt":
        import_tensorrt(device)
        if model.engine_file:
            return TensorRTBackend(model.engine_file, model.engine_facts, device, options, stack)
        with open_cuda(device, options.cuda_adapter):
            source = model.onnx_file or _cached_export(model)
        engine = cached_engine(model, source, device, options, sample_shape=sample_shape)
        return TensorRTBackend(engine, read_engine_facts(engine), device, options, stack)
    device.hardware_name()
    if backend == "torch":
        from binfeed.backends.torch import TorchBackend

        return stack.enter_context(closing(TorchBackend(model, device, tf32=options.tf32)))
    require_provider(device)
    source = _in_precision(model, model.onnx_file or _cached_export(model), options)
    return stack.enter_context(closing(OnnxRuntimeBackend(source, device, options)))


def _in_precision(model: Model, path: Path, options: BackendOptions) -> Path:
    if options.precision == "fp16":
        return cached_fp16(model, path)
    if options.precision == "fp32":
        file = read_onnx_file(path)
        if (stored := file.quantised_type or file.float_type) not in (None, "float32"):
            raise BinfeedError(
                f"{path} is stored in {stored}, so it cannot run in float32. "
                "Leave --precision out, or give the float32 model."
            )
    return path


def _cached_export(model: Model) -> Path:
    variant = [model.config.digest] if model.config else ["uint8"] if model.takes_pixels else []
    key = cache_key(model.name, model.sha256, _EXPORT_REVISION, *variant)
    stem = re.sub(r"[^\w.-]", "_", model.short_name)
    path = cache_folder("models") / f"{stem}-{key[:16]}.onnx"
    with suppress(BinfeedError):  # missing or damaged
        return read_onnx_file(path).path
    from binfeed.models.export import export_module

    export_module(model, path)
    return path
