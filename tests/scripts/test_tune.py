"""tune, on the real CPU backends. A clock stands in for their speeds, so that the order is known."""

import json
import shlex
from pathlib import Path

import pytest

import binfeed
from binfeed.commands.sides import Sides
from binfeed.runtime.backends.openvino import OpenVinoSession
from binfeed.runtime.backends.timing import Speed, summarise
from binfeed.runtime.session_runner import SessionRunner
from binfeed.verdict.run_folder import read_run
from tests.support.guessers import write_guesser, write_samples

SPEEDS = {"openvino": 300, "onnxruntime": 100}


@pytest.fixture(autouse=True)
def timed(monkeypatch):
    write_samples("set", 1000)
    write_guesser("model.onnx")
    seen = []

    def speed(runner):
        size, is_int8 = runner.batch_sizes[0], "int8" in runner.info.precision
        seen.append((runner.info.name, size))
        return Speed(SPEEDS.get(runner.info.name, 500) + size + 1000 * is_int8, summarise([size / 1000] * 5))

    monkeypatch.setattr(SessionRunner, "speed_alone", speed)
    return seen


def tune(model="model.onnx", **options):
    return binfeed.tune(
        "set", model, **{"time_budget": 0, "batch_size": (8, 32), "precision": "fp32"} | options
    )


def verdicts(result):
    return {each.name: each.verdict for each in result.candidates}


def ruin_openvino(monkeypatch, error=None):
    run = OpenVinoSession.run

    def broken(*given):
        if error:
            raise error
        return {name: -each for name, each in run(*given).items()}

    monkeypatch.setattr(OpenVinoSession, "run", broken)


def test_the_fastest_that_passes_wins_and_its_command_runs(run):
    result = run("tune", "set", "--model", "model.onnx", "--time-budget", 0, "--precision", "fp32", "--json")
    found = json.loads(result.stdout)
    assert [(each["backend"], each["batch_size"], each["verdict"]) for each in found["candidates"]] == [
        ("openvino", 32, "PASS"),
        *[("openvino", size, None) for size in (8, 1)],
        *[("onnxruntime", size, None) for size in (32, 8, 1)],
    ]
    assert found["winner"] == found["candidates"][0]
    assert (found["winner"]["model"], found["winner"]["precision"]) == ("model.onnx", "float32")
    run(*shlex.split(found["winner"]["command"])[1:], "-o", "again")
    again = read_run(Path("again")).run
    assert (again.backend, again.results[0].batch_size) == ("openvino", 32)
    assert (
        "the winner is openvino float32 on cpu at batch size 32" in Path("out/tune/report.html").read_text()
    )


def test_a_faster_candidate_that_fails_is_passed_over(monkeypatch):
    ruin_openvino(monkeypatch)
    assert list(verdicts(tune()).values()) == ["FAIL", "FAIL", "PASS", None]
    assert tune(backend="openvino").exit_code == 1
    assert not list(Path("out/tune/candidates").glob("onnxruntime*/**/comparison.json"))


def test_one_that_cannot_run_is_listed_with_its_cause(monkeypatch):
    ruin_openvino(monkeypatch, binfeed.BinfeedError("no such kernel"))
    result = tune()
    assert result.winner.backend == "onnxruntime"
    assert "openvino float32 on cpu at batch size 8: no such kernel" in str(result)


def test_the_candidates_share_one_risk():
    alone, four = tune(max_drop=0.5, backend="openvino", batch_size=8), tune(max_drop=0.5)
    assert (alone.exit_code, four.exit_code, four.winner) == (0, 3, None)
    z = 2.498  # for a quarter of 2.5%
    assert four.candidates[0].interval[0] == pytest.approx(-100 * z**2 / (1000 + z**2), rel=1e-3)
    assert four.candidates[0].samples_to_pass == 1242
    assert "About 1,242 samples might clear it" in str(four)


def test_a_bound_on_latency_leaves_slow_batches_unjudged():
    result = tune(max_latency=20)
    assert (result.winner.name, verdicts(result)["openvino-fp32-bs32"]) == ("openvino-fp32-bs8", None)


def test_int8_is_quantised_into_the_folder_and_can_stop_early():
    write_samples("typical", 40, seed=1)
    result = tune(calibration="typical", precision="fp32,int8", max_drop=5, stop_early=True)
    assert "int8" in result.winner.precision
    assert Path(result.winner.model).match("out/tune/models/model-int8-cpu-*.onnx")
    assert "It stopped early" in str(result)


def test_an_interrupted_search_resumes_unless_an_input_has_changed(monkeypatch, timed):
    ruin_openvino(monkeypatch)
    judge, judged = Sides.judge, []

    def interrupted(sides, *given):
        judged.append(sides.options.out.name)
        if len(judged) in (2, 6):
            raise KeyboardInterrupt
        return judge(sides, *given)

    monkeypatch.setattr(Sides, "judge", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert not Path("out/tune/report.html").exists()
    assert list(verdicts(tune()).values()) == ["FAIL", "FAIL", "PASS", None]
    assert (len(timed), judged[1:]) == (
        4,
        ["openvino-fp32-bs8", "openvino-fp32-bs8", "onnxruntime-fp32-bs32"],
    )
    with pytest.raises(KeyboardInterrupt):
        tune()
    write_guesser("model.onnx", 0.01)
    tune()
    assert len(timed) == 12


def test_refusals():
    with pytest.raises(binfeed.BinfeedError, match="needs `calibration`"):
        tune(precision="int8")
    with pytest.raises(binfeed.BinfeedError, match="'cuda' is not one of"):
        tune(backend="openvino,cuda")
    with pytest.raises(binfeed.BinfeedError, match="`dla_core` applies to none"):
        tune(backend="openvino", dla_core=1)
    with pytest.raises(binfeed.BinfeedError, match="so no INT8 candidate could pass"):
        tune(calibration="set", precision="int8")
    Path("out/tune").mkdir(parents=True, exist_ok=True)
    Path("out/tune/tune.json").write_text("{}")
    with pytest.raises(binfeed.BinfeedError, match="a record of tune's"):
        tune()
    assert Path("out/tune/tune.json").read_text() == "{}"


@pytest.mark.parametrize("backend", SPEEDS)
def test_threads_are_used_and_recorded(backend):
    run = read_run(binfeed.bench("set", "model.onnx", backend=backend, threads=1, time_budget=0).folder).run
    assert run.device_name.endswith(" 1 thread")
    assert "--threads 1" in run.command


def test_the_winning_engine_is_kept_in_the_folder(one_fake_gpu, run):
    result = tune(precision="fp32,fp16", backend="tensorrt", batch_size=8)
    assert {each.name for each in result.candidates} == {"tensorrt-fp32-bs8", "tensorrt-fp16-bs8"}
    [engine] = Path("out/tune/models").glob("*.engine")
    assert f"Its engine: {engine}" in str(result)
    assert binfeed.bench("set", engine, batch_size=8, time_budget=0).top1 == 1
