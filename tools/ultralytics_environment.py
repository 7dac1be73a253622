"""Installs Ultralytics, which `make test-slow` holds binfeed against.

It is under the AGPL, so it goes into a folder of this environment that is off the import path.
"""

import hashlib
import sys
from pathlib import Path

from tools.setup_steps import SetupLog, fill_once, run_tool

PINS = ("ultralytics==8.4.190", "psutil==7.2.2")
FOLDER = Path(
    sys.prefix, "share", "binfeed-ultralytics", hashlib.sha256(repr(PINS).encode()).hexdigest()[:12]
)


def install() -> None:
    fill_once(FOLDER, _install_into, "the tests against Ultralytics")


def _install_into(folder: Path, log: SetupLog) -> None:
    log.pip("install", "--no-deps", "--no-compile", "--target", folder, *PINS)


if __name__ == "__main__":
    run_tool(install, FOLDER)
