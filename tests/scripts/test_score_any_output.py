"""score, on outputs that are not one vector of class scores, and on more tools' files."""

import json
from pathlib import Path

import numpy as np
import pytest

from binfeed.verdict.run_folder import outputs_name, read_run
from tests.scripts.test_score import SCORES, make_set, score, stored  # noqa: F401
from tests.support.outside import batch_outputs, trtexec_json, write_outputs
from tests.support.runs import figure_of

# ruff: noqa: F811

MAPS = np.random.default_rng(1).standard_normal((45, 3, 4, 5)).round(2).astype(np.float32)
BOXES = np.random.default_rng(2).integers(0, 99, (45, 6, 4)).astype(np.float32)


def all_stored(batch_size=4):
    outputs = read_run(Path("run")).run.outputs
    return {each.name: np.load(Path("run", outputs_name(batch_size, n))) for n, each in enumerate(outputs)}


def write_qualcomm(**outputs):
    for name, values in outputs.items():
        for number, (_, rows) in enumerate(batch_outputs("set", values, 0)):
            (path := Path(f"result/Result_{number}/{name}.raw")).parent.mkdir(parents=True, exist_ok=True)
            rows.tofile(path)


@pytest.mark.parametrize("labels", [None, np.arange(45) % 8])
@pytest.mark.parametrize("tail", ["pad", "short"])
@pytest.mark.parametrize("form", ["ais_bench npy", "trtexec json", "msame bin", "msame text"])
def test_a_map_keeps_its_shape(score, form, tail, labels):
    make_set(labels, tail=tail)
    write_outputs("result", "set", MAPS, form)
    score(*["--shape", "3,4,5"] * form.startswith("msame"))
    assert figure_of(stored(MAPS).results[0]) is None


def test_a_map_of_another_shape_among_them_is_refused(score):
    make_set()
    np.save(write_outputs("result", "set", MAPS, "npy plain") / "test_7.npy", MAPS[:4].swapaxes(1, 3))
    assert "test_7.npy  the shape [4, 5, 4, 3]" in score(ok=False)


def test_a_map_for_each_sample_needs_no_batch_axis(score):
    make_set()
    Path("result").mkdir()
    for number, values in enumerate(MAPS):
        np.save(f"result/{number}.npy", values)
    score()
    stored(MAPS)


def test_an_embedding_on_a_labelled_set(score):
    make_set()
    write_outputs("result", "set", MAPS.reshape(45, -1), "msame bin")
    assert "--shape" in score(ok=False)
    score("--dtype", "float32")
    stored(MAPS.reshape(45, -1))


@pytest.mark.parametrize("values", [SCORES.argmax(1), SCORES[:, :1]])
@pytest.mark.parametrize("form", ["npy plain", "msame bin"])
def test_one_value_a_sample_is_stored_as_it_is(score, form, values):
    make_set()
    write_outputs("result", "set", values, form)
    score(*["--dtype", values.dtype] * (form == "msame bin"))
    assert figure_of(stored(values.reshape(45, 1)).results[0]) == (0.8 if values.ndim == 1 else None)


def test_every_output_is_stored_with_the_class_scores_first(score):
    make_set(batch_size=45)
    Path("out.json").write_text(trtexec_json(boxes=BOXES, logits=SCORES))
    score(outputs="out.json")
    outputs = all_stored(45)
    assert list(outputs) == ["logits", "boxes"]
    assert np.array_equal(outputs["boxes"], BOXES)
    assert figure_of(read_run(Path("run")).run.results[0]) == 0.8


def test_qualcomm_s_folders_are_read_in_numeric_order(score):
    make_set()
    write_qualcomm(**{"net/logits:0": SCORES, "net/logits:0_native": -SCORES})
    Path("result/execution_metadata.yaml").write_text("version: 2\n")
    score()
    assert stored().backend == "qualcomm"


def test_each_output_has_its_own_type_shape_and_scale(score):
    make_set()
    write_qualcomm(boxes=BOXES, logits_native=np.rint(SCORES * 100 + 500).astype(np.uint16))
    flags = ["--shape", "boxes=6,4", "--dtype", "logits=uint16"]
    assert "is for integers" in score(*flags, "--dequantize", "0.01,500", ok=False)
    assert "none called logit." in score(*flags, "--dequantize", "logit=0.01,500", ok=False)
    Path("result/Result_3/boxes.raw").rename("moved")
    assert "test_3.bin  missing: it has no file of output boxes" in score(*flags, ok=False)
    Path("moved").rename("result/Result_3/boxes.raw")
    assert "pass --dequantize" in score(*flags)
    score(*flags, "--dequantize", "logits=0.01,500")
    outputs = all_stored()
    np.testing.assert_allclose(outputs["logits"], SCORES, atol=1e-6)
    assert np.array_equal(outputs["boxes"], BOXES)


@pytest.mark.parametrize(
    "flags",
    [("--dequantize", "0,1"), ("--dequantize", "1"), ("--shape", "0"), ("--dtype", "f4"), ("--shape", "y=8")],
)
def test_a_wrong_description_is_wrong_usage(score, flags):
    make_set()
    for stem, rows in batch_outputs("set", SCORES):
        rows.tofile(f"{stem}.bin")
    assert "Usage:" in score(*flags, outputs=".", ok=False)


@pytest.mark.parametrize(("copy_ms", "timed_by"), [(0.5, "tool"), (0, "tool, compute only")])
def test_trtexec_s_traces_are_pooled(score, copy_ms, timed_by):
    make_set()
    write_outputs("result", "set", SCORES, "trtexec json")
    latency = 2 + 2 * copy_ms
    calls = [
        {"startH2dMs": start, "endD2hMs": start + latency, "computeMs": 2, "latencyMs": latency}
        for start in (200, 202, 204)
    ]
    for name in ("test_0.times.json", "test_1.times.json"):
        Path("result", name).write_text(json.dumps(calls))
    assert "Ignored" not in score()
    run = stored()
    (row,) = run.results
    assert (run.timed_by, row.latency_ms.p50, row.latency_ms.calls) == (timed_by, latency, 6)
    assert row.throughput == pytest.approx(1000 * 12 / (4 + latency))
    Path("result/test_1.times.json").write_text("[]")
    assert "no timings" in score()


def test_ais_bench_s_overlapping_calls_count_once_for_throughput(score):
    make_set()
    folder = write_outputs("result", "set", SCORES, "ais_bench bin")
    summary = {"npu_compute_time_list": [[11, 13], [10, 12], [20, 22], [20.5, 21]], "throughput": 3200}
    Path(f"{folder}_summary.json").write_text(json.dumps(summary))
    assert "Warning" not in score()
    (row,) = stored().results
    assert (row.batch_size, row.throughput, row.latency_ms.max) == (4, 3200, 2)


def test_outputs_that_would_not_fit_are_refused_before_they_are_copied(score, monkeypatch):
    make_set()
    write_outputs("result", "set", MAPS, "npy plain")
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": MAPS.nbytes - 1}))
    monkeypatch.setattr("binfeed.commands.recorder.NpyWriter", None)
    assert "Give -o a folder on another disk" in score(ok=False)
    assert not Path("run").exists()
