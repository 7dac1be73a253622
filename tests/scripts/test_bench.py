"""bench with tiny ONNX models, whose right answers are known."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from binfeed.recipes.recipe import ImageRecipe
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders, save_picture
from tests.support.models import classifier_logits, write_classifier, write_graph
from tests.support.sets import Samples, write, write_arrays

RECIPE = ImageRecipe(name="tiny", size=(8, 8))
DATA = np.random.default_rng(1).standard_normal((10, 3, 8, 8), np.float32)
RANKED = np.argsort(-classifier_logits(DATA), axis=1)
LABELS = RANKED[np.arange(10), [0, 0, 9, 0, 4, 0, 5, 1, 0, 0]]  # top-1 is 60%, and top-5 80%


@pytest.fixture
def bench(run):
    """Benches `set` with `net.onnx` into `run`."""

    def call(*args, ok=True, source="set"):
        result = run("bench", source, "--model", "net.onnx", "-o", "run", "--time-budget", 0, *args, ok=ok)
        assert Path("run").exists() == ok
        return result

    return call


def make_set(data=DATA, labels=LABELS, recipe=RECIPE, **settings):
    return write_arrays(Path("set"), data, labels, recipe=recipe.to_json(), **settings)


def make_model(recipe=RECIPE, **options):
    write_classifier(Path("net.onnx"), recipe=recipe, **options)


def make_echo(*sample_shape):
    """A model whose output is its input."""
    tensor = ("float32", ["N", *sample_shape])
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    write_graph(Path("net.onnx"), nodes, inputs={"x": tensor}, outputs={"y": tensor})


def report():
    return json.loads(Path("run/report.json").read_text())


def scores():
    return [(row["batch_size"], row["samples"], row["top1"], row["top5"]) for row in report()["results"]]


@pytest.mark.parametrize("tail", ["pad", "short"])
def test_each_batch_size_scores_every_real_sample(bench, tail):
    batch_set = make_set(tail=tail)
    make_model()
    result = bench("--batch-size", "3,1,64,3")
    assert scores() == [(size, 10, 0.6, 0.8) for size in (3, 1, 64)]
    stored = read_run(Path("run"))
    assert (stored.sources, stored.run.batch_set.identity) == (batch_set.sources, batch_set.identity)
    for row in stored.run.results:
        np.testing.assert_allclose(stored.outputs[row.batch_size], classifier_logits(DATA), atol=1e-4)
        assert row.throughput == pytest.approx(row.batch_size * 1000 / row.latency_ms.mean)
        assert (row.latency_ms.calls, row.latency_ms.p90, row.latency_ms.p99) == (5, None, None)
    for expected in ("net.onnx", "onnxruntime on cpu", "60.00%  31.27% to 83.18%  80.00%", "run/report.md"):
        assert expected in result.stdout
    assert stored.run.notes == []


def test_the_defaults_and_the_recorded_command(run):
    make_set()
    make_model()
    run("bench", "set", "--model", "net.onnx", "--time-budget", 0)
    first = read_run(Path("out/runs/set-net.onnx")).run
    assert [row.batch_size for row in first.results] == [4]
    run(*shlex.split(first.command)[1:], "-o", "run")
    assert report()["command"] == first.command


def test_a_fixed_batch_model_gets_padding_and_refuses_other_sizes(bench):
    make_set()
    make_model(batch=3)
    assert "fixed batch size of 3, so it cannot run at 4" in bench("--batch-size", "3,4", ok=False).stderr
    bench()
    assert scores() == [(3, 10, 0.6, 0.8)]


@pytest.mark.parametrize(
    ("labels", "untrained", "reason"), [(None, False, "has no labels"), (LABELS, True, "is untrained")]
)
def test_no_accuracy_is_explained_everywhere(bench, labels, untrained, reason):
    make_set(labels=labels)
    make_model(untrained=untrained)
    assert reason in bench().stdout
    assert reason in Path("run/report.md").read_text()
    assert reason in report()["no_accuracy_reason"]
    assert (scores(), report()["model"]["untrained"]) == ([(4, 10, None, None)], untrained)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_outputs_that_are_not_finite_get_no_score(bench, value):
    data = np.eye(10, dtype=np.float32)
    data[9, 2] = value
    make_set(data)
    make_echo(10)
    assert "NaN or infinite outputs for 1 of 10 samples (9)" in bench(ok=False).stderr


def test_labels_beyond_the_outputs_give_no_accuracy(bench):
    make_set(labels=range(10))
    make_model(classes=9)
    said = bench()
    assert "from 0 to 9, and the model scores only classes 0 to 8" in said.stderr
    assert "No accuracy" in said.stdout


def test_a_map_is_timed_and_stored_but_not_scored(bench):
    make_set()
    make_echo(3, 8, 8)
    assert "not read as class scores" in bench().stdout
    assert scores() == [(4, 10, None, None)]
    assert read_run(Path("run")).outputs[4].shape == (10, 3, 8, 8)


def test_a_background_class_is_allowed_for(bench):
    make_set(np.eye(1001, dtype=np.float32)[[1, 8, 1000, 0]], [0, 7, 999, 0], class_names=("c",) * 1000)
    make_echo(1001)
    assert "background class" in bench().stderr
    assert (scores()[0][2], report()["label_offset"]) == (0.75, 1)
    assert report()["doubts"] == []


def test_other_classes_than_the_models_get_no_accuracy(bench):
    make_set(labels=LABELS % 3, class_names=("cat", "dog", "eel"))
    make_model(classes=1000)
    assert "The set has 3 classes (cat, dog, eel), and the model scores 1,000" in bench().stderr
    assert scores() == [(4, 10, None, None)]


def test_skipped_samples_and_demonstrations_are_declared(bench):
    write(Path("set"), producer=Samples(broken={"c1/4.jpg"}), on_error="skip", demo=True)
    make_model(sample_shape=(3, 4, 5), recipe=None)
    result = bench()
    for text in (result.output, Path("run/report.md").read_text()):
        for expected in ("9 samples, 1 skipped", "c1/4.jpg", "model-labelled", "net.onnx stores no recipe"):
            assert expected in text


@pytest.mark.parametrize(
    ("model", "takes"),
    [({"sample_shape": (8, 8, 3)}, "float32[N,8,8,3]"), ({"dtype": "uint8"}, "uint8[N,3,8,8]")],
)
def test_another_shape_or_type_is_always_refused(bench, model, takes):
    make_set()
    make_model(**model)
    message = bench("--allow-mismatch", ok=False).stderr
    assert f"the set has float32[N,3,8,8], and the model expects {takes}" in message


@pytest.mark.parametrize(
    ("change", "has", "expects"),
    [
        ({"channel_order": "bgr"}, "BGR", "RGB"),
        ({"mean": (0.5, 0.5, 0.5)}, "0.5,0.5,0.5", "0.485,0.456,0.406"),
        ({"std": (1, 1, 1)}, "--std 1,1,1", "0.229,0.224,0.225"),
        ({"scale": 1}, "--scale 1 ", "--scale 255 "),
    ],
)
def test_a_mismatch_needs_permission_and_is_recorded(bench, change, has, expects):
    make_set(recipe=replace(RECIPE, **change))
    make_model()
    refusal = bench(ok=False).stderr
    assert "--allow-mismatch" in refusal
    allowed = bench("--allow-mismatch").stdout
    for text in (refusal, allowed, report()["mismatches"][0], Path("run/report.md").read_text()):
        assert text.index(has) < text.index(expects)


def test_the_same_normalisation_in_other_units_fits_and_another_crop_is_noted(bench):
    units = {"scale": 1, "mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
    make_set(recipe=replace(RECIPE, **units, crop=1.0, interpolation="bilinear"))
    make_model()
    bench()
    (note,) = report()["notes"]
    assert "crop 1.0 (the model's: 0.875), interpolation bilinear (the model's: bicubic)" in note


def test_a_damaged_batch_gives_no_run(bench):
    make_set()
    make_model()
    last = Path("set/test_2.bin")
    last.write_bytes(last.read_bytes()[::-1])
    assert "test_2.bin is damaged" in bench(ok=False).stderr


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--batch-size", "0"], 2, "whole numbers"),
        (["--batch-size", "1,x"], 2, "whole numbers"),
        (["--batch-size", "65537"], 2, "whole numbers"),
        (["--time-budget", "nan"], 2, "Give 0 to"),
        (["--device", "cuda:99"], 1, "no device cuda:99"),
        (["--backend", "torch"], 2, "is an ONNX file"),
        (["-o", "net.onnx"], 1, "is not a folder"),
        (["-o", "net.onnx/run"], 1, "Cannot write net.onnx/run"),
        (["-o", "set/run"], 1, "inside set"),
    ],
)
def test_bad_options_are_refused(bench, args, code, message):
    make_set()
    make_model()
    result = bench(*args, ok=False)
    assert (result.exit_code, message in result.stderr) == (code, True)


def test_what_is_not_a_set_is_named(bench):
    make_model(recipe=None)
    assert "set does not exist" in bench(ok=False).stderr
    class_folders(Path("set"), {"a": 1})
    assert "net.onnx stores no recipe to make one with" in bench(ok=False).stderr
    Path("set/test_0.bin").touch()
    assert "copy that hidden folder" in bench(ok=False).stderr


def test_an_image_folder_is_preprocessed_again_only_when_it_changes(bench):
    class_folders(Path("my photos"), {"a": 2, "b": 1})
    make_model(classes=2)
    assert "Preprocessed my photos into out/batches/my_photos-tiny" in bench(source="my photos").stderr
    assert "Preprocessed" not in bench(source="my photos").stderr
    save_picture(Path("my photos/b/new.jpg"))
    bench(source="my photos")
    assert scores()[0][:2] == (16, 4)


def test_a_folder_that_cannot_work_is_refused_before_it_is_preprocessed(bench):
    class_folders(Path("set"), {"a": 1, "b": 1})
    make_model(dtype="float16")
    assert "the model expects float16[N,3,8,8]" in bench(ok=False).stderr
    make_model()
    assert "Give --work-dir a folder outside it" in bench("--work-dir", "set/out", ok=False).stderr
    assert not list(Path().rglob("*.bin"))


def test_a_broken_image_points_to_the_command_that_can_skip_it(bench):
    class_folders(Path("set"), {"a": 1, "b": 1})
    Path("set/b/broken.jpg").write_text("<html>")
    make_model()
    message = bench(ok=False).stderr
    assert "broken.jpg" in message
    assert "--on-error is an option of preprocess-images" in message
