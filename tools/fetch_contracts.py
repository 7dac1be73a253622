"""Fetches the real packages that tests/contract holds the test double against, into this environment.

They stay off the import path: two versions of TensorRT cannot share one, and NVIDIA's may not be committed.
"""

import re
import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path

if not __package__:  # run by its path
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.cuda_packages import PINS
from tools.setup_steps import SetupError, SetupLog, fill_once, run_tool

FOLDER = Path(sys.prefix, "share", "binfeed-contracts")
TENSORRT_VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}
PYCUDA_VERSION = "2026.1"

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
    pin = re.search(r"^cuda-bindings==([\w.]+)", PINS.read_text("utf-8"), re.MULTILINE)
    assert pin, "requirements.txt pins it"
    return FOLDER / f"cuda-bindings-{pin[1]}"


def pycuda_folder() -> Path:
    return FOLDER / f"pycuda-{PYCUDA_VERSION}"


def fetch() -> None:
    if sys.platform != "linux":  # the only platform that the stub libraries are written for
        return
    for major in TENSORRT_VERSIONS:
        fill_once(tensorrt_folder(major), partial(_fetch_tensorrt, major), "the contract tests")
    fill_once(cuda_bindings_folder(), _fetch_cuda_bindings, "the contract tests")
    fill_once(pycuda_folder(), _fetch_pycuda_source, "the contract tests")


def _fetch_tensorrt(major: int, folder: Path, log: SetupLog) -> None:
    """TensorRT's Python bindings, with empty libraries for them to load."""
    if shutil.which("cc") is None:
        raise SetupError("the contract tests need a C compiler. On Debian and Ubuntu, install gcc.")
    _install(folder, log, f"tensorrt-cu13-bindings=={TENSORRT_VERSIONS[major]}")
    source = folder / "stubs.c"
    source.write_text("".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in _SYMBOLS))
    for library in _LIBRARIES:
        command = ("cc", "-shared", "-fPIC", "-nostdlib", source, "-o", folder / f"lib{library}.so.{major}")
        log.run(*command, way_out="The contract tests need a C compiler that works.")


def _fetch_cuda_bindings(folder: Path, log: SetupLog) -> None:
    _install(folder, log, "--constraint", PINS, "cuda-bindings", "cuda-pathfinder")


def _fetch_pycuda_source(folder: Path, log: SetupLog) -> None:
    """pycuda's source files. Building them would take the CUDA toolkit."""
    log.pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", folder, f"pycuda=={PYCUDA_VERSION}")
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        for member in tar:
            name = re.fullmatch(r"[^/]+/(?:pycuda|src/wrapper|src/cpp)/(\w+\.\w+)", member.name)
            if name and (content := tar.extractfile(member)):
                (folder / name[1]).write_bytes(content.read())
    archive.unlink()


def _install(folder: Path, log: SetupLog, *arguments: str | Path) -> None:
    log.pip("install", "--no-deps", "--only-binary", ":all:", "--no-compile", "--target", folder, *arguments)


if __name__ == "__main__":
    run_tool(fetch, FOLDER)
