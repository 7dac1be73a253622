"""Install the image's dependencies. It runs before anything is installed, with the standard library alone."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools.cuda_packages import (
    CUDA_MAJOR,
    OLDER_MAJOR,
    ONNXRUNTIME_GPU,
    PINS,
    constraints,
    package_name,
    tensorrt_build,
)


def wanted_packages(extras: list[str], tensorrt: str | None, cuda_major: int = CUDA_MAJOR) -> list[str]:
    """The requirements of the core and `extras`. Given a TensorRT version, they are the GPU builds."""
    config = tomllib.loads(PINS.with_name("pyproject.toml").read_text("utf-8"))
    known = config["project"]["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in known]:
        sys.exit(f"Error: EXTRAS names {', '.join(unknown)}. Choose from: {' '.join(known)}")
    wanted: list[str] = config["build-system"]["requires"] + config["project"]["dependencies"]
    for extra in [*extras, "tensorrt"] if tensorrt else extras:
        wanted += known[extra]
    if tensorrt:
        builds = {"onnxruntime": ONNXRUNTIME_GPU, "tensorrt": tensorrt_build(cuda_major, tensorrt)}
        wanted = [builds.get(package_name(package), package) for package in wanted]
    return list(dict.fromkeys(wanted))


def _cuda_major_of_base(tensorrt: str) -> int:
    """The base image's CUDA, once it is known that there are packages for it."""
    base = os.environ.get("CUDA_VERSION", str(CUDA_MAJOR))
    if (major := base.partition(".")[0]) not in (str(OLDER_MAJOR), str(CUDA_MAJOR)):
        sys.exit(f"Error: BASE has CUDA {base}, and the packages need {OLDER_MAJOR} or {CUDA_MAJOR}.")
    if not (release := re.match(r"(1[01])\.([0-9]+)", tensorrt)):
        sys.exit(f"Error: TENSORRT_VERSION is {tensorrt!r}. Give a release of 10 or 11.")
    # The first two builds for CUDA 13 require a package that NVIDIA has withdrawn.
    if int(major) == CUDA_MAJOR and (int(release[1]), int(release[2])) < (10, 14) and ".post" not in tensorrt:
        sys.exit(f"Error: TensorRT {tensorrt} does not install with CUDA {major}. Give 10.14 or later.")
    return int(major)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=["0", "1"], required=True)
    parser.add_argument("--tensorrt", required=True)
    parser.add_argument("--wheels", type=Path, required=True, help="a folder of wheels to install as well")
    parser.add_argument("extras", nargs="*")
    options = parser.parse_args()
    tensorrt = options.tensorrt if options.gpu == "1" else None
    cuda_major = CUDA_MAJOR if tensorrt is None else _cuda_major_of_base(tensorrt)
    wanted = wanted_packages(options.extras, tensorrt, cuda_major)
    _pip_install(cuda_major, *wanted, *options.wheels.glob("*.whl"))
    if "openmmlab" in options.extras:
        # Its OpenCV builds need libGL. All builds share the cv2 folder, so the last one installed wins.
        _pip_install(cuda_major, "--force-reinstall", "--no-deps", "opencv-python-headless")


def _pip_install(cuda_major: int, *words: str | Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as pins:
        print(constraints(cuda_major), file=pins, flush=True)
        if status := subprocess.call([*pip, "--constraint", pins.name, *words]):
            sys.exit(status)


if __name__ == "__main__":
    main()
