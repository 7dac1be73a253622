"""--limit and --per-class, through the commands."""

import json
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.data.images.producer import ImageProducer
from binfeed.recipes.recipe import ImageRecipe
from tests.support.cifar import cifar10_files, write_pickles
from tests.support.images import class_folders, save_picture
from tests.support.models import write_classifier


@pytest.fixture
def preprocess(run):
    class_folders(Path("pets"), {"cat": 6, "dog": 4, "eel": 2})

    def call(*words, source="pets", out="set", ok=True):
        return run("preprocess-images", source, "-o", out, "--recipe", "resnet18", *words, ok=ok)

    return call


def manifest(folder="set"):
    return json.loads(Path(folder, ".binfeed/manifest.json").read_text())


@pytest.mark.parametrize(("words", "count"), [("--limit 2", 2), ("--per-class 2 --seed 5", 6)])
@pytest.mark.parametrize("file_format", ["bin", "ck"])
def test_a_subset_has_the_full_sets_rows_order_and_numbering(preprocess, words, count, file_format):
    preprocess("--format", file_format, out="full")
    result = preprocess("--format", file_format, *words.split())
    full, part = open_batches("full"), open_batches("set")
    rows = [full.sources.index(source) for source in part.sources]
    assert (len(rows), rows, part.class_names) == (count, sorted(rows), full.class_names)
    assert part.labels.tolist() == full.labels[rows].tolist()
    assert all(np.array_equal(batch.data, full[row].data) for batch, row in zip(part, rows, strict=True))
    assert f"subset of the dataset's 12 samples ({words}" in result.stdout
    assert "subset" not in manifest("full")


def test_a_rerun_compares_the_selection(preprocess):
    preprocess("--limit", 4)
    assert manifest()["subset"] == {"limit": 4, "per_class": None, "seed": 0, "chosen_from": 12}
    assert "up to date" in preprocess("--limit", 4).stdout
    assert "(--limit 4 --seed 1)" in preprocess("--limit", 4, "--seed", 1, ok=False).stderr
    assert "now the whole dataset" in preprocess(ok=False).stderr


def test_short_classes_and_odd_limits_are_said(preprocess):
    assert "in 2 classes: dog (4), eel (2)" in preprocess("--per-class", 5).stderr
    assert "reaches 2 of the 3 classes" in preprocess("--limit", 2, "--overwrite").stderr
    assert "is the whole dataset" in preprocess("--limit", 99, "--overwrite").stderr
    assert "subset" not in manifest()
    assert preprocess("--seed", 1, ok=False).exit_code == 2


def test_unlabelled_images_take_a_limit_only(preprocess):
    for number in range(3):
        save_picture(Path(f"flat/{number}.jpg"), seed=number)
    assert "needs labels" in preprocess("--per-class", 1, source="flat", ok=False).stderr
    preprocess("--limit", 2, source="flat")
    assert open_batches("set").sample_count == 2


def test_a_broken_sample_leaves_a_gap_and_an_excluded_one_is_replaced(preprocess, monkeypatch):
    preprocess("--limit", 4, out="first")
    chosen = open_batches("first").sources
    Path("pets", chosen[0]).write_text("no image")
    checked, check = [], ImageProducer.check
    monkeypatch.setattr(ImageProducer, "check", lambda self, r: checked.append(r.source) or check(self, r))
    preprocess("--limit", 4, "--on-error", "skip")
    assert (open_batches("set").sources, sorted(checked)) == (chosen[1:], sorted(chosen))
    Path("bad.txt").write_text(chosen[0])
    preprocess("--limit", 4, "--exclude", "bad.txt", "--overwrite")
    assert (open_batches("set").sample_count, list(open_batches("set").skipped)) == (4, [chosen[0]])


def test_a_lists_missing_files_take_no_place(preprocess):
    Path("list.txt").write_text("cat/cat_0.jpg 0\ncat/gone.jpg 0\ncat/cat_1.jpg 0\ndog/dog_0.jpg 7\n")
    words = ["--labels", "list.txt", "--limit", 2]
    assert "gone.jpg" in preprocess(*words, ok=False).stderr
    preprocess(*words, "--on-error", "skip")
    batches = open_batches("set")
    assert (batches.labels.tolist(), list(batches.skipped)) == ([0, 7], ["cat/gone.jpg"])


def test_bench_says_that_it_measured_a_subset(run, preprocess):
    write_classifier(Path("net.onnx"), recipe=ImageRecipe(name="tiny", size=(8, 8)))
    words = ["--model", "net.onnx", "--time-budget", 0]
    run("bench", "pets", "--limit", 5, *words)
    [folder] = Path("out/runs").iterdir()
    report = json.loads((folder / "report.json").read_text())
    assert (folder.name, report["results"][0]["samples"]) == ("pets-limit5-seed0-net.onnx", 5)
    assert "--limit" in shlex.split(report["command"])
    assert "subset" in (folder / "report.md").read_text()

    [made] = Path("out/batches").iterdir()
    run("bench", made, *words, "-o", "run")
    assert "subset of the dataset's 12 samples" in Path("run/report.md").read_text()
    assert "--limit is for a folder" in run("bench", made, "--limit", 2, *words, ok=False).stderr


def test_cifar_rows_are_chosen_by_class(run):
    write_pickles(Path("cifar"), cifar10_files())
    command = ["preprocess-images", "cifar", "--recipe", "cifar10", "--batch-size", 100]
    run(*command, "-o", "full")
    run(*command, "-o", "set", "--per-class", 1)
    full, part = open_batches("full"), open_batches("set")
    assert sorted(part.labels) == sorted(set(full.labels))
    assert np.array_equal(part[0].data, full[0].data[list(map(full.sources.index, part.sources))])


@pytest.mark.skipif(not find_spec("mmaction"), reason="mmaction2 has no wheels for this machine")
def test_chosen_videos_have_the_full_sets_bytes(run):
    run("sample-videos", "-o", "clips")
    command = ["preprocess-video", "--config", "clips/tsn.py", "--data-root", "clips", "--bts", 1]
    run(*command, "--ann-file", "clips/list.txt", "-o", "full")
    run(*command, "--ann-file", "clips/list.txt", "-o", "set", "--limit", 2)
    full, part = open_batches("full"), open_batches("set")
    assert len(part) == 2 < len(full)
    assert all(np.array_equal(one.data, full[full.sources.index(one.sources[0])].data) for one in part)


def test_an_mmpretrain_configs_list(run):
    class_folders(Path("data/imagenet/val"), {"a": 3})
    Path("data/imagenet/list.txt").write_text("a/a_0.jpg 900\na/a_1.jpg 900\na/a_2.jpg 5\n")
    options = [
        f"val_dataloader.dataset.{each}" for each in ("split=", "ann_file=list.txt", "data_prefix=val")
    ]
    run(
        "preprocess-images",
        "--config",
        "resnet18_8xb32_in1k",
        "--cfg-options",
        *options,
        "-o",
        "set",
        "--limit",
        2,
    )
    assert open_batches("set").labels.tolist() == [900, 5]
