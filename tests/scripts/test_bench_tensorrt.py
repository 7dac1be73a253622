import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from binfeed.runtime.models.onnx import import_onnxruntime
from binfeed.verdict.run_folder import read_run
from tests.support.engines import batches, fake_engine, profile, write_three_outputs
from tests.support.fake_gpu import builder
from tests.support.models import classifier_logits, write_classifier
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

[DATA] = batches(11)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def bench(run, tmp_path):
    labels = classifier_logits(DATA).argmax(axis=1)
    labels[-1] = classifier_logits(DATA)[-1].argmin()
    write_arrays(tmp_path / "set", DATA, labels, batch_size=4)
    return lambda model, *flags, ok=True: run(
        "bench", "set", "--model", model, "-o", "run", "--time-budget", 0, *flags, ok=ok
    )


def test_an_onnx_file_is_built_scored_and_timed(gpu, bench):
    result = bench(write_classifier("m.onnx"), "--batch-size", "1,4,16", "--no-tf32", *gpu.flags)
    assert "Chose tensorrt on cuda:0. TensorRT and a GPU are both here." in result.stderr
    stored = read_run(Path("run"))
    assert (stored.run.backend, stored.run.precision) == ("tensorrt", "float32")
    assert [row.batch_size for row in stored.run.results] == [1, 4, 16]
    for row in stored.run.results:
        np.testing.assert_allclose(stored.outputs[row.batch_size], classifier_logits(DATA), atol=1e-3)
        assert figure_of(row) == 10 / 11
        assert row.gpu.cuda_graph == (gpu.adapter == "cuda-bindings")
        stages = (row.gpu.h2d_ms, row.gpu.compute_ms, row.gpu.d2h_ms)
        assert row.latency_ms.mean == pytest.approx(sum(stage.mean for stage in stages))


def test_the_figures_follow_trtexec_and_say_so(one_fake_gpu, bench, run):
    said = bench(fake_engine(one_fake_gpu, warnings=["Using an engine across different devices"]))
    shown = said.stdout
    report = json.loads(Path("run/report.json").read_text())
    [row] = report["results"]
    assert [row["gpu"][stage]["median"] for stage in ("h2d_ms", "compute_ms", "d2h_ms")] == [1, 3, 0.5]
    assert (row["latency_ms"]["p50"], row["latency_ms"]["calls"]) == (4.5, 5)
    assert row["throughput"] == pytest.approx(5 * 4 / (1 + 5 * 3 + 0.5) * 1000)
    assert report["precision"] == "unknown precision (float32 input)"
    assert report["warnings"] == []
    assert "Note: TensorRT: Using an engine across different devices" in said.stderr
    run("report", "run", "-o", "page.html")
    for text in (shown, Path("run/report.md").read_text(), Path("page.html").read_text()):
        assert row["gpu"]["trtexec"] in text
        assert all(name in text for name in ("H2D Latency", "GPU Compute Time", "D2H Latency", "Throughput"))


def test_the_accuracy_pass_overlaps_too(one_fake_gpu, bench):
    bench(fake_engine(one_fake_gpu), "--no-cuda-graph")
    steps = [call for call in one_fake_gpu.device.calls if call in ("h2d", "host wait")]
    assert steps[2:8] == ["h2d", "h2d", "host wait", "h2d", "host wait", "host wait"]


def test_a_slow_copy_is_pointed_out(one_fake_gpu, bench):
    one_fake_gpu.device.duration_ms["h2d"] = 5
    assert "At batch size 4, copying the input takes" in bench(fake_engine(one_fake_gpu)).stderr


@pytest.mark.parametrize(("least", "most", "size"), [(1, 1, 1), (1, 2, 2), (4, 8, 4), (6, 8, 6)])
def test_the_default_size_is_the_nearest_that_the_engine_takes(one_fake_gpu, bench, least, most, size):
    engine = fake_engine(one_fake_gpu, profiles=[profile(least, most)])
    bench(engine)
    stored = read_run(Path("run"))
    np.testing.assert_allclose(stored.outputs[size], classifier_logits(DATA), atol=1e-3)
    refused = bench(engine, "--batch-size", f"{most + 1}", ok=False).stderr
    assert f"3,8,8], so it cannot run at batch size {most + 1}." in refused


def test_a_size_that_would_be_padded_is_not_timed(one_fake_gpu, bench):
    engine = fake_engine(one_fake_gpu, profiles=[profile(4, 8)])
    assert "takes [4..8,3,8,8], so it" in bench(engine, "--batch-size", "2,4", ok=False).stderr


def test_batches_of_one_alone(one_fake_gpu, bench):
    bench(fake_engine(one_fake_gpu), "--batch-size", 1)
    assert figure_of(read_run(Path("run")).run.results[0]) == 10 / 11


def test_the_recorded_command_repeats_the_run_from_the_cache(one_fake_gpu, bench, run):
    one_fake_gpu.device.dla_cores = builder.workshop.dla_cores = 2
    flags = "--output-name negated --precision fp16 --dla-core 1 --cuda-adapter pycuda --no-tf32"
    bench(write_three_outputs(), *flags.split())
    first = read_run(Path("run")).run
    assert flags in first.command
    assert first.device_name == "Fake GPU, DLA core 1"
    run(*shlex.split(first.command)[1:])
    assert len(builder.workshop.builds) == 1


def test_an_engine_keeps_what_its_model_said_under_any_name(one_fake_gpu, bench, run):
    run("build-engine", write_classifier("m.onnx", untrained=True), "-o", "m.engine", "--batch-size", 4)
    Path("scores").symlink_to("m.engine")
    assert "The model is a TensorRT engine." in bench("scores").stderr
    stored = read_run(Path("run")).run
    assert (stored.model.untrained, stored.precision) == (True, "float32 (TF32 allowed)")
    assert "--untrained" not in stored.command


def test_auto_passes_over_a_missing_tensorrt_and_says_why(one_fake_gpu, bench):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", None)
        patch.setattr(import_onnxruntime(), "get_available_providers", lambda: ["CPUExecutionProvider"])
        said = bench(write_classifier("m.onnx")).stderr
    assert "Chose onnxruntime on cpu. TensorRT needs the [tensorrt] extra." in said
    assert read_run(Path("run")).run.results[0].gpu is None


def test_ctrl_c_leaves_nothing(fake_gpu, bench):
    fake_gpu.device.fail("host wait", KeyboardInterrupt, after=2)
    assert bench(fake_engine(fake_gpu), *fake_gpu.flags, ok=False).exit_code == 130
    assert not Path("run").exists()


def test_onnx_runtime_takes_an_output_name_and_a_precision(bench):
    said = bench(write_three_outputs(), "--device", "cpu", "--output-name", "negated").stderr
    assert "Chose onnxruntime on cpu. TensorRT does not run on a CPU." in said
    np.testing.assert_array_equal(read_run(Path("run")).outputs[4], -DATA.reshape(11, -1))
    bench(write_classifier("m.onnx"), "--device", "cpu", "--precision", "fp16")
    stored = read_run(Path("run"))
    assert stored.run.precision == "float16 (emulated)"
    np.testing.assert_allclose(stored.outputs[4], classifier_logits(DATA), atol=0.1)
    [halved] = Path("cache").rglob("*.onnx")
    assert "cannot run in float32" in bench(halved, "--device", "cpu", "--precision", "fp32", ok=False).stderr
