"""The verdict on a detector, with labels and without, and the causes that it names."""

import json
from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed import BinfeedError
from tests.support.scenes import figures_of
from tests.verdict.detection.test_decoders import efficient_nms, yolov8, yolov8_in_shares


def compared(scenes, change, labelled=True, **gates):
    batches = None if labelled else scenes.unlabelled()
    for name, found in (("a", scenes.found), ("b", [change(rows.copy()) for rows in scenes.found])):
        results = scenes.results(found)
        if not labelled:
            results = [each | {"image_id": 1000 - each["image_id"]} for each in results]
        scenes.scored(name, batches=batches, results=results)
    return binfeed.compare("a", "b", **gates)


def rounded(rows):
    return np.float16(rows)[::-1].astype(float)


def narrower(rows):
    rows[:, 2:4] = (rows[:, :2] + rows[:, 2:4]) / 2
    return rows


def smaller(rows):
    return rows + np.tile(rows[:, 2:4] - rows[:, :2], 3) * [0.25, 0.25, -0.25, -0.25, 0, 0]


def as_xywh(rows):
    rows[:, 2:4] -= rows[:, :2]
    return rows


@pytest.mark.parametrize(("labelled", "gates"), [(True, {"max_drop": 5}), (False, {})])
def test_a_faithful_port_passes_in_any_order_of_its_boxes(scenes, labelled, gates):
    result = compared(scenes, rounded, labelled, **gates)
    assert (result.verdict, result.task, result.agreement) == ("PASS", "detection", 100)
    assert not result.to_json()["rows"][0]["cautions"]


def test_few_pictures_cannot_rule_out_one_point_even_if_nothing_changed(scenes):
    result = compared(scenes, lambda rows: rows)
    low, high = result.to_json()["rows"][0]["map"]["interval"]
    assert (result.verdict, result.drop, low) == ("INCONCLUSIVE", 0, -high)
    assert "samples in all would settle it, as PASS" in str(result)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows * [0.5, 0.5, 0.5, 0.5, 1, 1], "their coordinates are 0.5 times the reference's"),
        (narrower, "their sides, from the top left, are 0.5 times"),
        (smaller, "their sides, about the centre, are 0.5 times"),
        (lambda rows: rows[:, [1, 0, 3, 2, 4, 5]], None),
        (lambda rows: rows[rows[:, 4] > 0.5], "another score threshold: its lowest score is 0.50"),
        (lambda rows: rows[:0], "INT8 zeroes the scores"),
        (
            lambda rows: np.column_stack([rows[:, :4], (rows[:, 4] / 0.9).round() * 0.9, rows[:, 5]]),
            "steps of 0.9",
        ),
        (lambda rows: np.column_stack([rows[:, :5], (rows[:, 5] + 1) % 3]), "numbers 3 classes otherwise"),
    ],
)
def test_a_fault_fails_with_its_cause(scenes, labelled, change, cause):
    result = compared(scenes, change, labelled)
    assert result.verdict == "FAIL"
    if cause:
        [caution] = result.to_json()["rows"][0]["cautions"]
        assert cause in caution
        assert caution in str(result)


def test_no_cause_is_named_for_mere_noise(scenes):
    random = np.random.default_rng(0)
    result = compared(scenes, lambda rows: rows + random.normal(0, 8, rows.shape) * [1, 1, 1, 1, 0, 0])
    assert (result.verdict, result.to_json()["rows"][0]["cautions"]) == ("FAIL", [])


@pytest.mark.parametrize("labelled", [True, False])
def test_a_lost_class_fails_whatever_is_named(scenes, labelled):
    gates = {"max_drop": 60} if labelled else {"min_agreement": 10}
    result = compared(scenes, lambda rows: rows[rows[:, 5] != 1], labelled, **gates)
    assert result.verdict == "FAIL"
    assert f"class {'1 dog' if labelled else 5} has lost more than 50 points" in str(result)


def test_a_threshold_under_the_confident_boxes_is_named_and_is_no_equality(scenes):
    result = compared(scenes, lambda rows: rows[rows[:, 4] >= 0.25], labelled=False)
    assert (result.verdict, result.to_json()["gates"][0]["gate"]) == ("PASS", "--min-agreement")
    assert "another score threshold: its lowest score is 0.25" in str(result)
    assert "equal to float32's rounding" in str(compared(scenes, lambda rows: rows, labelled=False))


def test_the_reference_is_told_of_its_own_flag(scenes):
    with pytest.raises(BinfeedError, match=r"They fit reference_decoder=.?yolov8"):
        validated(scenes, efficient_nms, decoder="boxes")


def test_an_output_for_each_box_needs_accepting(scenes):
    model = scenes.model(lambda rows: efficient_nms(rows) | {"anchors": np.arange(7.0)})
    options = {"reference": model, "decoder": "boxes", "max_drop": 5, "time_budget": 0}
    result = binfeed.validate(scenes.batches, model, **options)
    assert (result.verdict, "--accept unread-outputs" in str(result)) == ("INCONCLUSIVE", True)
    result = binfeed.validate(scenes.batches, model, accept="unread-outputs", **options)
    assert (result.verdict, result.to_json()["qualifiers"]) == ("PASS", ["accepted unread-outputs"])


