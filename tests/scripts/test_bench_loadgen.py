"""bench --scenario, on the real LoadGen. Nothing here depends on how fast this machine is."""

import json
import os
import shlex
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.runtime import loadgen
from binfeed.runtime.backends.onnxruntime import OnnxRuntimeSession
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders
from tests.support.models import write_classifier


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("loadgen")
    photos = class_folders(folder / "photos", {"n01440764": 3, "n02102040": 2})
    run("preprocess-images", photos, "-o", folder / "set", "--size", 8, "--batch-size", 4)
    write_classifier(folder / "model.onnx", sample_shape=(3, 8, 8), classes=1000)
    return folder


@pytest.fixture
def bench(run, inputs):
    def call(*words, ok=True):
        model = ["--model", inputs / "model.onnx"]
        return run("bench", inputs / "set", *model, "-o", "run", "--time-budget", 0, *words, ok=ok)

    return call


def logged(batch_size):
    lines = Path(f"run/loadgen/mlperf_log_detail_bs{batch_size}.txt").read_text().splitlines()
    entries = (json.loads(line.removeprefix(":::MLLOG ")) for line in lines if "nan" not in line)
    return {entry["key"]: entry["value"] for entry in entries}


@pytest.mark.parametrize(
    ("words", "batch_size", "name", "latency", "rate"),
    [
        ("single-stream", 1, "SingleStream", "early_stopping_latency_ss", None),
        ("multi-stream", 8, "MultiStream", "early_stopping_latency_ms", None),
        (
            "server --max-latency 60000",
            1,
            "Server",
            "result_99.00_percentile_latency_ns",
            "completed_samples_per_sec",
        ),
        ("offline", 4, "Offline", None, "samples_per_second"),
    ],
)
def test_the_figures_are_loadgens_own(bench, words, batch_size, name, latency, rate):
    Path("audit.config").write_text("*.*.mode = 1\n")  # would turn it into an accuracy test
    said = bench("--scenario", *words.split()).stdout
    stored = read_run(Path("run")).run
    [result], log = stored.results, logged(batch_size)
    found = result.under_load
    assert (log["effective_scenario"], log["result_validity"], found.valid) == (name, "VALID", True)
    assert found.latency_ms == (latency and log[latency] / 1e6)
    assert found.throughput == (rate and log[f"result_{rate}"])
    assert f"--scenario {words}" in stored.command
    for text in (said, Path("run/report.md").read_text()):
        assert " VALID" in text
        assert "not an MLPerf result" in text


def test_a_latency_that_nothing_holds_is_invalid_and_a_rerun_replaces_the_logs(bench, run):
    result = bench("--scenario", "server", "--max-latency", 1e-5, "--batch-size", "1,2")
    assert result.stdout.count(" INVALID\n") == 2
    assert "no rate down to" in result.stderr
    stored = read_run(Path("run")).run
    assert [(each.under_load.valid, each.under_load.throughput) for each in stored.results] == [
        (False, None)
    ] * 2
    assert logged(2)["result_validity"] == "INVALID"
    assert len(os.listdir("run/loadgen")) == 4
    run(*shlex.split(stored.command.partition(" --scenario")[0])[1:], "--time-budget", 0, "-o", "run")
    assert not Path("run/loadgen").exists()


def test_each_query_runs_its_own_real_sample_in_batches_of_one_size(bench, inputs, monkeypatch):
    asked, ran = [], []
    answer, infer = loadgen._SystemUnderTest._answer, OnnxRuntimeSession.run

    def record_queries(self, queries):
        asked.extend(query.index for query in queries)
        ran.clear()
        answer(self, queries)

    monkeypatch.setattr(loadgen._SystemUnderTest, "_answer", record_queries)
    monkeypatch.setattr(
        OnnxRuntimeSession, "run", lambda self, given: ran.extend(given.values()) or infer(self, given)
    )
    bench("--scenario", "offline", "--batch-size", 3)
    samples = np.concatenate([batch.data for batch in open_batches(inputs / "set")])
    assert {len(batch) for batch in ran} == {3}
    assert (len(asked), len(ran), set(asked)) == (64, 22, {0, 1, 2, 3, 4})
    np.testing.assert_array_equal(np.concatenate(ran)[:64], samples[asked])


@pytest.mark.parametrize("limit", [0.5, 31, 77, 1000])
def test_the_search_ends_just_below_the_highest_valid_rate(limit):
    system = SimpleNamespace(
        run_trial=lambda rate: SimpleNamespace(rate=rate, valid=rate <= limit),
        expected_s=lambda rate: 662 / rate,
    )
    found = loadgen._highest_rate(system, capacity=100, longest_s=300)
    if limit == 0.5:  # the next test would take over 300 s
        assert (found.valid, found.rate) == (False, 3.125)
    else:
        assert 0.95 * min(limit, 100) <= found.rate <= min(limit, 100)


@pytest.mark.parametrize("words", ["single-stream", "offline", "server --max-latency 60000"])
@pytest.mark.parametrize("interrupt", [False, True])
def test_a_failure_or_ctrl_c_under_load_ends_the_command_in_order(bench, monkeypatch, words, interrupt):
    def fail(self, queries):
        if not interrupt:
            raise loadgen.BinfeedError("The device fell over.")
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loadgen._SystemUnderTest, "_answer", fail)
    result = bench("--scenario", *words.split(), ok=False)
    assert result.exit_code == (130 if interrupt else 1)
    assert result.stderr.endswith("Interrupted.\n" if interrupt else "The device fell over.\n")
    assert not Path("run").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigterm_as_a_callback_begins_ends_the_command_in_order(bench, monkeypatch):
    issue = loadgen._SystemUnderTest._issue
    monkeypatch.setattr(
        loadgen._SystemUnderTest,
        "_issue",
        lambda *given: (signal.raise_signal(signal.SIGTERM), issue(*given))[1],
    )
    assert bench("--scenario", "offline", ok=False).exit_code == 143
    assert not list(Path().glob("*run*"))


@pytest.mark.usefixtures("one_fake_gpu")
def test_tensorrt_runs_under_load_and_the_page_shows_it(bench, run):
    assert " VALID\n" in bench("--backend", "tensorrt", "--scenario", "offline").stdout
    run("report", "run", "-o", "page.html")
    assert all(text in Path("page.html").read_text() for text in (">VALID<", "not an MLPerf result"))


@pytest.mark.parametrize(
    "words",
    [
        "--scenario server",
        "--max-latency 5",
        "--scenario offline --max-latency 5",
        "--scenario server --max-latency nan",
    ],
)
def test_a_server_and_its_latency_go_together(bench, words):
    result = bench(*words.split(), ok=False)
    assert result.exit_code == 2
    assert "--max-latency" in result.stderr.splitlines()[-1]
