"""What a run on a GPU says of itself, and ONNX Runtime's CUDA provider."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pynvml
import pytest
from onnx import helper

from binfeed.core.speed import GpuState
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.gpu_state import _sees_every_process
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.kinds import find_model
from binfeed.verdict.run_folder import read_run
from tests.support.engines import SAMPLE, batches
from tests.support.fake_gpu import builder
from tests.support.models import classifier_logits, write_classifier, write_graph
from tests.support.sets import write_arrays
from tests.support.torch_modules import Returning, model_of

[DATA] = batches(6)


@pytest.fixture
def bench(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))
    write_arrays(tmp_path / "set", DATA, classifier_logits(DATA).argmax(axis=1), batch_size=4)

    def benched(*flags, model=None, budget=0):
        model = model or write_classifier("m.onnx")
        result = run("bench", "set", "--model", model, "-o", "run", "--time-budget", budget, *flags)
        return read_run(Path("run")).run, result.output

    return benched


ON_CUDA = ("--backend", "onnxruntime", "--device", "cuda")


def write_int8(*, operators):
    """A convolution in INT8: as one operator, or as a float one among Q/DQ nodes."""
    scaled = ["scale", "zero"]
    if operators:
        middle = [helper.make_node("QLinearConv", ["q", *scaled, "w", *scaled, *scaled], ["r"])]
    else:
        middle = [
            helper.make_node("DequantizeLinear", ["q", *scaled], ["x"]),
            helper.make_node("DequantizeLinear", ["w", *scaled], ["k"]),
            helper.make_node("Conv", ["x", "k"], ["y"]),
            helper.make_node("QuantizeLinear", ["y", *scaled], ["r"]),
        ]
    return write_graph(
        "int8.onnx",
        [
            helper.make_node("QuantizeLinear", ["input", *scaled], ["q"]),
            *middle,
            helper.make_node("DequantizeLinear", ["r", *scaled], ["maps"]),
        ],
        inputs={"input": ("float32", ["batch", *SAMPLE])},
        outputs={"maps": ("float32", ["batch", 10, 1, 1])},
        weights={"scale": np.array(0.1, "f4"), "zero": np.array(0, "i1"), "w": np.ones((10, *SAMPLE), "i1")},
    )


def test_onnx_runtime_times_copies_and_compute_apart(cuda, bench):
    run, shown = bench(*ON_CUDA, "--no-tf32", "--batch-size", "1,4")
    assert (run.device, run.precision, run.warnings) == ("cuda:0", "float32", [])
    np.testing.assert_allclose(read_run(Path("run")).outputs[4], classifier_logits(DATA), atol=1e-3)
    for result in run.results:
        stages = [result.gpu.h2d_ms.mean, result.gpu.compute_ms.mean, result.gpu.d2h_ms.mean]
        assert min(stages) > 0
        assert result.latency_ms.mean == pytest.approx(sum(stages))
        assert result.throughput == pytest.approx(result.batch_size * 1000 / sum(stages))
        assert result.gpu.state.peak_memory_bytes > 0
    assert run.versions["nvidia-driver"][0].isdigit()
    assert "one batch at a time" in shown
    assert "two batches in flight" not in shown


def test_onnx_runtime_s_int8_operators_are_found_on_the_cpu(cuda, bench):
    run, _ = bench(*ON_CUDA, model=write_int8(operators=True))
    assert re.search(", [1-3] of 3 nodes on the CPU$", run.device_name)
    assert "leaves 1 node with weights on the CPU (QLinearConv)" in " ".join(run.warnings)
    assert run.precision == "int8"


def test_onnx_runtime_s_q_dq_is_not_called_int8_arithmetic(cuda, bench):
    run, _ = bench(*ON_CUDA, "--no-tf32", model=write_int8(operators=False))
    assert run.precision == "int8 (Q/DQ, computed in float32)"
    assert "the timings are not int8's" in " ".join(run.warnings)


def test_onnx_runtime_keeps_a_float16_bias_among_q_dq_nodes(cuda):
    """The bias is 2^20 times the product of the scales, which is beyond float16's range."""
    scaled = ["scale", "zero"]
    nodes = [
        helper.make_node("QuantizeLinear", ["input", *scaled], ["q"]),
        helper.make_node("DequantizeLinear", ["q", *scaled], ["x"]),
        helper.make_node("DequantizeLinear", ["w", *scaled], ["k"]),
        helper.make_node("Conv", ["x", "k", "bias"], ["y"]),
        helper.make_node("QuantizeLinear", ["y", "one", "zero"], ["r"]),
        helper.make_node("DequantizeLinear", ["r", "one", "zero"], ["maps"]),
    ]
    weights = {"scale": np.float16(2**-8), "one": np.float16(1), "zero": np.int8(0)}
    weights |= {"w": np.ones((2, 2, 1, 1), "i1"), "bias": np.float16([16, -16])}
    maps = ("float16", ["batch", 2, 1, 1])
    model = onnx.load(
        write_graph("m.onnx", nodes, inputs={"input": maps}, outputs={"maps": maps}, weights=weights)
    )
    model.opset_import[0].version = 19
    onnx.save(model, "m.onnx")
    with open_session(find_model("m.onnx"), backend="onnxruntime", device="cuda") as session:
        assert session.main_output(np.zeros((1, 2, 1, 1), "f2")).ravel().tolist() == [16, -16]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "torch"])
