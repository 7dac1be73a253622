"""The real packages, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import binfeed
from tests.contract import surface

SOURCE = Path(binfeed.__file__).parent / "runtime/backends/tensorrt"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stub libraries are written for Linux")


def fetched(folder):
    assert folder.is_dir(), f"{folder} is missing. Run `make setup`, or: python tools/fetch_contracts.py"
    return folder


def run_beside(folder, *arguments, given=None):
    """Python with `folder` first on its paths, and no GPU that a made-up address could reach."""
    paths = {"PYTHONPATH": str(fetched(folder)), "LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", *map(str, arguments)]
    result = subprocess.run(
        command, input=json.dumps(given), env=os.environ | paths, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def real_surface(folder, module, names):
    return run_beside(folder, surface.__file__, module, given=sorted(names))


def sources(pattern="*.py"):
    return [path.read_text() for path in SOURCE.glob(pattern)]


def names_in_binfeed(variable, pattern="*.py"):
    return {name for source in sources(pattern) for name in surface.names_in_source(source, variable)}
