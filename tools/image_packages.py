"""Install the image's dependencies. It runs before anything is installed, with the standard library alone."""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
# The CUDA that the pinned torch, onnxruntime-gpu and cuda-bindings are built for.
CUDA_MAJOR = "13"


def wanted_packages(extras: list[str], tensorrt: str | None) -> list[str]:
    """The requirements of the core and `extras`. Given a TensorRT version, they are the GPU builds."""
    config = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))
    known = config["project"]["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in known]:
        sys.exit(f"Error: EXTRAS names {', '.join(unknown)}. Choose from: {' '.join(known)}")
    wanted: list[str] = config["build-system"]["requires"] + config["project"]["dependencies"]
    for extra in [*extras, "tensorrt"] if tensorrt else extras:
        wanted += known[extra]
    if tensorrt:
        # Plain `tensorrt` means CUDA 12 in its older versions.
        swaps = {
            "onnxruntime": "onnxruntime-gpu[cuda,cudnn]",
            "tensorrt": f"tensorrt-cu{CUDA_MAJOR}=={tensorrt}",
        }
        wanted = [swaps.get(re.split(r"[^\w-]", package)[0], package) for package in wanted]
    return list(dict.fromkeys(wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=["0", "1"], required=True)
    parser.add_argument("--tensorrt", required=True)
    parser.add_argument("--wheels", type=Path, required=True, help="a folder of wheels to install as well")
    parser.add_argument("extras", nargs="*")
    options = parser.parse_args()
    if options.gpu == "1":
        if options.tensorrt.partition(".")[0] not in ("10", "11"):
            sys.exit(f"Error: TENSORRT_VERSION is {options.tensorrt!r}. Give a release of 10 or 11.")
        if (base := os.environ.get("CUDA_VERSION", CUDA_MAJOR)).partition(".")[0] != CUDA_MAJOR:
            sys.exit(f"Error: BASE has CUDA {base}, and the packages need CUDA {CUDA_MAJOR}. Choose another.")

    wanted = wanted_packages(options.extras, options.tensorrt if options.gpu == "1" else None)
    _pip_install(*wanted, *options.wheels.glob("*.whl"))
    if "openmmlab" in options.extras:
        # Its OpenCV builds need libGL. All builds share the cv2 folder, so the last one installed wins.
        _pip_install("--force-reinstall", "--no-deps", "opencv-python-headless")


def _pip_install(*words: str | Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
    if status := subprocess.call([*pip, "--constraint", CHECKOUT / "requirements.txt", *words]):
        sys.exit(status)


if __name__ == "__main__":
    main()