def test_tf32_is_claimed_only_where_it_exists(fake_cuda, bench, monkeypatch, backend):
    model = model_of(Returning(abs)) if backend == "torch" else find_model(write_classifier("m.onnx"))

    def precision(**options):
        with open_session(
            model, backend=backend, device="cuda", options=BackendOptions(**options)
        ) as session:
            return session.info.precision

    assert [precision(), precision(tf32=False)] == ["float32 (TF32 allowed)", "float32"]
    assert precision(precision="fp16") == "float16"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert precision() == "float32"
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    fake_cuda.device.compute_capability = (7, 5)
    assert precision() == "float32"


def test_auto_passes_over_whatever_cannot_start_and_says_why(fake_cuda, bench):
    fake_cuda.device.compute_capability = (7, 0)
    failure = "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version"
    wrapped = (
        f"/src/cuda_call.cc:129 {'std::conditional_t ' * 30}{failure} ; GPU=-1 ; hostname=secret ; file=x"
    )
    fake_cuda.device.fail("start provider", RuntimeError(wrapped))
    run, shown = bench()
    assert (run.backend, run.device, builder.workshop.builds) == ("onnxruntime", "cpu", [])
    assert "needs a Turing GPU or a later one, and cuda:0 has compute capability 7.0" in shown
    assert f"could not start CUDA on cuda:0: {failure}. Check" in shown


def test_auto_passes_over_a_tensorrt_that_does_not_start(fake_cuda, bench):
    fake_cuda.device.fail("create runtime", 35)
    run, shown = bench()
    assert (run.backend, run.device) == ("onnxruntime", "cuda:0")
    assert "does not start on cuda:0" in shown


def test_auto_does_not_blame_the_machine_for_an_option(fake_cuda, capsys):
    with open_session(model_of(Returning(abs)), options=BackendOptions(precision="bf16")):
        assert "Chose torch on cuda:0. TensorRT does not take these options." in capsys.readouterr().err


def test_throttling_and_other_programs_are_reported(fake_cuda, bench):
    fake_cuda.nvml.reasons = pynvml.nvmlClocksEventReasonGpuIdle
    run, shown = bench(budget=0.01)
    assert run.results[0].gpu.state == GpuState(peak_memory_bytes=3 << 30, throttled_by=[], other_processes=0)
    assert "While batch size" not in shown
    assert "3.2 GB" in shown
    assert "580.95.05" in Path("run/report.md").read_text()
    fake_cuda.nvml.reasons = (
        pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    )
    fake_cuda.nvml.processes *= 3
    warned = " ".join(bench(budget=0.01)[0].warnings)
    assert "While batch size 4 was timed, the GPU was throttled by its power limit and heat." in warned
    assert "2 other programs had the GPU too" in warned


def test_what_the_driver_does_not_tell_is_unknown(fake_cuda, bench):
    fake_cuda.nvml.memory = fake_cuda.nvml.reasons = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    run, shown = bench()
    assert run.results[0].gpu.state == GpuState(other_processes=0)
    assert "The driver does not tell whether the GPU was throttled or shared." in shown


@pytest.mark.parametrize(
    ("on_host", "listed", "others"), [(False, 1, None), (False, 3, 2), (True, 1, 0), (True, 0, None)]
)
def test_a_gpu_is_called_unshared_only_where_others_would_show(fake_cuda, bench, on_host, listed, others):
    fake_cuda.nvml.on_host, fake_cuda.nvml.processes = on_host, ["a process"] * listed
    assert bench()[0].results[0].gpu.state.other_processes == others


@pytest.mark.parametrize(("namespace", "on_host"), [(0xEFFFFFFC, True), (4026532451, False)])
def test_a_container_is_told_by_its_pid_namespace(monkeypatch, namespace, on_host):
    monkeypatch.setattr(os, "readlink", {"/proc/self/ns/pid": f"pid:[{namespace}]"}.get)
    assert _sees_every_process() == on_host


def test_the_other_instances_of_a_partitioned_card_do_not_count(fake_cuda, bench):
    fake_cuda.nvml.mig, fake_cuda.nvml.processes = [1, 1], ["a process"] * 7
    run, shown = bench(budget=0.01)
    assert run.results[0].gpu.state == GpuState(throttled_by=[])
    assert "had the GPU too" not in shown
