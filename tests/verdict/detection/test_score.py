"""score on a detector's files: COCO's results JSON, and raw outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from binfeed import open_batches
from binfeed.verdict.run_folder import read_run
from tests.support.scenes import figures_of
from tests.verdict.detection.test_decoders import efficient_nms, yolov8


@pytest.fixture
def score(run, scenes):
    def call(outputs, *flags, batches=scenes.batches.path, ok=True):
        result = run("score", outputs, "--batches", batches, "-o", "run", *flags, ok=ok)
        return figures_of(read_run(Path("run")).run) if ok else result.stderr

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_in_any_order_with_only_the_sets_metadata(scenes, score, encoding):
    shutil.copytree(scenes.batches.path / ".binfeed", "set/.binfeed")
    Path("r.json").write_text(
        json.dumps([each | {"more": "é"} for each in scenes.results()[::-1]], indent=1), encoding
    )
    assert score("r.json", batches="set") == pytest.approx(scenes.expected(), abs=1e-6)
    shutil.copy("run/detections.json", "again.json")
    assert score("again.json") == pytest.approx(scenes.expected(), abs=1e-6)


@pytest.mark.parametrize("name", [str, lambda number: f"{1000 - number:03}.jpg"])
def test_ids_as_text_or_as_file_names(scenes, score, name):
    Path("r.json").write_text(
        json.dumps([each | {"image_id": name(each["image_id"])} for each in scenes.results()])
    )
    assert score("r.json") == pytest.approx(scenes.expected(), abs=1e-6)


def test_ids_that_are_also_names(scenes, score, run):
    def renumbered(items, key, new_id):
        return [each | {key: new_id(1000 - each[key])} for each in items]

    labels = dict(scenes.labels)
    labels["images"] = renumbered(labels["images"], "id", lambda row: 99 - row)
    labels["annotations"] = renumbered(labels["annotations"], "image_id", lambda row: 99 - row)
    Path("labels.json").write_text(json.dumps(labels))
    run("preprocess-images", scenes.folder / "images", "--labels", "labels.json", "--size", 8, "-o", "set")
    Path("r.json").write_text(json.dumps(renumbered(scenes.results(), "image_id", "{:03}".format)))
    assert score("r.json", batches="set") == pytest.approx(scenes.expected(), abs=1e-6)
    Path("r.json").write_text(json.dumps(renumbered(scenes.results(), "image_id", lambda row: 99 - row)))
    assert "both a picture's id and another's name" in score("r.json", batches="set", ok=False)
    assert score("r.json", "--accept", "pairing", batches="set") == pytest.approx(scenes.expected(), abs=1e-6)


def test_classes_from_0_are_withheld_until_that_is_said(scenes, score):
    results = [each | {"category_id": scenes.ids.index(each["category_id"])} for each in scenes.results()]
    Path("r.json").write_text(json.dumps(results))
    assert score("r.json") == {}
    assert "pass --decoder boxes:xywh,picture,from-0" in read_run(Path("run")).run.doubts[0]
    assert score("r.json", "--decoder", "boxes:from-0") == pytest.approx(scenes.expected(), abs=1e-6)


def test_a_subset_takes_its_own_pictures(scenes, score, run):
    run(
        "preprocess-images",
        scenes.folder / "images",
        "--labels",
        scenes.folder / "labels.json",
        "--size",
        8,
        "--limit",
        30,
        "-o",
        "set",
    )
    Path("r.json").write_text(json.dumps(scenes.results()))
    assert score("r.json", batches="set")["map"] > 0.5
    assert "70 pictures" in str(read_run(Path("run")).run.caveats)
    assert open_batches("set").sample_count == 30


ONE = {"image_id": 1000, "category_id": 3, "bbox": [1, 2, 3, 4], "score": 0.5}


@pytest.mark.parametrize(
    ("results", "flags", "message"),
    [
        ([ONE, ONE | {"image_id": 5}], [], "has boxes for 1 picture that"),
        ([ONE, ONE | {"bbox": [1, 2]}], [], "in entry 2: Expected array of length 4"),
        ([ONE | {"score": 87}], [], "has the score 87"),
        ({"annotations": [ONE]}, [], "is not COCO's results: Expected array"),
        ([ONE] * 10_001, [], "the limit is 10,000"),
        ([ONE], ["--dtype", "float32"], "--dtype would have no effect"),
    ],
)
def test_refusals(score, results, flags, message):
    Path("r.json").write_text(json.dumps(results))
    assert message in score("r.json", *flags, ok=False)


def write_outputs(scenes, encode):
    Path("result").mkdir()
    model = scenes.model(encode)
    for index, batch in enumerate(scenes.batches):
        for place, output in enumerate(model(batch.data).values()):
            np.save(f"result/test_{index}_{place}.npy", np.nan_to_num(output))


@pytest.mark.parametrize(("decoder", "encode"), [("yolov8", yolov8), ("boxes", efficient_nms)])
def test_a_devices_files(scenes, score, decoder, encode):
    write_outputs(scenes, encode)
    assert score("result", "--decoder", decoder) == pytest.approx(scenes.expected(), abs=1e-4)
    for stale in Path("result").glob("test_1_*"):
        shutil.copy(stale, str(stale).replace("test_1_", "test_2_"))
    assert "unwritten-outputs" in score("result", "--decoder", decoder, ok=False)


def test_a_set_without_its_geometry_is_refused(scenes, score):
    shutil.copytree(
        scenes.batches.path / ".binfeed", "set/.binfeed", ignore=shutil.ignore_patterns("geometry*")
    )
    write_outputs(scenes, yolov8)
    assert "with geometry.jsonl" in score("result", "--decoder", "yolov8", batches="set", ok=False)
