"""Classifiers as ONNX files are found, and outputs that are no class scores."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from binfeed.commands import recorder
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_graph
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

DATA = np.float32([[3, 1, 0], [0, 2, 0], [2, 0, 1], [1, 4, 0], [0, 5, 9]])
LABELS = np.array([0, 1, 0, 1, 0])  # the last is predicted wrongly
WEIGHTS = {
    "two": np.eye(3, 2, dtype=np.float32),
    "one": np.float32([[-1], [1], [0]]),
    "row": np.array([1, 3]),
}
LOGITS = make_node("MatMul", ["x", "two"], ["z"])


@pytest.fixture
def bench(run):
    write_arrays(Path("set"), DATA, LABELS, batch_size=2, class_names=("a", "b"))

    def benched(nodes, outputs, *flags, batch="n", ok=True):
        write_graph("m.onnx", nodes, inputs={"x": ("float32", [batch, 3])}, outputs=outputs, weights=WEIGHTS)
        return run("bench", "set", "--model", "m.onnx", "--time-budget", 0, "-o", "run", *flags, ok=ok)

    return benched


FORMS = {
    "the class's number": ([LOGITS, make_node("ArgMax", ["z"], ["y"], axis=1, keepdims=0)], "int64", ["n"]),
    "the logit of class 1": (
        [make_node("MatMul", ["x", "one"], ["z"]), make_node("Softsign", ["z"], ["y"])],
        "float32",
        ["n", 1],
    ),
    "the probability of class 1": (
        [make_node("MatMul", ["x", "one"], ["z"]), make_node("Sigmoid", ["z"], ["y"])],
        "float32",
        ["n", 1],
    ),
}


@pytest.mark.parametrize("meaning", FORMS)
def test_one_value_a_sample_is_scored_and_pairs_with_class_scores(run, bench, meaning):
    nodes, *output = FORMS[meaning]
    assert f"is read as {meaning}" in bench(nodes, {"y": output}).stderr
    [result] = read_run(Path("run")).run.results
    assert (figure_of(result), figure_of(result, "top5")) == (0.8, None)
    np.save("logits.npy", DATA[:, :2])
    run("score", "logits.npy", "--batches", "set", "-o", "reference")
    assert (
        "100.00% of the predictions agree" in run("compare", "reference", "run", "--min-agreement", 50).stdout
    )


def test_a_quantised_score_is_not_taken_for_a_class_s_number(bench):
    nodes = [make_node("ReduceMax", ["x"], ["all"]), make_node("MatMul", ["x", "one"], ["z"])]
    nodes += [
        make_node("Mul", ["z", "all"], ["wide"]),
        make_node("Cast", ["wide"], ["y"], to=onnx.TensorProto.INT8),
    ]
    assert "no number of the set's 2 classes" in bench(nodes, {"y": ("int8", ["n", 1])}, ok=False).stderr


@pytest.mark.parametrize("batch", [1, "n"])
def test_an_output_whose_batch_axis_is_squeezed(bench, batch):
    bench([LOGITS, make_node("Squeeze", ["z"], ["y"])], {"y": ("float32", None)}, batch=batch)
    assert figure_of(read_run(Path("run")).run.results[0]) == 0.8


def test_an_open_batch_axis_that_only_works_at_one(bench):
    nodes = [make_node("Reshape", ["x", "row"], ["r"]), make_node("MatMul", ["r", "two"], ["y"])]
    assert "Pass --batch-size 1" in bench(nodes, {"y": ("float32", ["n", 2])}, ok=False).stderr
    bench(nodes, {"y": ("float32", ["n", 2])}, "--batch-size", 1)
    assert figure_of(read_run(Path("run")).run.results[0]) == 0.8


def test_features_before_the_logits_are_stored_and_the_logits_scored(bench):
    outputs = {"features": ("float32", ["n", 3]), "z": ("float32", ["n", 2])}
    bench([make_node("Identity", ["x"], ["features"]), LOGITS], outputs, "--batch-size", "2,5")
    stored = read_run(Path("run"))
    assert [(each.name, each.metric) for each in stored.run.outputs] == [
        ("z", "classification"),
        ("features", "tensor"),
    ]
    assert figure_of(stored.run.results[0]) == 0.8
    assert all(np.array_equal(features, DATA) for _, features in stored.every_output.values())


def test_an_opset_too_old_to_run_is_named(run, bench):
    bench([make_node("Relu", ["x"], ["y"])], {"y": ("float32", ["n", 3])})
    model = onnx.load("m.onnx")
    model.opset_import[0].version = 4
    onnx.save(model, "m.onnx")
    assert "It is in opset 4" in run("bench", "set", "--model", "m.onnx", ok=False).stderr


def test_a_run_that_would_not_fit_is_refused_before_its_first_pass(bench, monkeypatch):
    room = type("Usage", (), {"free": 2 * DATA.nbytes - 1})
    monkeypatch.setattr(recorder.shutil, "disk_usage", lambda path: room)
    monkeypatch.setattr(recorder, "NpyWriter", None)
    said = bench(
        [make_node("Relu", ["x"], ["y"])], {"y": ("float32", ["n", 3])}, "--batch-size", "1,2", ok=False
    )
    assert "outputs take 120 bytes" in said.stderr
