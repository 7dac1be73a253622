"""doctor: the driver, the GPUs, and whether each backend runs a tiny model correctly. It installs nothing.

Everything is asked in a worker process, so that a runtime that crashes or hangs is one more finding.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from binfeed.core.errors import BinfeedError, BrokenSampleError, first_line
from binfeed.core.execution.processes import Processes
from binfeed.core.execution.sample_timeout import DEFAULT_TIME_LIMIT_S, working_on
from binfeed.core.extras import MissingExtraError, installing_extras, require_extra
from binfeed.runtime.backends import BACKENDS
from binfeed.runtime.backends.choose import backend_named, backends_to_try
from binfeed.runtime.backends.devices import (
    Device,
    DeviceUnavailableError,
    driver_cuda_version,
    gpu_names,
    require_gpu,
)
from binfeed.runtime.backends.gpu_state import driver_version
from binfeed.runtime.backends.session import DEFAULT_OPTIONS, Backend, BackendOptions
from binfeed.runtime.models.onnx import OnnxFile, read_onnx_file
from binfeed.runtime.models.torch_model import TorchModel

_BATCH, _KERNELS, _WEIGHTS = (
    np.random.default_rng(0).standard_normal(shape, np.float32)
    for shape in ((2, 3, 8, 8), (16, 3, 3, 3), (10, 16 * 6 * 6))
)
_TOLERANCE = 0.01  # of the largest output, which leaves room for TF32

Status = Literal["ok", "unavailable", "FAILED"]


class Driver(NamedTuple):
    """NVIDIA's driver: its `version`, the newest `cuda` that it runs, and a `fault` that keeps GPUs away."""

    version: str | None = None
    cuda: tuple[int, int] | None = None
    gpus: tuple[str, ...] = ()
    fault: str | None = None


class Check(NamedTuple):
    """One backend on one device. `detail` is the precision that ran, or else the cause and its way out."""

    backend: str
    version: str | None
    device: str
    on_gpu: bool
    status: Status
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    driver: Driver
    checks: list[Check]

    @property
    def gpu_is_unused(self) -> bool:
        """Whether there is a GPU, or a driver for one, that no backend runs on."""
        has_gpu = self.driver.gpus or self.driver.fault
        return bool(has_gpu) and not any(each.on_gpu and each.status == "ok" for each in self.checks)

    @property
    def ok(self) -> bool:
        statuses = {each.status for each in self.checks}
        return "ok" in statuses and "FAILED" not in statuses and not self.gpu_is_unused


def doctor() -> Diagnosis:
    """Examine this machine. This process must not have started CUDA, which a forked one could not use."""
    found: list[Any] = []
    with tempfile.TemporaryDirectory(prefix="binfeed-") as scratch:
        Processes()(partial(_examine, Path(scratch)), [None, *BACKENDS], workers=1, collect=found.append)
    return Diagnosis(found[0], [check for checks in found[1:] for check in checks])


def _examine(scratch: Path, backend: str | None) -> Driver | list[Check]:
    os.environ["BINFEED_CACHE"] = str(scratch)  # a cached engine would prove nothing of the builder
    with installing_extras(None):
        return _driver() if backend is None else list(_checks(backend_named(backend), scratch))


def _driver() -> Driver:
    try:
        with working_on("driver"):
            found = Driver(driver_version().get("nvidia-driver"), driver_cuda_version())
            if found.cuda is None:
                return found
            try:
                require_gpu(Device(gpu=0), "CUDA")
            except DeviceUnavailableError as error:
                return found._replace(fault=str(error))
            capabilities = (Device(index).compute_capability() for index in range(len(gpu_names())))
            gpus = zip(gpu_names(), capabilities, strict=True)
            return found._replace(gpus=tuple(f"{name}, compute capability {a}.{b}" for name, (a, b) in gpus))
    except BrokenSampleError as error:
        return Driver(fault=f"{_ending(error)} Check nvidia-smi.")


