"""Installs mmaction2 0.24.1 and the libraries of its time, which `make test-legacy` holds binfeed against.

They go into a folder of this environment that is off the import path. A process with that folder on
PYTHONPATH finds them first, and borrows torch and decord, which would otherwise take gigabytes again.
"""

import hashlib
import sys
from pathlib import Path

from tools.setup_steps import SetupError, SetupLog, fill_once, run_tool

PINS = (
    "mmaction2==0.24.1", "mmcv==1.7.0", "numpy==1.23.5", "opencv-python-headless==4.8.1.78", "yapf==0.40.1",
    # What those import, in versions that run on that numpy.
    "contourpy==1.1.1", "importlib-metadata==6.8.0", "matplotlib==3.7.5", "pillow==9.5.0", "scipy==1.10.1",
    "tomli==2.0.1", "zipp==3.17.0",
)  # fmt: skip
FOLDER = Path(sys.prefix, "share", "binfeed-legacy", hashlib.sha256(repr(PINS).encode()).hexdigest()[:12])


def install() -> None:
    if sys.version_info[:2] != (3, 11):
        raise SetupError(
            "mmaction2 0.24.1 needs numpy 1.23, which needs Python 3.11. "
            "Run: make test-legacy PYTHON=python3.11 VENV=.venv-3.11"
        )
    fill_once(FOLDER, _install_into, "the tests against mmaction2 0.24.1")


def _install_into(folder: Path, log: SetupLog) -> None:
    # mmcv 1.7.0 comes as source, whose setup.py needs this environment's pkg_resources.
    log.pip("install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", folder, *PINS)
    (folder / "parser.py").touch()  # old scripts import it, and Python 3.10 removed it


if __name__ == "__main__":
    run_tool(install, FOLDER)
