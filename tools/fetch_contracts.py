"""Fetches the real packages that tests/contract holds the test double against, into this environment.

They stay off the import path: two versions of TensorRT cannot share one, and NVIDIA's may not be committed.
"""

import fcntl
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

FOLDER = Path(sys.prefix, "share", "binfeed-contracts")
TENSORRT_VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}
PYCUDA_VERSION = "2026.1"

_PINS = Path(__file__).resolve().parent.parent / "requirements.txt"
# The bindings import once libraries of these names define these symbols. Nothing may call them.
_LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser")
_SYMBOLS = (
    "createInferBuilder_INTERNAL", "createInferRefitter_INTERNAL", "createInferRuntime_INTERNAL",
    "createNvOnnxParser_INTERNAL", "createNvOnnxParserRefitter_INTERNAL", "getBuilderPluginRegistry",
    "getNvOnnxParserVersion", "getPluginRegistry", "initLibNvInferPlugins",
)  # fmt: skip


def tensorrt_folder(major: int) -> Path:
    return FOLDER / f"tensorrt-{TENSORRT_VERSIONS[major]}"


def cuda_bindings_folder() -> Path:
    pin = re.search(r"^cuda-bindings==([\w.]+)", _PINS.read_text("utf-8"), re.MULTILINE)
    assert pin, "requirements.txt pins it"
    return FOLDER / f"cuda-bindings-{pin[1]}"


def pycuda_folder() -> Path:
    return FOLDER / f"pycuda-{PYCUDA_VERSION}"


def fetch() -> None:
    wanted: dict[Path, Callable[[Path], None]] = {
        **{tensorrt_folder(major): partial(_tensorrt, major) for major in TENSORRT_VERSIONS},
        cuda_bindings_folder(): _cuda_bindings,
        pycuda_folder(): _pycuda,
    }
    if all(folder.is_dir() for folder in wanted):
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder, fill in wanted.items():
            if not folder.is_dir():
                print(f"Fetching {folder.name} for the contract tests. This happens once.", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                    draft = Path(scratch, folder.name)
                    fill(draft)
                    draft.rename(folder)


def _tensorrt(major: int, folder: Path) -> None:
    if shutil.which("cc") is None:
        sys.exit("Error: the contract tests need a C compiler. On Debian and Ubuntu, install gcc.")
    _install(folder, "--no-deps", f"tensorrt-cu13-bindings=={TENSORRT_VERSIONS[major]}")
    source = folder / "stubs.c"
    source.write_text("".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in _SYMBOLS))
    for library in _LIBRARIES:
        _run("cc", "-shared", "-fPIC", "-nostdlib", source, "-o", folder / f"lib{library}.so.{major}")


def _cuda_bindings(folder: Path) -> None:
    _install(folder, "--no-deps", "--constraint", _PINS, "cuda-bindings", "cuda-pathfinder")


def _pycuda(folder: Path) -> None:
    """Only its source: building it takes the CUDA toolkit."""
    _pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", folder, f"pycuda=={PYCUDA_VERSION}")
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        for member in tar:
            name = re.fullmatch(r"[^/]+/(?:pycuda|src/wrapper|src/cpp)/(\w+\.\w+)", member.name)
            if name and (content := tar.extractfile(member)):
                (folder / name[1]).write_bytes(content.read())
    archive.unlink()


def _install(folder: Path, *arguments: str | Path) -> None:
    _pip("install", "--only-binary", ":all:", "--no-compile", "--target", folder, *arguments)


def _pip(*arguments: str | Path) -> None:
    _run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(
            f"{result.stdout}Error: that failed. Check the network and the free space, then run it again."
        )


if __name__ == "__main__":
    try:
        if sys.platform == "linux":  # the only platform that the stub libraries are written for
            fetch()
    except OSError as error:
        sys.exit(f"Error: cannot write to {FOLDER}: {error}. Run this with a virtual environment's Python.")
    except KeyboardInterrupt:
        sys.exit(130)