def _checks(backend: Backend, scratch: Path) -> Iterator[Check]:
    model = _TinyModel(name="doctor", sample_shape=_BATCH.shape[1:], folder=scratch)
    if not backend.forms & model.forms:
        return
    try:
        with working_on(backend.name):
            devices = [device for _, device in backends_to_try(model, backend.name, None, DEFAULT_OPTIONS)]
    except BrokenSampleError:  # in the driver, which has its own line
        devices = [] if backend.gpu_only else backend.devices("cpu")
    for device in devices:
        status: Status = "FAILED"
        try:
            with working_on(f"{backend.name} on {device}"):
                detail, status = _run(backend, model, device), "ok"
        except BrokenSampleError as error:
            detail = f"{_ending(error)} Install {backend.title} again."
        except (DeviceUnavailableError, MissingExtraError) as error:
            detail, status = str(error), "unavailable"
        except BinfeedError as error:
            detail = str(error)
        except Exception as error:  # a broken install can raise anything
            detail = f"{type(error).__name__}: {first_line(error)}. Install {backend.title} again."
        yield Check(backend.name, _version(backend.name), str(device), device.gpu is not None, status, detail)


def _run(backend: Backend, model: "_TinyModel", device: Device) -> str:
    """Run the tiny model, and give the precision that it ran in."""
    if backend.extra:
        require_extra(backend.extra, backend.title)
    options = BackendOptions(batch_sizes=(len(_BATCH),), sample_shape=model.sample_shape)
    backend.probe(device, options)
    with ExitStack() as stack:
        session = backend.open(model, device, options, stack)
        output, precision = session.main_output(_BATCH), session.info.precision
    windows = sliding_window_view(_BATCH, _KERNELS.shape[2:], axis=(2, 3))
    features = np.einsum("nchwij,kcij->nkhw", windows, _KERNELS).clip(min=0)
    expected = features.reshape(len(_BATCH), -1) @ _WEIGHTS.T
    if not (error := np.abs(output - expected).max() / np.abs(expected).max()) <= _TOLERANCE:
        raise BinfeedError(
            f"Its outputs are wrong, by {error:.0%} of the largest. Do not trust it here: install "
            f"{backend.title} again, and check the device."
        )
    return precision


def _ending(error: BrokenSampleError) -> str:
    hung = error.kind == "timed-out"
    return f"It gave no answer in {DEFAULT_TIME_LIMIT_S:g} s." if hung else f"It ended: {error.reason}."


def _version(package: str) -> str | None:
    """Find a backend's version. The module's own comes first, as several distributions may provide it."""
    try:
        found = getattr(sys.modules.get(package), "__version__", None) or version(package)
    except PackageNotFoundError:
        return None
    return str(found).partition("-")[0]


@dataclass(frozen=True, kw_only=True)
class _TinyModel(TorchModel):
    """A convolution and a matrix product, which reach both cuDNN and cuBLAS. Its ONNX file needs no torch."""

    folder: Path

    description = "a tiny model"

    def build(self) -> Any:
        import torch

        convolution = torch.nn.Conv2d(_KERNELS.shape[1], len(_KERNELS), _KERNELS.shape[2:], bias=False)
        linear = torch.nn.Linear(*_WEIGHTS.shape[::-1], bias=False)
        convolution.weight.data, linear.weight.data = torch.tensor(_KERNELS), torch.tensor(_WEIGHTS)
        return torch.nn.Sequential(convolution, torch.nn.ReLU(), torch.nn.Flatten(), linear)

    def onnx_file(self) -> OnnxFile:
        import onnx

        sides = ", ".join(map(str, self.sample_shape))
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": 18]>
            doctor (float[N, {sides}] input) => (float[N, {len(_WEIGHTS)}] logits) {{
                convolved = Conv(input, kernels)
                active = Relu(convolved)
                features = Flatten(active)
                logits = Gemm<transB = 1>(features, weights)
            }}""")
        for name, values in (("kernels", _KERNELS), ("weights", _WEIGHTS)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, self.folder / "doctor.onnx")
        return read_onnx_file(self.folder / "doctor.onnx")
