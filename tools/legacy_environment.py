"""Installs mmaction2 0.24.1 and the libraries of its time, which `make test-legacy` holds binfeed against.

They go into a folder of this environment that is off the import path. A process with that folder on
PYTHONPATH finds them first, and borrows torch and decord, which would otherwise take gigabytes again.
"""

import fcntl
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

PINS = (
    "mmaction2==0.24.1", "mmcv==1.7.0", "numpy==1.23.5", "opencv-python-headless==4.8.1.78", "yapf==0.40.1",
    # What those import, in versions that run on that numpy.
    "contourpy==1.1.1", "importlib-metadata==6.8.0", "matplotlib==3.7.5", "pillow==9.5.0", "scipy==1.10.1",
    "tomli==2.0.1", "zipp==3.17.0",
)  # fmt: skip
FOLDER = Path(sys.prefix, "share", "binfeed-legacy", hashlib.sha256(repr(PINS).encode()).hexdigest()[:12])


def install() -> None:
    FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with (FOLDER.parent / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if FOLDER.is_dir():
            return
        print("Installing mmaction2 0.24.1 for the legacy tests. This happens once.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
            draft = Path(scratch, FOLDER.name)
            # mmcv 1.7.0 comes as source, whose setup.py needs this environment's pkg_resources.
            pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--no-deps"]
            command = [*pip, "--no-build-isolation", "--no-compile", "--target", str(draft), *PINS]
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if result.returncode:
                sys.exit(f"{result.stdout}Error: that failed. Check the network and the free space.")
            (draft / "parser.py").touch()  # old scripts import it, and Python 3.10 removed it
            draft.rename(FOLDER)


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 11):
        sys.exit(
            "Error: mmaction2 0.24.1 needs numpy 1.23, which needs Python 3.11. "
            "Run: make test-legacy PYTHON=python3.11 VENV=.venv-3.11"
        )
    try:
        install()
    except OSError as error:
        sys.exit(f"Error: cannot write to {FOLDER}: {error}. Run this with a virtual environment's Python.")
    except KeyboardInterrupt:
        sys.exit(130)
