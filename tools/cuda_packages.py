"""Which builds of the GPU packages suit this machine's driver.

Run as a module, it prints the image's build argument for that driver. The host of DOCKER=1 may have only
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


def driver_cuda_major() -> int | None:
    """The newest CUDA that NVIDIA's driver runs, or None without a driver. No GPU is touched."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else version.value // 1000 or None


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


if __name__ == "__main__" and driver_cuda_major() == OLDER_MAJOR:
    print(f"--build-arg CUDA={OLDER_IMAGE}")
