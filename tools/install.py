"""Make's installer: `python -m tools.install VENV EXTRA` puts binfeed and one extra into VENV.

EXTRA is one of pyproject.toml's, or one of these:

- `core`: no extra.
- `onnxruntime-gpu`: ONNX Runtime's GPU build, in place of the plain one for good.
- `gpu`: that and `tensorrt`, as far as this machine can have them. It warns of what it cannot.
- `gpu-once`: the same, without trying again what has failed before.

It runs before anything is installed, so it uses the standard library alone.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools.cuda_packages import (
    CUDA_MAJOR,
    OLDER_DRIVER,
    OLDER_MAJOR,
    ONNXRUNTIME_GPU,
    constraints,
    driver_cuda_major,
    gpu_is_before_turing,
    needs_older_cuda,
    package_name,
    tensorrt_build,
)
from tools.setup_steps import CHECKOUT, SetupError, SetupLog, locked, run_tool

_GPU_EXTRAS = {"onnxruntime-gpu": "ONNX Runtime's GPU build", "tensorrt": "TensorRT"}
_SHOW_BINFEED = "import binfeed, importlib.metadata as m; print(binfeed.__path__[0], m.version('binfeed'))"
_SHOW_HEADLESS = "import cv2.version; print(cv2.version.headless or '', end='')"
_SHOW_TENSORRT = """import tensorrt
if (10, 1) <= tuple(map(int, tensorrt.__version__.split(".")[:2])) < (12, 0):
    print(tensorrt.__path__[0], end="")
