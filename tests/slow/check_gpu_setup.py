"""Make on a GPU server, with a stub driver and the real onnxruntime-gpu. It downloads about 3 GB.

The stub computes nothing, so CUDA gets as far as its first call, and the run falls back to the CPU.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docker import CHECKOUT
from tests.support.images import class_folders
from tests.support.models import write_classifier
from tests.support.stub_driver import stub_driver
from tools.cuda_packages import OLDER_PINS

BENCH = ("bench", "BATCHES=set", "MODEL=model.onnx", "ARGS=--time-budget 0")


@pytest.fixture
def make(tmp_path, run):
    for name in ("common", "make", "scripts", "tools"):
        shutil.copytree(CHECKOUT / name, name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("Makefile", "README.md", "pyproject.toml", "requirements.txt"):
        shutil.copy(CHECKOUT / name, name)
    run("preprocess-images", class_folders(Path("photos"), {"n01440764": 2}), "-o", "set", "--size", 8)
    write_classifier(Path("model.onnx"), sample_shape=(3, 8, 8), classes=1000)

    def call(cuda_version, *words):
        own = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
        # TensorRT comes only as source packages, so this makes it one that cannot be had.
        own |= {"PIP_ONLY_BINARY": ":all:", "PIP_COMPILE": "false", **stub_driver(tmp_path, cuda_version)}
        command = ["make", *words, f"PYTHON={os.path.realpath(sys.executable)}"]
        return subprocess.run(command, env=own, capture_output=True, text=True)

    yield call
    shutil.rmtree(".venv", ignore_errors=True)


def builds():
    return [path.stem for path in Path(".venv").glob("lib/*/site-packages/onnxruntime*.dist-info")]


def test_make_bench_gets_the_gpu_build_for_each_driver(make):
    pin = next(line for line in Path("requirements.txt").read_text().split() if "onnxruntime-gpu==" in line)
    for cuda_version, number in ((13000, pin.partition("==")[2]), (12040, OLDER_PINS["onnxruntime-gpu"])):
        benched = make(cuda_version, *BENCH)
        print(benched.stderr)
        assert benched.returncode == 0
        assert benched.stdout.startswith("Model:")
        assert "Going on without TensorRT" in benched.stderr
        assert "could not start CUDA on cuda:0: CUDA failure" in benched.stderr  # so all its libraries loaded

        assert make(cuda_version, "needs-loadgen").returncode == 0
        assert builds() == [f"onnxruntime_gpu-{number}"]
        assert "Installing" not in make(cuda_version, *BENCH).stderr

        examined = make(cuda_version, "doctor")
        print(examined.stdout)
        assert examined.returncode != 0
        assert "cuda:0  Stub GPU, compute capability 9.0" in examined.stdout
        assert f"onnxruntime  {number}" in examined.stdout
