import os
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from binfeed.commands import doctor
from binfeed.core.extras import installing_extras
from binfeed.runtime.backends import BACKENDS, onnxruntime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the worker must inherit the patches")


def rows(result):
    """The table's last column, by backend and device."""
    table = result.stdout.split("\n\n")[1].splitlines()[1:]
    return {(name, device): said for name, _, device, said in (line.split(maxsplit=3) for line in table)}


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(doctor, "BACKENDS", names)


def test_every_backend_is_listed_and_those_for_a_cpu_run():
    # A fresh process, since a runtime's threads from earlier tests would not survive the fork.
    result = subprocess.run([sys.executable, "-m", "binfeed", "doctor"], capture_output=True, text=True)
    assert result.stderr == ""
    found = rows(result)
    assert {name for name, _ in found} == set(BACKENDS) - {"litert"}
    assert [found[name, "cpu"] for name in ("onnxruntime", "torch", "openvino")] == ["ok, in float32"] * 3
    assert f"  {onnxruntime.import_onnxruntime().__version__}  " in result.stdout


def test_a_gpu_is_described_and_tensorrt_builds_an_engine(run, one_fake_gpu, only):
    only("tensorrt")
    result = run("doctor")
    assert (
        f"for CUDA up to 13.2\n  cuda:0  {one_fake_gpu.device.names[0]}, compute capability" in result.stdout
    )
    assert rows(result)["tensorrt", "cuda:0"].startswith("ok, in float32")


@pytest.mark.usefixtures("one_fake_gpu")
@pytest.mark.parametrize(
    ("cuda", "mend"),
    [((13, 0), "`make setup` installs all"), ((12, 4), "tensorrt-cu12"), ((11, 8), "driver 525")],
)
def test_a_gpu_that_nothing_can_use_fails_with_the_mend(run, only, monkeypatch, cuda, mend):
    only("tensorrt", "onnxruntime")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(doctor, "driver_cuda_version", lambda: cuda)
    monkeypatch.setattr(onnxruntime.import_onnxruntime(), "get_available_providers", list)
    result = run("doctor", ok=False)
    assert list(rows(result).values()) == ["unavailable", "unavailable", "ok, in float32"]
    for advice in ("pip install '.[tensorrt]'", "pip install 'onnxruntime-gpu[cuda,cudnn]'", mend):
        assert advice in result.stdout


def test_a_missing_extra_is_no_failure_and_is_not_installed(run, only, monkeypatch):
    only("onnxruntime", "torch")
    monkeypatch.setitem(sys.modules, "timm", None)
    with installing_extras(lambda extra: os._exit(1)):
        result = run("doctor")
    assert rows(result)["torch", "cpu"] == "unavailable"
    assert "pip install '.[timm]'" in result.stdout


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (
            lambda outputs: {name: each * 1.05 for name, each in outputs.items()},
            "wrong, by 5% of the largest",
        ),
        (lambda outputs: {name: each * float("nan") for name, each in outputs.items()}, "outputs are wrong"),
        (lambda outputs: signal.raise_signal(signal.SIGSEGV), "crashed (Segmentation fault)"),
        (lambda outputs: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_backend_fails_and_a_new_one_appears_by_itself(run, monkeypatch, only, fault, said):
    def open_faulty(*arguments):
        session = onnxruntime.BACKEND.open(*arguments)
        infer = session.run
        session.run = lambda inputs: fault(infer(inputs))
        return session

    new = replace(onnxruntime.BACKEND, name="new", open=open_faulty, devices=lambda _: [doctor.Device()])
    monkeypatch.setitem(sys.modules, "new_backend", SimpleNamespace(BACKEND=new))
    monkeypatch.setitem(BACKENDS, "new", "new_backend")
    only("new", "onnxruntime")
    result = run("doctor", ok=False)
    assert [rows(result)[name, "cpu"] for name in ("new", "onnxruntime")] == ["FAILED", "ok, in float32"]
    assert said in result.stdout
