"""Which builds of the GPU packages suit this machine's driver and GPU.

Run as a module, it prints the image's build arguments for them. The host of DOCKER=1 may have only
Python 3.9, so this uses the standard library alone.
"""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

PINS = Path(__file__).resolve().parent.parent / "requirements.txt"
ONNXRUNTIME_GPU = "onnxruntime-gpu[cuda,cudnn]"

CUDA_MAJOR = 13
"""The CUDA that the packages in requirements.txt are built for. It needs driver 580."""

TURING = (7, 5)
"""The least compute capability for CUDA 13 and for TensorRT. Driver 580 runs older GPUs all the same."""

OLDER_MAJOR, OLDER_DRIVER, OLDER_IMAGE = 12, 525, "12.8.1"
# The last releases that pip gets for CUDA 12. They go together, as both CUDAs' cuDNN share one folder.
OLDER_PINS = {
    "cuda-bindings": "12.9.4",
    "nvidia-cublas-cu12": "12.8.4.1",
    "nvidia-cuda-nvrtc-cu12": "12.8.93",
    "nvidia-cuda-runtime-cu12": "12.8.90",
    "nvidia-cudnn-cu12": "9.10.2.21",
    "nvidia-cufft-cu12": "11.3.3.83",
    "nvidia-curand-cu12": "10.3.9.90",
    "onnxruntime-gpu": "1.26.0",
    "torch": "2.10.0",
    "torchvision": "0.25.0",
}

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def driver_cuda_major() -> int | None:
    """The newest CUDA that NVIDIA's driver runs, or None without a driver. No GPU is touched."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else version.value // 1000 or None


def gpu_is_before_turing() -> bool:
    """Whether CUDA's first GPU, on which binfeed runs by default, is a V100 or older."""
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, gpu)
    )
    return not failed and (major.value, minor.value) < TURING


def needs_older_cuda() -> bool:
    driver = driver_cuda_major() or 0
    return driver == OLDER_MAJOR or (driver > OLDER_MAJOR and gpu_is_before_turing())


def constraints(cuda_major: int) -> str:
    """The text of requirements.txt, with the pins for this CUDA."""
    text = PINS.read_text("utf-8")
    if cuda_major != OLDER_MAJOR:
        return text
    kept = [line for line in text.splitlines() if package_name(line) not in OLDER_PINS]
    return "\n".join([*kept, *(f"{name}=={version}" for name, version in OLDER_PINS.items()), ""])


def tensorrt_build(cuda_major: int, version: str | None = None) -> str:
    """The requirement for TensorRT, by default the pinned one. Plain `tensorrt` would choose its own CUDA."""
    version = version or re.findall(r"^tensorrt==(\S+)", PINS.read_text("utf-8"), re.MULTILINE)[0]
    return f"tensorrt-cu{cuda_major}=={version}"


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


if __name__ == "__main__" and needs_older_cuda():
    print(f"--build-arg CUDA={OLDER_IMAGE} --build-arg REQUIRE_CUDA=cuda>={OLDER_MAJOR}.0")