def test_doubled_boxes_do_not_agree(scenes):
    result = compared(scenes, lambda rows: np.vstack([rows, rows]), labelled=False)
    assert (result.verdict, result.agreement) == ("FAIL", pytest.approx(200 / 3))


@pytest.mark.parametrize(
    ("change", "finding"),
    [([1, 1, 1, 1, 0.1, 1], "no confident box"), ([1e-3, 1e-3, 1e-3, 1e-3, 1, 1], "boxes are empty")],
)
def test_a_blind_reference_proves_nothing(scenes, change, finding):
    results = [
        each | {"image_id": 1000 - each["image_id"]}
        for each in scenes.results([rows * change for rows in scenes.found])
    ]
    for name in "ab":
        scenes.scored(name, batches=scenes.unlabelled(), results=results)
    result = binfeed.compare("a", "b")
    assert (result.verdict, finding in str(result)) == ("INCONCLUSIVE", True)
    assert binfeed.compare("a", "b", min_agreement=50).verdict == "INCONCLUSIVE"


def test_the_report_splits_the_loss_and_draws_it(scenes):
    def change(rows):
        rows[rows[:, 5] == 0, 5] = 1  # cats become dogs
        return rows[rows[:, 5] != 2]  # and emus are missed

    result = compared(scenes, change, out="out")
    objects = [each for each in scenes.labels["annotations"] if not each["iscrowd"]]
    confident = [each for each in scenes.results() if each["score"] >= 0.25]
    found = {
        category: sum(
            any(
                (box["image_id"], box["category_id"]) == (each["image_id"], category)
                and abs(np.subtract(box["bbox"], each["bbox"])).max() < 0.1 * max(each["bbox"][2:])
                for box in confident
            )
            for each in objects
            if each["category_id"] == category
        )
        for category in (3, 9)
    }
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in Path("out/report.md").read_text().splitlines()
    ]
    changes = {
        row[0]: [int(cell.split("(")[1][:-1]) for cell in row[5:8]]
        for row in rows
        if row[:1] in (["0 cat"], ["2 emu"])
    }
    assert changes == {"0 cat": [0, 0, found[3]], "2 emu": [found[9], 0, 0]}
    assert {"all", "small", "medium", "large"} <= {row[0] for row in rows if row}
    assert Path("out/worst.png").is_file()
    assert result.drop == pytest.approx(100 * (result.reference.figures["map"] - result.run.figures["map"]))


def validated(scenes, port, **options):
    options = {"decoder": "yolov8", "time_budget": 0, "out": "out"} | options
    return binfeed.validate(scenes.batches, scenes.model(port), reference=scenes.model(yolov8), **options)


def test_a_port_with_nms_against_a_reference_without(scenes):
    result = validated(scenes, efficient_nms, decoder="boxes", reference_decoder="yolov8", max_drop=5)
    assert (result.verdict, result.drop) == ("PASS", pytest.approx(0, abs=1e-3))
    assert "mAP drop of more than 5 points is ruled out" in Path("out/report.html").read_text()
    assert "--decoder yolov8" in json.loads(Path("out/reference/report.json").read_text())["command"]
    assert binfeed.compare("out/reference", "out/deployed", max_error=1).verdict == "INCONCLUSIVE"
    with pytest.raises(BinfeedError, match="holds predictions for detection"):
        binfeed.compare("out/reference", "out/deployed", task="tensor")


def test_boxes_in_another_form_fail_with_the_decoder_to_use(scenes):
    result = validated(scenes, yolov8_in_shares)
    assert result.verdict == "FAIL"
    assert "With --decoder yolov8:cxcywh,normalized, the difference is +0.00 points" in str(result)


def test_a_gate_on_distance_keeps_the_raw_outputs(scenes, monkeypatch):
    monkeypatch.setattr("binfeed.verdict.tasks.task._MOST_RAW_BYTES", 0)
    result = validated(scenes, lambda rows: {"out": yolov8(rows)["out"] * np.float32(1.001)}, max_error=0.002)
    assert (result.verdict, result.error) == ("PASS", pytest.approx(0.001, rel=0.01))


def test_an_output_that_no_decoder_reads_counts(scenes):
    def with_depth(scale):
        return scenes.model(lambda rows: yolov8(rows) | {"depth": np.float32([scale * len(rows)])})

    options = {"decoder": "yolov8", "max_drop": 5, "time_budget": 0, "reference": with_depth(1)}
    assert binfeed.validate(scenes.batches, with_depth(1), **options).verdict == "PASS"
    assert "the output depth differs" in str(binfeed.validate(scenes.batches, with_depth(2), **options))


def test_runs_with_other_boxes_as_labels_are_refused(scenes, run):
    labels = json.loads((scenes.folder / "labels.json").read_text())
    labels["annotations"][0]["bbox"][0] += 1
    Path("other.json").write_text(json.dumps(labels))
    run("preprocess-images", scenes.folder / "images", "--labels", "other.json", "--size", 8, "-o", "set")
    assert figures_of(scenes.scored("a"))["map"] == pytest.approx(scenes.expected()["map"], abs=1e-6)
    scenes.scored("b", batches=binfeed.open_batches("set"))
    with pytest.raises(BinfeedError, match="different labels to 000"):
        binfeed.compare("a", "b")
