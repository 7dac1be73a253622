"""--run, with a script for the device. test_ssh.py reaches one through a real sshd."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import binfeed
from binfeed.core.files import files_sha256
from binfeed.verdict.run_folder import read_run
from tests.support.guessers import write_guesser, write_samples
from tests.support.images import class_folders
from tests.support.models import write_graph

BOARD = Path(__file__).parents[1] / "support/board.py"
MODEL = Path("it's a $(model) {outputs}; x.om")


def command(fault=""):
    return f"{shlex.join([sys.executable, '-I', str(BOARD)])} {{model}} {{inputs}} {{outputs}} {fault}"


def write_model(weights):
    with MODEL.open("wb") as file:
        np.save(file, np.float32(weights))


def calls():
    return list(map(int, Path("calls.txt").read_text().split()))


def bench(fault="", **options):
    return binfeed.bench("set", MODEL, **{"run": command(fault), "out": "run"} | options)


@pytest.fixture(autouse=True)
def _board(monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", "a cache")
    write_samples("set", 1001)
    write_guesser("model.onnx")
    write_model(np.eye(10) + 0.01)


def test_a_verdict_on_any_file_in_one_command(run):
    words = ("--model", MODEL, "--reference", "model.onnx", "--run", command("secret"), "--time-budget", 0)
    result = run("validate", "set", *words, "--device", "Board X", "--precision", "int8")
    assert "PASS" in result.stdout
    port, reference = (read_run(Path("out/validate", name)) for name in ("deployed", "reference"))
    np.testing.assert_allclose(port.outputs[250], reference.outputs[250], rtol=1e-5)
    assert (port.run.backend, port.run.device, port.run.precision) == ("command", "Board X", "int8")
    assert port.run.model.sha256 == files_sha256([MODEL])
    [row] = port.run.results
    assert (row.throughput, row.latency_ms, row.accuracy_pass_s) == (None, None, None)
    assert (calls(), list(Path("a cache/portions").iterdir())) == ([1, 5], [])
    assert "{inputs} {outputs}" in port.run.command
    assert not any(b"secret" in each.read_bytes() for each in Path("out").rglob("*.*"))


def test_the_timings_are_the_devices_own():
    result = bench("timed", batch_size=(100, 500), run_portion=0)
    figures = [(each.throughput, each.top1) for each in result.by_batch_size.values()]
    assert (figures, result.latency_ms) == ([(40_000, 1), (200_000, 1)], 2.5)


def test_portions_are_bounded_by_inputs_and_outputs():
    write_samples("large", 30_000)
    binfeed.bench("large", MODEL, run=command(), run_portion=1)
    assert calls() == [1, 50, 50, 20]


@pytest.mark.parametrize("change", [None, "model", "device", "answers"])
def test_a_failure_shows_the_commands_output_and_a_repeat_resumes(change, monkeypatch):
    Path("unplugged").touch()
    with pytest.raises(
        binfeed.BinfeedError, match=r"(?s)exit code 1.*npu: device lost.*resume after 500 samples"
    ):
        bench(run_portion=0)
    assert not Path("run").exists()
    Path("unplugged").unlink()
    is_changed = change is not None
    if change == "model":
        write_model(np.eye(10))
    monkeypatch.setenv("GAIN", "2" if change == "answers" else "1")
    device = "another" if change == "device" else None
    assert bench(run_portion=0, device=device).top1 == 1
    assert len(calls()) == 4 + (6 if is_changed else 4)
    assert (
        any("500 samples are from an interrupted" in each for each in read_run(Path("run")).run.notes)
        != is_changed
    )
    bench(run_portion=0, device=device)
    assert len(calls()) == 4 + (6 if is_changed else 4) + 6


@pytest.mark.parametrize(
    ("fault", "message"), [("total", "1 time for 5 files"), ("each", "a line for each sample")]
)
def test_times_that_are_not_each_files_are_refused(fault, message):
    with pytest.raises(binfeed.BinfeedError, match=message):
        bench(fault)


@pytest.mark.parametrize("sizes", [250, 100, (100, 1001)])
def test_an_output_that_was_left_in_place_is_doubted_at_any_batch_size(sizes):
    with pytest.raises(binfeed.BinfeedError, match="batch 2 as batch 1"):
        bench("last", batch_size=sizes)


def test_a_closed_terminal_stops_the_command():
    words = [
        "bench",
        "set",
        "--model",
        MODEL,
        "--run",
        "sh -c 'echo $$ > pid; exec sleep 60' {inputs} {outputs}",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "binfeed", *words],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGHUP)
    assert not Path("/proc", Path("pid").read_text().strip()).exists()


def test_the_devices_form_is_its_own_and_the_reference_keeps_a_float_set():
    class_folders(Path("photos"), {"a": 3})
    copy = ["sh", "-c", 'cp "$0"/* "$1"', "{inputs}", "{outputs}"]
    form = {"layout": "nhwc", "quantize": (1 / 255, -128), "output_dtype": "int8", "output_shape": "4,4,3"}
    result = binfeed.validate(
        "photos/a",
        MODEL,
        reference=np.copy,
        run=copy,
        recipe="resnet50",
        size=4,
        time_budget=0,
        dequantize=f"{1 / 255},-128",
        max_error=0.1,
        **form,
    )
    given, taken = (read_run(side.folder).outputs[16] for side in (result.reference, result.run))
    assert (result.verdict, given.min() < 0) == ("FAIL", True)
    np.testing.assert_allclose(taken, given.clip(0, 1).transpose(0, 2, 3, 1), atol=0.002)
    assert "--layout nhwc --quantize" in read_run(result.run.folder).run.command


def test_a_time_limit():
    with pytest.raises(binfeed.BinfeedError, match=r"(?s)stopped after 5 s.*loading"):
        bench("hang", run_time_limit=5)


def test_outputs_that_the_device_has_kept_answer_nothing():
    with pytest.raises(binfeed.BinfeedError, match="no output for the set"):
        bench("stale")


def test_blank_outputs_are_doubted_and_not_resumed():
    for count in (2, 4):
        with pytest.raises(binfeed.BinfeedError, match="unwritten-outputs"):
            bench("blank")
        assert len(calls()) == count


def test_raw_outputs_are_read_by_their_own_options(run):
    assert (
        "--output-dtype"
        in run("bench", "set", "--model", MODEL, "--run", command("raw"), "--classes", 10, ok=False).stderr
    )
    result = bench("raw", output_dtype="int8", dequantize="0.0625,0")
    np.testing.assert_allclose(
        read_run(result.folder).outputs[250][:250],
        binfeed.open_batches("set")[0].data @ (np.eye(10) + 0.01),
        atol=0.032,
    )


def test_a_stream_that_stops_early_with_the_devices_own_layout():
    class_folders(Path("photos"), {"a": 140})
    weights = np.random.default_rng(0).normal(size=(3, 4, 4, 10)).astype(np.float32)
    write_model(weights.transpose(1, 2, 0, 3).reshape(48, 10))
    write_graph(
        "float.onnx",
        [
            helper.make_node("Flatten", ["input"], ["rows"]),
            helper.make_node("MatMul", ["rows", "weights"], ["scores"]),
        ],
        inputs={"input": ("float32", ["batch", 3, 4, 4])},
        outputs={"scores": ("float32", ["batch", 10])},
        weights={"weights": weights.reshape(48, 10)},
    )
    steps = {"recipe": "resnet50", "size": 4, "layout": "nhwc", "task": "classification", "time_budget": 0}
    result = binfeed.validate(
        "photos/a", MODEL, reference="float.onnx", run=command(), stop_early=True, min_agreement=80, **steps
    )
    assert (result.verdict, result.run.samples, calls()) == ("PASS", 96, [1, 6])
    assert result.error < 1e-5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--run", "true {inputs}"], "needs {inputs} and {outputs}"),
        (["--run", "true {inputs} > {outputs}"], "no shell"),
        (["--run", "true '{inputs} {outputs}"], "Mend its quotes"),
        (["--run", "no-such-tool {inputs} {outputs}"], "cannot start no-such-tool"),
        (["--run", command(), "--backend", "openvino"], "--backend is for a backend here"),
        (["--run", command(), "--model", "resnet18"], "resnet18 is none"),
        (["--run-portion", 5], "is for the command of --run"),
        ([], "own file needs --run"),
    ],
)
def test_refusals(run, words, message):
    assert message in run("bench", "set", "--model", MODEL, *words, ok=False).stderr
    assert not Path("calls.txt").exists()


@pytest.mark.parametrize("text", ["2\n4\n", "\ufeff# ms\r\n2.0\r\n\r\n4e0"])
def test_score_takes_a_list_of_times_and_names_no_tool_without_proof(run, text):
    Path("result").mkdir()
    for number, batch in enumerate(binfeed.open_batches("set")):
        np.save(f"result/test_{number}_0.npy", batch.data)
    Path("result/ms.txt").write_text(text)
    words = ("score", "result", "--batches", "set", "-o", "run")
    run(*words, "--times", "result/ms.txt")
    stored = read_run(Path("run")).run
    assert (stored.backend, stored.results[0].throughput) == ("npy", pytest.approx(250 / 0.003))
    Path("result/ms.txt").write_text("2\n2,5\n")
    assert "line 2 has '2,5'" in run(*words, "--times", "result/ms.txt", ok=False).stderr
    Path("result_summary.json").write_text(json.dumps({"npu_compute_time_list": [5.0], "throughput": 50_000}))
    run(*words)
    assert read_run(Path("run")).run.backend == "ais_bench"
