"""Make's installer: `install.py VENV EXTRA` puts binfeed and one extra, or `core`, into VENV.

It runs before anything is installed, so it uses the standard library alone.
"""

import ctypes
import fcntl
import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
PINS = CHECKOUT / "requirements.txt"

_SHOW_BINFEED = "import binfeed, importlib.metadata as m; print(binfeed.__path__[0], m.version('binfeed'))"
_IS_HEADLESS = "import cv2.version; raise SystemExit(not cv2.version.headless)"


def install(venv: Path, extra: str) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = project["dependencies"] + ([] if extra == "core" else project["optional-dependencies"][extra])
    # By content, since a `git checkout` changes times, and the machine may be offline by then.
    state = hashlib.sha256(
        repr((CHECKOUT, project["version"], wanted, PINS.read_bytes())).encode()
    ).hexdigest()
    stamp = venv / f".binfeed-{extra}.stamp"
    python = venv / "bin" / "python"
    if python.exists() and stamp.exists() and stamp.read_text() == state:
        return

    if extra == "tensorrt":
        _require_nvidia_driver()
    venv.mkdir(parents=True, exist_ok=True)
    with (venv / ".binfeed.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp.unlink(missing_ok=True)
        _ensure_environment(venv, python)
        print(f"Installing binfeed's {extra} packages into {venv}. This happens once.", file=sys.stderr)
        pip: list[str | Path] = [python, "-m", "pip", "install", "--disable-pip-version-check"]
        way_out = "Check the network and the free space, then run make again: it carries on from here."
        _run([*pip, "--constraint", PINS, *wanted], way_out)
        if any(name.startswith("opencv") for name in wanted) and not _has_headless_opencv(python):
            # All builds share the cv2 folder. The others stay on record, so pip never puts them back.
            again = ["--force-reinstall", "--no-deps", "--constraint", str(PINS)]
            _run([*pip, *again, "opencv-python-headless"], way_out)
        if not _has_this_checkout(python, project["version"]):
            _run([*pip, "--quiet", "--no-deps", "--editable", CHECKOUT], way_out)
        stamp.write_text(state)


def _require_nvidia_driver() -> None:
    """Asked before gigabytes are downloaded that could not run."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit(
            "Error: TensorRT needs NVIDIA's driver, and libcuda.so.1 cannot be loaded here. Install it, "
            "use a machine with an NVIDIA GPU, or bench an ONNX file with BACKEND=onnxruntime."
        )


def _ensure_environment(venv: Path, python: Path) -> None:
    way_out = "Python needs its venv module: on Debian and Ubuntu, install python3-venv."
    if python.is_symlink() and not python.exists():
        sys.exit(f"Error: the Python that {venv} was made from is gone. Remove {venv}, and run make again.")
    if not python.exists():
        _run([sys.executable, "-m", "venv", "--without-pip", venv], way_out)
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        _run([python, "-m", "ensurepip", "--default-pip"], way_out)


def _has_this_checkout(python: Path, version: str) -> bool:
    """Installing it again would take it away, for a moment, from whatever is running."""
    shown = subprocess.run([python, "-I", "-c", _SHOW_BINFEED], capture_output=True, text=True).stdout
    return shown == f"{CHECKOUT / 'common' / 'binfeed'} {version}\n"


def _has_headless_opencv(python: Path) -> bool:
    """OpenMMLab brings builds that need libGL, which servers often lack."""
    return subprocess.run([python, "-I", "-c", _IS_HEADLESS], capture_output=True).returncode == 0


def _run(command: list[str | Path], way_out: str) -> None:
    """Standard output is for results, so the command's goes to standard error."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for line in process.stdout or ():
            if not line.startswith(b"Requirement already satisfied"):
                sys.stderr.buffer.write(line)
                sys.stderr.flush()
    if process.returncode:
        sys.exit(f"Error: the set-up failed. {way_out}")


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]), sys.argv[2])
    except OSError as error:
        sys.exit(f"Error: cannot set up {sys.argv[1]}: {error}. Choose another folder with VENV=PATH.")
    except KeyboardInterrupt:
        sys.exit(130)
