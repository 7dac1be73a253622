"""bench with real timm models."""

from pathlib import Path

import numpy as np
import pytest

from binfeed.commands.compare import compare_runs
from binfeed.recipes.catalog import BUILT_IN
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.run_folder import read_run
from tests.support.resnet18 import MODEL
from tests.support.runs import figure_of
from tests.support.sets import write_arrays


@pytest.fixture(scope="module")
def timm_alone(photos):
    """Each photo's scores and label, from timm and torch with nothing of binfeed's."""
    import timm
    import torch

    model = timm.create_model(MODEL, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    indices = {wnid: index for index, wnid in enumerate(timm.data.ImageNetInfo().label_names())}
    dataset = timm.data.ImageDataset(
        str(photos), class_map=indices, transform=transform, input_img_mode="RGB"
    )
    with torch.inference_mode():
        batches = [(model(images), labels) for images, labels in torch.utils.data.DataLoader(dataset, 20)]
    return [torch.cat(parts).numpy() for parts in zip(*batches, strict=True)]


def assert_scores_as(timm_alone, folder, backend):
    scores, labels = timm_alone
    stored = read_run(folder)
    assert (stored.run.backend, stored.run.device) == (backend, "cpu")
    assert np.array_equal(stored.labels, labels)
    (row,) = stored.run.results
    assert np.array_equal(stored.outputs[row.batch_size].argmax(axis=1), scores.argmax(axis=1))
    hits = np.argsort(-scores)[:, :5] == labels[:, None]
    assert (figure_of(row), figure_of(row, "top5")) == (hits[:, 0].mean(), hits.any(axis=1).mean())
    assert figure_of(row) > 0.5


def test_real_photos_score_on_onnx_runtime_as_with_timm_alone(resnet18, timm_alone):
    assert_scores_as(timm_alone, resnet18.run, "onnxruntime")


def test_a_folder_scores_on_torch_as_with_timm_alone_and_as_a_set_does(run, photos, resnet18, timm_alone):
    options = ["--backend", "torch", "--device", "cpu", "--batch-size", 7, "--time-budget", 0]
    assert "torch on cpu" in run("bench", photos, "--model", MODEL, *options, "-o", "run").stdout
    assert_scores_as(timm_alone, Path("run"), "torch")
    (row,) = compare_runs(Path("run"), resnet18.run, Gates(max_drop=2)).rows
    assert (row.reference_batch_size, row.batch_size, row.changed, row.figure.verdict) == (7, 16, 0, "PASS")
    assert row.outputs.largest < 1e-3


@pytest.fixture
def offline(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "no weights"))


def one_sample(recipe, side=224):
    write_arrays(Path("set"), np.ones((1, 3, side, side), np.float32), [0], batch_size=1, recipe=recipe)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("recipe", "model"), [(BUILT_IN["resnet18"].to_json(), MODEL), ({"kind": "other"}, "resnet50.a1_in1k")]
)
def test_a_default_model_without_weights_is_timed_untrained(run, recipe, model):
    one_sample(recipe)
    result = run("bench", "set", "--backend", "torch", "--time-budget", 0)
    assert "--checkpoint" in result.stderr
    assert f"{model} (untrained)" in result.stdout
    stored = read_run(Path(f"out/runs/set-{model}-untrained-torch")).run
    assert (stored.model.untrained, figure_of(stored.results[0])) == (True, None)
    assert "--untrained" in stored.command


@pytest.mark.usefixtures("offline")
def test_a_named_model_without_weights_is_an_error(run):
    one_sample(BUILT_IN["resnet18"].to_json())
    assert "can't be downloaded" in run("bench", "set", "--model", MODEL, ok=False).stderr
    assert not Path("out").exists()


def test_a_misfit_or_an_unwritable_run_is_refused_before_any_export(run, tmp_path):
    def refusal(*args):
        env = {"BINFEED_CACHE": str(tmp_path / "cache")}
        return run("bench", "set", "--model", MODEL, "--untrained", *args, ok=False, env=env).stderr

    one_sample(BUILT_IN["resnet18"].to_json(), side=32)
    assert "float32[N,3,32,32], and the model expects float32[N,3,224,224]" in refusal()
    Path("set").rename("small")
    one_sample(BUILT_IN["resnet18"].to_json())
    assert "Cannot write" in refusal("-o", "small/test_0.bin/run")
    assert not list(tmp_path.rglob("*.onnx"))
