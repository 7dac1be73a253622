"""The `torch` backend: a timm or OpenMMLab model in eager mode."""

import warnings
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from binfeed.backends.devices import Device, DeviceUnavailableError
from binfeed.backends.session import BackendInfo, run_failure
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.execution.resources import usable_cores
from binfeed.models.model import Model
from binfeed.models.torch_module import build_module

_TF32_SWITCHES = (torch.backends.cudnn, torch.backends.cuda.matmul)


class TorchBackend:
    def __init__(self, model: Model, device: Device, *, tf32: bool = True) -> None:
        device_name = device.hardware_name()
        precision = "float32"
        library = "timm" if model.config is None else model.config.distribution
        versions = {"torch": str(torch.__version__), library: version(library)}
        if device.gpu is not None:
            _require_cuda(device)
            versions["cuda"] = str(torch.version.cuda)
            if tf32 and any(switch.allow_tf32 for switch in _TF32_SWITCHES):
                precision += " (TF32 allowed)"
        self.info = BackendInfo("torch", str(device), device_name, precision, versions)
        self.input = model.input
        self._device = torch.device(str(device))
        module = build_module(model)
        try:
            self._module = module.to(self._device)
        except RuntimeError as error:
            raise BinfeedError(
                f"Cannot put {model.name} on {device}: {first_line(error)}. Free it, or pass --device cpu."
            ) from error
        self._tf32_turned_off = [] if tf32 else [switch for switch in _TF32_SWITCHES if switch.allow_tf32]
        for switch in self._tf32_turned_off:
            switch.allow_tf32 = False
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(usable_cores())
        # Batches may be mapped read-only, and no model writes to its input.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def run(self, batch: NDArray[Any]) -> NDArray[Any]:
        self.input.check(batch)
        try:
            with torch.inference_mode():
                on_device = torch.from_numpy(np.ascontiguousarray(batch)).to(self._device)
                output: NDArray[Any] = self._module(on_device).cpu().numpy()  # the copy waits for the GPU
        except (RuntimeError, ImportError, AssertionError, ValueError) as error:  # OpenMMLab raises all four
            raise run_failure(self.info, batch, error) from error
        return output

    def close(self) -> None:
        del self._module
        for switch in self._tf32_turned_off:
            switch.allow_tf32 = True
        torch.set_num_threads(self._threads_before)


def _require_cuda(device: Device) -> None:
    with library_logs_hidden():
        available = torch.cuda.is_available()
    if not available:
        raise DeviceUnavailableError(
            f"PyTorch {torch.__version__} cannot use {device}. "
            "Install a CUDA build of it that suits the driver, or pass --device cpu."
        )