"""


class Environment:
    """A virtual environment, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        self.system_python = Path(os.path.realpath(self.python if self.python.exists() else sys.executable))
        self.driver = driver_cuda_major()
        # The choice is kept, for a login node without a driver, and because newer drivers run it too.
        self._older_mark = folder / f".binfeed-cuda{OLDER_MAJOR}"
        is_older = self._older_mark.exists() or needs_older_cuda()
        self.cuda_major = OLDER_MAJOR if is_older else CUDA_MAJOR

    def install(self, extra: str) -> None:
        """Install the extra at its pinned versions. A stamp makes this quick when nothing has changed."""
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
        extras = {"core": [], "onnxruntime-gpu": [ONNXRUNTIME_GPU], **project["optional-dependencies"]}
        wanted, pins = project["dependencies"] + extras[extra], constraints(self.cuda_major)
        # By content, since a `git checkout` changes times, and the machine may be offline by then.
        state = hashlib.sha256(repr((CHECKOUT, project["version"], wanted, pins.encode())).encode())
        stamp = self._stamp(extra)

        def is_up_to_date() -> bool:
            return self.python.exists() and stamp.exists() and stamp.read_text() == state.hexdigest()

        if is_up_to_date():
            return
        if extra in _GPU_EXTRAS:
            self._require_driver(_GPU_EXTRAS[extra])
        with locked(self.folder), tempfile.TemporaryDirectory(prefix="binfeed-setup-") as scratch:
            if is_up_to_date():
                return
            stamp.unlink(missing_ok=True)
            if self.cuda_major == OLDER_MAJOR and not self._older_mark.exists():
                _say(f"This driver or GPU is for CUDA {OLDER_MAJOR}, so {self.folder} gets those packages.")
                self._older_mark.touch()
            _say(f"Installing binfeed's {extra} packages, once. The log is {self._log_path(extra)}.")
            log = SetupLog(self._log_path(extra), self.python)
            pins_file = Path(scratch, "pins.txt")
            pins_file.write_text(pins, "utf-8")
            self._ensure_pip(log)
            self._install_packages(extra, wanted, pins_file, log)
            # Installing binfeed again would take it away, for a moment, from whatever is running.
            shown = _output(self.python, _SHOW_BINFEED)
            if shown != f"{CHECKOUT / 'common' / 'binfeed'} {project['version']}\n":
                log.pip("install", "--no-deps", "--editable", CHECKOUT)
            stamp.write_text(state.hexdigest())
            stamp.with_suffix(".failed").unlink(missing_ok=True)

    def install_for_gpu(self, *, retry: bool) -> None:
        """Install each GPU extra that can be had. Without a driver, do nothing."""
        if self.driver is None:
            return
        if self.driver < OLDER_MAJOR:
            _say(f"Warning: {self._old_driver('The GPU')} Going on with the CPU.")
            return
        for extra, title in _GPU_EXTRAS.items():
            failed = self._stamp(extra).with_suffix(".failed")
            if retry or not failed.exists():
                try:
                    self.install(extra)
                    continue
                except SetupError as error:
                    _say(f"Warning: {error.cause}")
                    failed.touch()
            _say(
                f"Warning: Going on without {title}, which could not be installed ({self._log_path(extra)}). "
                f"`make setup` tries again, and so does BACKEND={extra.removesuffix('-gpu')}."
            )

    def _install_packages(self, extra: str, wanted: list[str], pins: Path, log: SetupLog) -> None:
        if extra == "onnxruntime-gpu" and self._has("onnxruntime"):
            self._replace_onnxruntime(pins, log)
        # Both builds own the same files, so the plain one must never come back. Nor must it over the user's.
        builds: dict[str, str | None] = {}
        if extra == "onnxruntime-gpu" or self._has("onnxruntime_gpu"):
            builds["onnxruntime"] = None
        if extra == "tensorrt":
            builds["tensorrt"] = None if self._link_system_tensorrt() else tensorrt_build(self.cuda_major)
            if builds["tensorrt"] and gpu_is_before_turing():
                raise SetupError(
                    "TensorRT needs a Turing GPU or later, and this one is older. Use BACKEND=onnxruntime."
                )
        packages = [builds.get(package_name(each), each) for each in wanted]
        log.pip("install", "--constraint", pins, *filter(None, packages))
        if any(name.startswith("opencv") for name in wanted) and not _output(self.python, _SHOW_HEADLESS):
            # OpenMMLab brings builds that need libGL, which servers lack. All builds share the cv2 folder.
            # The others stay on record, so pip never puts them back.
            log.pip(
                "install", "--force-reinstall", "--no-deps", "--constraint", pins, "opencv-python-headless"
            )

    def _replace_onnxruntime(self, pins: Path, log: SetupLog) -> None:
        """Swap the builds. The new one is fetched first, so that a failed download leaves the old."""
        wheels = pins.parent
        log.pip("download", "--no-deps", "--constraint", pins, "--dest", wheels, "onnxruntime-gpu")
        core = self._stamp("core")
        state = core.read_text() if core.exists() else ""
        core.write_text("")  # so that the next make repairs an interrupted swap
        log.pip("uninstall", "--yes", "onnxruntime", "onnxruntime-gpu")
        log.pip("install", "--no-deps", "--no-index", *wheels.glob("*.whl"))
        core.write_text(state)

    def _link_system_tensorrt(self) -> bool:
        """Let the environment import the TensorRT of the Python that it was made from, if there is one.

        Only TensorRT is linked, and after the environment's own packages, where pip cannot write through.
        """
        links = self.folder / "share" / "binfeed-system-tensorrt"
        shutil.rmtree(links, ignore_errors=True)
        if self._has("tensorrt_cu??") or not (found := _output(self.system_python, _SHOW_TENSORRT)):
            return False
        links.mkdir(parents=True)
        for package in Path(found).parent.glob("tensorrt*"):
            if package.name.isidentifier():
                (links / package.name).symlink_to(package)
        for packages in self.folder.glob("lib/*/site-packages"):
            (packages / f"{links.name}.pth").write_text(f"{os.path.relpath(links, packages)}\n")
        if not _output(self.python, _SHOW_TENSORRT):  # it needs more of the system's packages
            shutil.rmtree(links)
            return False
        _say(f"Using the system's TensorRT, in {found}.")
        return True

    def _require_driver(self, subject: str) -> None:
        """Stop before gigabytes are downloaded that could not run."""
        if self.driver is None:
            raise SetupError(
                f"{subject} needs NVIDIA's driver, and libcuda.so.1 cannot be loaded here. Install it, "
                "use a machine with an NVIDIA GPU, or bench an ONNX file with BACKEND=onnxruntime."
            )
        if self.driver < OLDER_MAJOR:
            raise SetupError(self._old_driver(subject))

    def _old_driver(self, subject: str) -> str:
        return (
            f"{subject} needs NVIDIA's driver {OLDER_DRIVER} or newer, for CUDA {OLDER_MAJOR}, and this "
            f"one is for CUDA {self.driver}. Update the driver."
        )

    def _ensure_pip(self, log: SetupLog) -> None:
        """Make the virtual environment and its pip, where they are missing."""
        way_out = "Python needs its venv module: on Debian and Ubuntu, install python3-venv."
        if self.python.is_symlink() and not self.python.exists():
            raise SetupError(
                f"{self.folder} was made from a Python that is gone. Remove it, and run make again."
            )
        if not self.python.exists():
            log.run(sys.executable, "-m", "venv", "--without-pip", self.folder, way_out=way_out)
        if not _output(self.python, "import pip; print(pip)"):
            log.run(self.python, "-m", "ensurepip", "--default-pip", way_out=way_out)

    def _has(self, distribution: str) -> bool:
        return any(self.folder.glob(f"lib/*/site-packages/{distribution}-*.dist-info"))

    def _stamp(self, extra: str) -> Path:
        return self.folder / f".binfeed-{extra}.stamp"

    def _log_path(self, extra: str) -> Path:
        return self.folder / f"setup-{extra}.log"


def _output(python: Path, code: str) -> str:
    return subprocess.run([python, "-I", "-c", code], capture_output=True, text=True).stdout


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def main(venv: Path, extra: str) -> None:
    if extra in ("gpu", "gpu-once"):
        Environment(venv).install_for_gpu(retry=extra == "gpu")
    else:
        Environment(venv).install(extra)


if __name__ == "__main__":
    run_tool(lambda: main(Path(sys.argv[1]), sys.argv[2]), Path(sys.argv[1]))
