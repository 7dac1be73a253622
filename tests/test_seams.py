"""A backend, a kind of model and a task each take one module and one line in a table."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from binfeed.backends import BACKENDS
from binfeed.backends.session import Backend, BackendInfo, Session
from binfeed.evaluate.metrics import table
from binfeed.evaluate.metrics.metric import Change, Findings, Metric, Scorer
from binfeed.evaluate.run_folder import read_run
from binfeed.models import kinds
from binfeed.models.model import Kind
from binfeed.models.torch_model import TorchModel
from binfeed.recipes.recipe import ImageRecipe
from binfeed.tasks.bench import BenchOptions, bench
from binfeed.tasks.compare import compare
from tests.support.images import class_folders
from tests.support.models import classifier_logits, write_classifier
from tests.support.sets import write_arrays

DATA = np.random.default_rng(0).standard_normal((6, 3, 8, 8), np.float32)


@pytest.fixture
def batches():
    write_classifier("m.onnx")
    return write_arrays(Path("set"), DATA, classifier_logits(DATA).argmax(1), batch_size=4).path


def benched(batches, out, **options):
    options = BenchOptions(time_budget_s=0, device="cpu", **options)
    return bench(batches, "m.onnx", options, out=Path(out), work_dir=Path("out")).run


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
        open=lambda model, device, options: nullcontext(ReferenceSession(model)),
    )
    monkeypatch.setitem(sys.modules, "reference_backend", SimpleNamespace(BACKEND=backend))
    monkeypatch.setitem(BACKENDS, "reference", "reference_backend")
    run = benched(batches, "run", backend="reference")
    assert (run.backend, run.results[0].top1, run.results[0].latency_ms.calls) == ("reference", 1, 5)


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


def test_a_task(batches, monkeypatch):
    class SignScorer(Scorer):
        def with_figures(self, result, outputs, distinct):
            return replace(result, top1=float((outputs[:, 0] > 0).mean()))

    def every_sample_changes(pair):
        return Findings(changes=[Change(source, None, 0, 1) for source in pair.sources])

    metric = Metric(
        name="sign",
        reads=lambda output: True,
        scorer=lambda output, scoring: SignScorer(scoring),
        compare=every_sample_changes,
        default_gate=lambda is_labelled: {},
    )
    monkeypatch.setattr(table, "METRICS", [metric, *table.METRICS])
    run = benched(batches, "run", task="sign")
    assert (run.outputs[0].metric, run.results[0].top1) == (
        "sign",
        (classifier_logits(DATA)[:, 0] > 0).mean(),
    )
    comparison = compare(Path("run"), Path("run"))
    assert (comparison.rows[0].changed, comparison.task) == (6, "sign")
