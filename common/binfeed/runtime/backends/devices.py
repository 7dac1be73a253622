"""The hardware at hand, found without importing a runtime."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.resources import usable_cores
from binfeed.core.text import counted

_CUDA_DRIVER = "libcuda.so.1"
_CUDA_SUCCESS, _CUDA_NO_DEVICE = 0, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_FIRST_WITH_TF32 = (8, 0)  # Ampere
_FIRST_GPU_WITH = {"float16": (5, 3), "bfloat16": (8, 0)}
_CPU_FLAGS_FOR = {  # x86's, and then Arm's
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}


class DeviceUnavailableError(BinfeedError):
    """A backend cannot use a device."""


@dataclass(frozen=True)
class Device:
    """The CPU, or the GPU of CUDA's index `gpu`."""

    gpu: int | None = None

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def hardware_name(self, threads: int | None = None) -> str:
        """Give the hardware's own name, or raise DeviceUnavailableError if it is not there."""
        if self.gpu is None:
            return cpu_name(threads or usable_cores())
        names = gpu_names()
        if self.gpu >= len(names):
            raise DeviceUnavailableError(
                f"There is no device {self}: CUDA sees {counted(len(names), 'GPU')} here"
                f"{', numbered from 0' if names else ''}. "
                f"Check nvidia-smi and CUDA_VISIBLE_DEVICES{'' if names else ', or pass --device cpu'}."
            )
        return names[self.gpu]

    def compute_capability(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._ask("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR)
        self._ask("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR)
        return major.value, minor.value

    def has_tf32(self) -> bool:
        """Whether float32 convolutions and matrix products can use TF32 here."""
        return self.compute_capability() >= _FIRST_WITH_TF32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    def has_arithmetic(self, float_type: str) -> bool:
        """Whether the hardware has instructions for float16, or for bfloat16."""
        if self.gpu is None:
            return not _CPU_FLAGS_FOR[float_type].isdisjoint(_cpu_fact("flags|Features").split())
        return self.compute_capability() >= _FIRST_GPU_WITH[float_type]

    def pci_bus_id(self) -> str:
        """Name the GPU for NVML, which numbers GPUs in another order and ignores CUDA_VISIBLE_DEVICES."""
        text = ctypes.create_string_buffer(32)
        self._ask("cuDeviceGetPCIBusId", text, len(text))
        return text.value.decode()

    def _ask(self, function: str, *arguments: object) -> None:
        """Call a driver function whose last argument is the GPU. With no GPU, its results stay zero."""
        if self.gpu is None or (driver := _load_driver()) is None or driver.cuInit(0) != _CUDA_SUCCESS:
            return
        handle = ctypes.c_int()
        if driver.cuDeviceGet(ctypes.byref(handle), self.gpu) == _CUDA_SUCCESS:
            getattr(driver, function)(*arguments, handle)


def parse_device(text: str) -> Device:
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]{1,4}))?", text.strip().lower())
    if match is None:
        raise UsageError(f"There is no device {text!r}. Use cpu, cuda or cuda:N.")
    return Device(int(match[2] or 0)) if match[1] else Device()


def cuda_or_cpu(text: str | None) -> list[Device]:
    """List the devices to try: the one that is named, else the first GPU and then the CPU."""
    if text is not None:
        return [parse_device(text)]
    return [Device(gpu=0), Device()] if gpu_names() else [Device()]


def gpu_names() -> list[str]:
    """Name the GPUs that the CUDA driver offers this process, in its order."""
    if (driver := _load_driver()) is None:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != _CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(count)) != _CUDA_SUCCESS:
        return []
    names = []
    for index in range(count.value):
        handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        if driver.cuDeviceGet(ctypes.byref(handle), index) == _CUDA_SUCCESS:
            driver.cuDeviceGetName(name, len(name), handle)
        names.append(name.value.decode(errors="replace") or "unknown GPU")
    return names


def driver_cuda_version() -> tuple[int, int] | None:
    """Give the newest CUDA that the driver runs, or None without a driver."""
    number = ctypes.c_int()
    if (driver := _load_driver()) is None or driver.cuDriverGetVersion(ctypes.byref(number)) != _CUDA_SUCCESS:
        return None
    return number.value // 1000, number.value % 1000 // 10


def require_gpu(device: Device, purpose: str) -> None:
    """Tell a missing driver, a missing GPU and a wrong number apart. `purpose` is the sentence's subject."""
    if device.gpu is None:
        raise UsageError(f"{purpose} needs an NVIDIA GPU, and the device is cpu. Pass --device cuda.")
    if (driver := _load_driver()) is None:
        raise DeviceUnavailableError(
            f"{purpose} needs NVIDIA's driver, and {_CUDA_DRIVER} does not load here. "
            "Install the driver, or start the container with --gpus all."
        )
    if (status := driver.cuInit(0)) not in (_CUDA_SUCCESS, _CUDA_NO_DEVICE):
        raise DeviceUnavailableError(
            f"{purpose} needs NVIDIA's driver, which does not start (CUDA error {status}). "
            "Check nvidia-smi; a driver that was just updated needs a reboot."
        )
    if not gpu_names():
        raise DeviceUnavailableError(
            f"{purpose} needs an NVIDIA GPU, and the driver sees none. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    device.hardware_name()


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_CUDA_DRIVER)
    except OSError:
        return None


def cpu_name(threads: int) -> str:
    """Name the CPU, with the number of threads that compute on it."""
    return f"{_cpu_fact('model name') or platform.machine() or 'unknown CPU'}, {counted(threads, 'thread')}"


def _cpu_fact(name: str) -> str:
    with suppress(OSError):
        if match := re.search(rf"^(?:{name})\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(match[1].split())
    return ""
