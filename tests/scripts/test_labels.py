"""--labels, --class-map, --label-offset and --exclude, through the commands."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.batches.class_names import imagenet_wnids
from binfeed.recipes.recipe import ImageRecipe
from tests.support.images import save_picture
from tests.support.models import classifier_logits, write_classifier

NAMES = ["c.jpg", "a b.jpg", "d.jpg"]


@pytest.fixture(autouse=True)
def _images(_own_working_folder):
    for seed, name in enumerate(NAMES):
        save_picture(Path("my val", name), seed=seed)


def write_list(names, labels):
    Path("my list.txt").write_text("".join(f"{n} {label}\n" for n, label in zip(names, labels, strict=True)))
    return "--labels", "my list.txt"


def preprocess(run, *flags, ok=True):
    return run("preprocess-images", "my val", "-o", "set", "--size", 8, *flags, ok=ok)


def stored():
    batch_set = open_batches("set")
    manifest = json.loads(Path("set/.binfeed/manifest.json").read_text())
    skipped = {sample["source"]: sample["kind"] for sample in manifest["skipped"]}
    return list(zip(batch_set.sources, batch_set.labels.tolist(), strict=True)), skipped


def test_volo_takes_a_list_and_counts_what_it_does_not_name(run):
    flags = write_list(NAMES[:2], [65, 0])
    result = run("preprocess-volo", "--src", "my val", "--des", "set", "--batchsize", 2, *flags)
    assert "Ignored: 1 unlisted image" in result.stdout
    assert Path("volo_val_bs2.txt").read_text() == "test_0.bin 65 0 \n"


def test_a_missing_file_stops_the_run_or_is_skipped_and_recorded(run):
    flags = write_list(["c.jpg", "gone.jpg", "d.jpg"], [3, 4, 0])
    assert "gone.jpg  line 2: missing" in preprocess(run, *flags, ok=False).stderr
    assert not Path("set").exists()
    preprocess(run, *flags, "--on-error", "skip")
    assert stored() == ([("c.jpg", 3), ("d.jpg", 0)], {"gone.jpg": "missing"})
    assert "up to date" in preprocess(run, *flags, "--on-error", "skip").stdout


def test_a_wrong_label_is_not_skipped_but_can_be_excluded(run):
    flags = write_list([*NAMES, "gone.jpg"], [3, -1, 0, 4])
    assert "line 2: label -1" in preprocess(run, *flags, "--on-error", "skip", ok=False).stderr
    assert "writes no file" in preprocess(run, *flags, "--exclude", "broken.log", ok=False).stderr
    Path("broken.log").write_text("my val/a b.jpg\n/mnt/data/gone.jpg\nother.jpg\n")
    result = preprocess(run, *flags, "--exclude", "broken.log", "--accept", "other-exclusions")
    assert stored() == ([("c.jpg", 3), ("d.jpg", 0)], {"a b.jpg": "excluded", "gone.jpg": "excluded"})
    assert "no image has that name: other.jpg" in result.stderr


@pytest.mark.parametrize(
    ("width", "form", "offset"),
    [(1000, "from 0", 0), (1000, "from 1", -1), (1001, "from 0", 0), (1001, "from 0", 1), (1001, "ids", 1)],
)
def test_bench_shifts_labels_once_and_its_command_repeats_the_run(run, width, form, offset):
    recipe = ImageRecipe(name="tiny", size=(8, 8))
    write_classifier(Path("net.onnx"), recipe=recipe, classes=width)
    bench = ["bench", "my val", "--model", "net.onnx", "--time-budget", 0]
    run(*bench, *write_list(NAMES, [0, 0, 0]), "-o", "first")
    [made] = Path("out/batches").iterdir()
    data = np.fromfile(made / "test_0.bin", np.float32).reshape(-1, 3, 8, 8)[:3]
    classes = classifier_logits(data, width).argmax(axis=1) - (width - 1000)
    written = {"from 0": classes, "from 1": classes + 1, "ids": [imagenet_wnids()[n] for n in classes]}[form]
    run(*bench, *write_list(NAMES, written), "--label-offset", offset, "-o", "run")
    report = json.loads(Path("run/report.json").read_text())
    assert report["results"][0]["top1"] == 1
    assert not any("class" in warning for warning in report["warnings"])
    run(*shlex.split(report["command"])[1:], "-o", "again")
    assert json.loads(Path("again/report.json").read_text())["batch_set"] == report["batch_set"]


def test_bench_does_not_relabel_a_batch_set(run):
    preprocess(run)
    result = run("bench", "set", *write_list(NAMES, [0, 1, 2]), ok=False)
    assert (result.exit_code, "--labels is for a folder" in result.stderr) == (2, True)
