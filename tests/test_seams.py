"""A backend, a kind of model and a task each take one module and one line in a table."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import binfeed
from binfeed.commands.bench import BenchOptions, _bench
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends import BACKENDS
from binfeed.runtime.backends.session import Backend, BackendInfo, Session
from binfeed.runtime.models import kinds
from binfeed.runtime.models.model import Kind
from binfeed.runtime.models.torch_model import TorchModel
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks import TASKS
from binfeed.verdict.tasks.figures import FigureKind
from binfeed.verdict.tasks.task import Task
from tests.support.images import class_folders
from tests.support.models import classifier_logits, write_classifier
from tests.support.runs import figure_of
from tests.support.sets import write_arrays

DATA = np.random.default_rng(0).standard_normal((6, 3, 8, 8), np.float32)


@pytest.fixture
def batches():
    write_classifier("m.onnx")
    return write_arrays(Path("set"), DATA, classifier_logits(DATA).argmax(1), batch_size=4).path


def benched(batches, out, **options):
    options = BenchOptions(time_budget_s=0, device="cpu", **options)
    return read_run(_bench(batches, "m.onnx", options, Path(out), Path("out")).folder).run


def test_a_backend(batches, monkeypatch):
    from onnx.reference import ReferenceEvaluator

    class ReferenceSession(Session):
        def __init__(self, model):
            self.model_name, self.input = model.name, model.input
            self.info = BackendInfo("reference", "cpu", "", "float32", {})
            self._evaluator = ReferenceEvaluator(str(model.onnx_file().path))

        def run(self, inputs):
            return {"scores": self._evaluator.run(None, inputs)[0]}

    backend = Backend(
        name="reference",
        title="ONNX's reference evaluator",
        forms=frozenset({"onnx"}),
        options=frozenset(),
        precisions=(),
        probe=lambda device, options: None,
        open=lambda model, device, options, stack: ReferenceSession(model),
    )
    monkeypatch.setitem(sys.modules, "reference_backend", SimpleNamespace(BACKEND=backend))
    monkeypatch.setitem(BACKENDS, "reference", "reference_backend")
    run = benched(batches, "run", backend="reference")
    assert (run.backend, figure_of(run.results[0]), run.results[0].latency_ms.calls) == ("reference", 1, 5)


def test_a_kind_of_model(run, monkeypatch):
    import torch

    @dataclass(frozen=True, kw_only=True)
    class Linear(TorchModel):
        description = "a linear model"

        def build(self):
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))

    def find(name, options):
        recipe = ImageRecipe(name="small", size=(8, 8))
        known = {"sha256": "0", "untrained": False, "library": "torch"}
        return Linear(name=name, recipe=recipe, sample_shape=recipe.sample_shape, **known)

    monkeypatch.setattr(kinds, "KINDS", [Kind("a linear model", "linear".__eq__, find), *kinds.KINDS])
    photos = class_folders(Path("photos"), {"a": 2, "b": 2})
    run("bench", photos, "--model", "linear", "--backend", "torch", "--time-budget", 0, "-o", "run")
    assert read_run(Path("run")).outputs[16].shape == (4, 2)


class Counting(Task):
    """The model's one output counts the things in a picture, and a label is their true number."""

    name = "counting"
    figure_kinds = (FigureKind("closeness", "closeness of the count", unit="dB"),)
    max_drop = 0.5

    def reads(self, sample_output):
        return sample_output.shape == (1,)

    def decode(self, outputs, samples):
        return outputs[:, 0].astype(np.float64)

    def stats(self, counts, samples):
        return {"closeness": -20 * np.log10(np.abs(counts - [sample.target for sample in samples]))}


@pytest.mark.parametrize(("error", "verdict", "drop"), [(0.101, "PASS", 0.086), (0.2, "FAIL", 6.021)])
def test_a_task_reaches_the_verdict_the_json_and_the_page(monkeypatch, error, verdict, drop):
    monkeypatch.setitem(sys.modules, "counting", SimpleNamespace(TASK=Counting()))
    monkeypatch.setitem(TASKS, "counting", "counting")
    counts = np.arange(40)
    write_arrays(Path("set"), np.tile(np.float32(counts)[:, None, None, None], (1, 3, 8, 8)), counts)

    def counter(off_by):
        return lambda batch: batch[:, 0, 0, :1] + np.float32(off_by)

    result = binfeed.validate(
        "set", model=counter(error), reference=counter(0.1), task="counting", time_budget=0, out="out"
    )

    assert (result.verdict, result.drop) == (verdict, pytest.approx(drop, abs=1e-3))
    assert result.reference.figures == {"closeness": pytest.approx(20, abs=1e-3)}
    [row] = json.loads(Path("out/reference/report.json").read_text())["results"]
    assert (row["closeness"], row["top1"]) == (pytest.approx(20, abs=1e-3), None)
    [row] = json.loads(Path("out/comparison/comparison.json").read_text())["rows"]
    assert (row["closeness"]["verdict"], row["closeness"]["difference"]) == (verdict, -result.drop)
    for text in (str(result), Path("out/report.html").read_text()):
        assert "closeness of the count drop of more than 0.5 dB" in text
        assert ("20.00 dB" in text, "top-1" in text.lower()) == (True, False)
