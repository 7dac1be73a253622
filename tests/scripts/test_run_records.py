"""Runs keep apart what differs, and agree on what is the same."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from binfeed.runtime import compatibility
from binfeed.verdict.run_folder import read_run
from tests.support.models import write_classifier
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

QUICK = ("--device", "cpu", "--time-budget", 0)


@pytest.fixture(autouse=True)
def _set_and_model(_own_working_folder):
    write_arrays(Path("set"), np.ones((4, 3, 8, 8), np.float32), np.array([0, 1, 2, 500]), batch_size=4)
    write_classifier("m.onnx", classes=501)


def test_bench_and_score_hash_a_model_with_its_external_data(run):
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    run("bench", "set", "--model", "m.onnx", "-o", "benched", *QUICK)
    run("score", "benched/outputs/bs4.npy", "--batches", "set", "--model", "m.onnx", "-o", "scored")
    assert read_run(Path("benched")).run.model.sha256 == read_run(Path("scored")).run.model.sha256


def test_models_of_one_name_get_a_run_each(run):
    for folder in ("fp32", "int8"):
        Path(folder).mkdir()
        shutil.copy("m.onnx", folder)
    for folder in ("fp32", "int8", "fp32", "int8"):
        run("bench", "set", "--model", f"{folder}/m.onnx", *QUICK)
    models = [read_run(folder).run.model.name for folder in sorted(Path("out/runs").iterdir())]
    assert models == ["fp32/m.onnx", "int8/m.onnx"]


def test_a_batch_must_fit_the_container_s_memory(run, monkeypatch):
    monkeypatch.setattr(compatibility, "total_memory", lambda: 10_000)
    assert "10.0 kB of memory" in run("bench", "set", "--model", "m.onnx", *QUICK, ok=False).stderr


def test_a_model_narrower_than_the_labels_is_timed_without_accuracy(run):
    said = run("bench", "set", "--model", write_classifier("narrow.onnx", classes=384), "-o", "run", *QUICK)
    [result] = read_run(Path("run")).run.results
    assert (figure_of(result), result.throughput > 0) == (None, True)
    assert "scores only classes 0 to 383" in said.stderr


def test_no_advice_on_timing_where_none_was_asked_for(run):
    assert "--time-budget" not in run("bench", "set", "--model", "m.onnx", *QUICK).output
