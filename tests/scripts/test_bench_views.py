"""bench on video sets, with hand-built models of each layout."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from scipy.special import softmax

from binfeed.reports.run import caveats
from binfeed.runtime.models.onnx import RECIPE_KEY
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_graph
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

RANDOM = np.random.default_rng(0)
DATA = RANDOM.standard_normal((7, 3, 3, 2, 4, 4), dtype=np.float32)
WEIGHTS = RANDOM.standard_normal((96, 6), dtype=np.float32)
LOGITS = DATA.reshape(7, 3, 96) @ WEIGHTS
EXPECTED = {"prob": softmax(LOGITS, 2).mean(1), "score": LOGITS.mean(1)}
RECIPE = {
    "kind": "video",
    "name": "tiny",
    "average_clips": "prob",
    "mean": [123.675, 116.28, 103.53],
    "std": [58.395, 57.12, 57.375],
    "channel_order": "rgb",
}


def write_model(layout, batch="batch", recipe=None):
    rows = [-1, 96] if layout in ("flat", "single") else [-1, 3, 96]
    last = helper.make_node("Identity", ["views"], ["out"])
    if layout == "averaged":
        last = helper.make_node("ReduceMean", ["views", "axes"], ["out"], keepdims=0)
    return write_graph(
        "m.onnx",
        [
            helper.make_node("Reshape", ["input", "shape"], ["rows"]),
            helper.make_node("MatMul", ["rows", "weights"], ["views"]),
            last,
        ],
        inputs={"input": ("float32", [batch, *DATA.shape[2 if layout == "single" else 1 :]])},
        outputs={"out": ("float32", ["rows", 3, 6] if layout == "nested" else ["rows", 6])},
        weights={"shape": np.array(rows), "weights": WEIGHTS, "axes": np.array([1])},
        metadata={RECIPE_KEY: json.dumps(recipe)} if recipe else None,
    )


@pytest.fixture
def bench(run):
    def call(model, *flags, ok=True, **changes):
        if not Path("set").exists():
            labels = EXPECTED["prob"].argmax(1)
            write_arrays(Path("set"), DATA, labels, batch_size=2, recipe=RECIPE | changes)
        return run("bench", "set", "--model", model, "-o", "run", "--time-budget", 0, *flags, ok=ok)

    return call


def assert_outputs(expected):
    stored = read_run(Path("run"))
    assert len(stored.outputs) == len(stored.run.results)
    for row in stored.run.results:
        np.testing.assert_allclose(stored.outputs[row.batch_size], expected, atol=1e-4)
        assert (row.samples, figure_of(row)) == (7, np.mean(expected.argmax(1) == stored.labels))
    return stored.run


@pytest.mark.parametrize(
    ("layout", "batch", "method"),
    [
        ("flat", "batch", "prob"),
        ("flat", 4, "score"),
        ("nested", "batch", "score"),
        ("nested", 4, "prob"),
        ("single", "batch", "prob"),
        ("single", 4, "score"),
    ],
)
def test_views_are_averaged_as_the_config_says(bench, layout, batch, method):
    assert (EXPECTED["prob"].argmax(1) != EXPECTED["score"].argmax(1)).any()
    sizes = ["--batch-size", "1,5"] if batch == "batch" else []
    result = bench(write_model(layout, batch), *sizes, average_clips=method)
    assert f"of its 3 views (average_clips={method})" in result.stderr
    assert ("a batch size counts views" in result.stderr) == (layout == "single")
    row = assert_outputs(EXPECTED[method]).results[0]
    videos_a_call = row.batch_size / (3 if layout == "single" else 1)
    assert row.throughput == pytest.approx(videos_a_call * 1000 / row.latency_ms.mean)
    assert (figure_of(row, "mean_class_accuracy") == 1) == (method == "prob")
    assert "mean class" in result.stdout
    assert "mean class" in Path("run/report.md").read_text()


def test_a_model_that_averages_by_itself_is_left_alone(bench):
    assert "average_clips" not in bench(write_model("averaged")).stderr
    assert_outputs(EXPECTED["score"])


def test_without_a_method_the_model_s_is_used_or_one_is_asked_for(bench):
    assert "does not say how to average" in bench(write_model("flat"), ok=False, average_clips=None).stderr
    bench(write_model("flat", recipe=RECIPE | {"average_clips": "score"}))
    assert_outputs(EXPECTED["score"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": [114.75] * 3}, "normalisation: the set has mean 123.675,116.28,103.53"),
        ({"mean": None, "std": None}, "the model expects mean 0 and std 1"),
        ({"channel_order": "bgr"}, "the set has RGB, and the model expects BGR"),
    ],
)
def test_the_set_s_normalisation_is_held_against_the_model_s(bench, change, message):
    model = write_model("flat", recipe=RECIPE | change)
    assert message in bench(model, ok=False).stderr
    assert "Mismatch allowed" in bench(model, "--allow-mismatch").stdout


def test_scores_of_single_frames_follow_tsn_or_are_a_doubt(run):
    np.save("frames.npy", LOGITS)
    frames = DATA.reshape(7, 3, 3, 8, 4)
    write_arrays(Path("tsn"), frames, EXPECTED["score"].argmax(1), recipe=RECIPE | {"averages_frames": True})
    run("score", "frames.npy", "--batches", "tsn", "-o", "run")
    assert_outputs(EXPECTED["score"])
    write_arrays(Path("other"), frames, EXPECTED["prob"].argmax(1), recipe=RECIPE)
    command = ("score", "frames.npy", "--batches", "other", "-o", "run")
    assert "--accept frame-averaging" in run(*command, ok=False).stderr
    run(*command, "--accept", "frame-averaging")
    assert_outputs(EXPECTED["prob"])


def test_a_video_set_has_no_default_model(run):
    write_arrays(Path("set"), DATA, recipe=RECIPE)
    assert "made from the config tiny" in run("bench", "set", ok=False).stderr


@pytest.mark.parametrize("layout", ["flat", "nested", "single"])
def test_tensorrt_takes_the_same_path(gpu, bench, layout):
    bench(write_model(layout), "--backend", "tensorrt", "--no-tf32", "--batch-size", "1,4", *gpu.flags)
    assert assert_outputs(EXPECTED["prob"]).backend == "tensorrt"


def test_an_engine_keeps_the_recipe_and_its_padding_is_not_scored(gpu, run, bench):
    model = write_model("flat", recipe=RECIPE | {"mean": [114.75] * 3})
    run("build-engine", model, "-o", "m.engine", "--batch-size", 4, "--no-tf32")
    assert "normalisation: the set has" in bench("m.engine", *gpu.flags, ok=False).stderr
    bench("m.engine", "--allow-mismatch", "--batch-size", 4, *gpu.flags)
    assert_outputs(EXPECTED["prob"])


def test_generated_clips_are_not_called_photos(bench):
    bench(write_model("flat"))
    run = read_run(Path("run")).run
    demo = replace(run, batch_set=replace(run.batch_set, demo=True))
    assert caveats(demo) == ["Only a demonstration: these are a few generated clips."]


@pytest.mark.parametrize(("batch", "rows"), [("batch", 3), (2, 2)])
def test_under_load_a_query_is_a_whole_video(bench, batch, rows):
    bench(write_model("single", batch), "--scenario", "single-stream")
    [result] = read_run(Path("run")).run.results
    assert (result.batch_size, result.under_load.samples, result.under_load.valid) == (rows, 64, True)
