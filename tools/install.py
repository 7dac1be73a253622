"""Make's installer: `python -m tools.install VENV EXTRA` puts binfeed and one extra, or `core`, into VENV.

It runs before anything is installed, so it uses the standard library alone.
"""

import ctypes
import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

from tools.setup_steps import CHECKOUT, PINS, SetupError, SetupLog, locked, run_tool

_SHOW_BINFEED = "import binfeed, importlib.metadata as m; print(binfeed.__path__[0], m.version('binfeed'))"
_IS_HEADLESS = "import cv2.version; raise SystemExit(not cv2.version.headless)"


def install(venv: Path, extra: str) -> None:
    """Install the extra at its pinned versions. A stamp in `venv` makes this quick when nothing changed."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = project["dependencies"] + ([] if extra == "core" else project["optional-dependencies"][extra])
    # By content, since a `git checkout` changes times, and the machine may be offline by then.
    state = hashlib.sha256(
        repr((CHECKOUT, project["version"], wanted, PINS.read_bytes())).encode()
    ).hexdigest()
    stamp = venv / f".binfeed-{extra}.stamp"
    python = venv / "bin" / "python"

    def is_up_to_date() -> bool:
        return python.exists() and stamp.exists() and stamp.read_text() == state

    if is_up_to_date():
        return
    if extra == "tensorrt":
        _require_nvidia_driver()
    with locked(venv):
        if is_up_to_date():
            return
        stamp.unlink(missing_ok=True)
        log_path = venv / f"setup-{extra}.log"
        print(f"Installing binfeed's {extra} packages, once. The log is {log_path}.", file=sys.stderr)
        log = SetupLog(log_path, python)
        _ensure_environment(venv, python, log)
        log.pip("install", "--constraint", PINS, *wanted)
        if any(name.startswith("opencv") for name in wanted) and not _has_headless_opencv(python):
            # All builds share the cv2 folder. The others stay on record, so pip never puts them back.
            log.pip(
                "install", "--force-reinstall", "--no-deps", "--constraint", PINS, "opencv-python-headless"
            )
        # Installing binfeed again would take it away, for a moment, from whatever is running.
        if not _has_this_checkout(python, project["version"]):
            log.pip("install", "--no-deps", "--editable", CHECKOUT)
        stamp.write_text(state)


def _require_nvidia_driver() -> None:
    """Stop where there is no NVIDIA driver, before gigabytes are downloaded that could not run."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "TensorRT needs NVIDIA's driver, and libcuda.so.1 cannot be loaded here. Install it, "
            "use a machine with an NVIDIA GPU, or bench an ONNX file with BACKEND=onnxruntime."
        ) from error


def _ensure_environment(venv: Path, python: Path, log: SetupLog) -> None:
    """Make the virtual environment and its pip, where they are missing."""
    way_out = "Python needs its venv module: on Debian and Ubuntu, install python3-venv."
    if python.is_symlink() and not python.exists():
        raise SetupError(f"the Python that {venv} was made from is gone. Remove {venv}, and run make again.")
    if not python.exists():
        log.run(sys.executable, "-m", "venv", "--without-pip", venv, way_out=way_out)
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        log.run(python, "-m", "ensurepip", "--default-pip", way_out=way_out)


def _has_this_checkout(python: Path, version: str) -> bool:
    """Whether the environment's binfeed is this checkout, at this version."""
    shown = subprocess.run([python, "-I", "-c", _SHOW_BINFEED], capture_output=True, text=True).stdout
    return shown == f"{CHECKOUT / 'common' / 'binfeed'} {version}\n"


def _has_headless_opencv(python: Path) -> bool:
    """Whether cv2 is the headless build. OpenMMLab brings builds that need libGL, which servers lack."""
    return subprocess.run([python, "-I", "-c", _IS_HEADLESS], capture_output=True).returncode == 0


if __name__ == "__main__":
    run_tool(lambda: install(Path(sys.argv[1]), sys.argv[2]), Path(sys.argv[1]))
