"""Boxes through the commands that check a dataset, and that write, copy and show a set."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from binfeed import open_batches
from binfeed.commands.preprocess import plan_set, stream_set
from binfeed.commands.sources import open_source
from binfeed.core.errors import BrokenSampleError
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from tests.support.boxes import ROW, coco_json, write_coco, write_files
from tests.support.images import save_picture

DATA = ("pics", "--labels", "boxes.json")


@pytest.fixture(autouse=True)
def _dataset():
    write_coco()


@pytest.fixture
def preprocess(run):
    return lambda *words, ok=True: run("preprocess-images", *DATA, "-o", "set", *words, ok=ok).output


def change(key, index, **values):
    stored = coco_json()
    stored[key][index] |= values
    Path("boxes.json").write_text(json.dumps(stored))


def findings(run, *data):
    report = json.loads(run("verify-dataset", *data or DATA, "--json", ok=None).stdout)
    return [[(each["source"], each["kind"]) for each in report[part]] for part in ("broken", "notes")]


def source():
    return open_source("pics", SourceOptions(labelling=Labelling(labels=Path("boxes.json"))))


def turn(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save_picture(Path(path), seed=9, exif=exif)


def test_a_set_holds_its_boxes_however_it_is_made(run, preprocess):
    assert "It has 3 boxes, and 1 image without any." in preprocess("--batch-size", 2)
    stored = open_batches("set")
    assert stored.targets == tuple(record.label for record in source().dataset.records)
    streamed = stream_set(source(), batch_size=2)
    list(streamed.read())
    assert streamed.identity == stored.identity
    for shard in ("0/2", "1/2"):
        run("preprocess-images", *DATA, "-o", "sharded", "--batch-size", 2, "--shard", shard)
    shutil.rmtree("pics")
    assert "It has 3 boxes" in run("rebatch", "set", "-o", "rebatched", "--batch-size", 1).stdout
    shutil.copytree("set", "theirs", ignore=shutil.ignore_patterns(".binfeed"))
    run("import-batches", "theirs", "--like", "set", "-o", "imported")
    for other in (streamed, *map(open_batches, ("sharded", "rebatched", "imported"))):
        assert (other.samples, other.class_ids) == (stored.samples, (3, 18, 90))


def test_a_set_is_repaired_and_tells_of_changed_boxes(preprocess):
    preprocess("--batch-size", 1)
    Path("set/test_1.bin").unlink()
    assert "2 of 3 files already written" in preprocess("--batch-size", 1)
    change("annotations", 1, bbox=[1, 2, 3, 4])
    assert "b.jpg  has other boxes" in preprocess("--batch-size", 1, ok=False)


def test_subsets(preprocess):
    assert "these have boxes or masks. Use --limit" in preprocess("--per-class", 1, ok=False)
    preprocess("--limit", 2)
    assert open_batches("set").sample_count == 2


def test_files_that_list_classes_are_not_written(run, preprocess):
    preprocess("--format", "ck", "--recipe", "resnet50")
    run("preprocess-volo", "--src", *DATA, "-o", "volo", "--batch-size", 1)
    assert Path("set/image_list.txt").exists()
    assert not [*Path("set").glob("val.txt"), *Path().glob("volo_val*")]


@pytest.mark.parametrize(
    ("key", "values", "kind", "reason"),
    [
        ("images", {"width": 128}, "wrong-size", "is 64 x 48, and its labels say 128 x 48"),
        ("images", {"width": 48, "height": 64}, "wrong-size", "its labels say 48 x 64"),
        ("annotations", {"bbox": [70, 0, 5, 5]}, "box-outside", "has a box from 70, 0 to 75, 5"),
    ],
)
@pytest.mark.parametrize("library", ["pillow", "opencv"])
def test_boxes_that_do_not_fit_break_their_sample(run, preprocess, key, values, kind, reason, library):
    change(key, 1 if key == "images" else 0, **values)
    assert findings(run) == [[("a.jpg", kind)], []]
    assert reason in preprocess("--resize-library", library, ok=False)
    preprocess("--resize-library", library, "--on-error", "skip")
    assert list(open_batches("set").skipped) == ["a.jpg"]


def test_a_clusters_copy_of_the_producer_checks_the_fit_too():
    change("images", 1, width=128)
    plan = plan_set(source())
    producer, record = pickle.loads(pickle.dumps((plan.production.producer, plan.records[0])))
    with pytest.raises(BrokenSampleError, match="its labels say"):
        producer.check(record)


def test_overhangs_and_copies_are_only_noted(run):
    change("annotations", 0, bbox=[-1, 0, 66, 48])
    assert findings(run) == [[], []]
    change("annotations", 0, bbox=[60, 0, 20, 48])
    shutil.copy("pics/a.jpg", "pics/b.jpg")
    assert findings(run) == [[], [("a.jpg", "box-overhangs"), ("b.jpg", "duplicate")]]


@pytest.mark.parametrize(
    ("size", "fits", "other"), [((64, 48), "apply", "ignore"), ((48, 64), "ignore", "apply")]
)
def test_exif_decides_which_size_fits(run, preprocess, size, fits, other):
    turn("pics/a.jpg", 6)
    change("images", 1, height=size[0], width=size[1])
    assert f"fit only with --exif {fits}" in run("verify-dataset", *DATA).stdout
    assert f"fit only with --exif {fits}" in preprocess("--exif", other, ok=False)
    preprocess("--exif", fits)
    assert open_batches("set").samples[0].geometry[:2] == size


def test_yolos_boxes_need_the_upright_picture(run):
    turn("pics/a.jpg", 3)
    write_files({f"labels/{name}.txt": ROW for name in "abc"})
    command = "preprocess-images", "pics", "--labels", "labels", "-o", "set"
    assert "fit only with --exif apply" in run(*command, "--exif", "ignore", ok=False).stderr
    assert "--model MODEL.onnx" in run(*command).stdout


def test_inspect_batches_counts_the_boxes_and_draws_them_in_place(run, preprocess):
    preprocess("--recipe", "resnet50", "--size", 192, "--crop", 1)
    words = " ".join(run("inspect-batches", "set", "--png", "sheet.png").stdout.split())
    assert "2 of 3, with 1 to 2 boxes each; 1 image without boxes 0 cat 2 1 dog 1" in words
    found = json.loads(run("inspect-batches", "set", "--json").stdout)
    assert (found["boxes"], found["background"], found["unlabelled"]) == (3, 1, 0)
    assert found["classes"][0] == {"label": 0, "name": "cat", "samples": 2, "boxes": 2}
    sheet = np.asarray(Image.open("sheet.png"))
    is_green = (sheet == (0, 255, 0)).all(axis=-1)[38:230, 212:404]  # the second tile
    # b.jpg grows fourfold, and the crop takes 32 pixels from its left.
    assert np.flatnonzero(is_green.sum(axis=0) > 90).tolist() == [88, 168]
    assert np.flatnonzero(is_green[:, 168]).max() == 160
