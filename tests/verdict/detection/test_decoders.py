"""Every layout of the same boxes gives pycocotools' mAP of them, and a misreading gives none."""

import json
from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed import BinfeedError
from binfeed.verdict.run_folder import read_run
from tests.support.scenes import SIDE, make_scenes, pycocotools_figures

CELLS = np.array(
    [(x, y, step) for step in (8, 16, 32) for y in range(SIDE // step) for x in range(SIDE // step)]
)


def padded(rows, count=7, value=0.0):
    return np.pad(rows, [(0, count - len(rows)), (0, 0)], constant_values=value).astype(np.float32)


def centred(rows):
    return np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])


def class_scores(rows, classes=3):
    return np.eye(classes)[rows[:, 5].astype(int)] * rows[:, 4:5]


def with_echoes(rows):
    """Each box again, a little aside and less sure, for NMS to remove."""
    return np.vstack([rows, rows * [1, 1, 1, 1, 0.9, 1] + [0.05, 0, 0.05, 0, 0, 0]])


def yolov5(rows, anchors=3):
    rows = with_echoes(rows)
    objectness = np.sqrt(rows[:, 4:5])
    return {
        "out": padded(
            np.hstack([centred(rows), objectness, class_scores(rows) / objectness]), anchors * len(CELLS)
        )
    }


def yolov8(rows, classes=3):
    rows = with_echoes(rows)
    return {"out": padded(np.hstack([centred(rows), class_scores(rows, classes)]), len(CELLS)).T}


def yolov8_in_shares(rows):
    return {"out": yolov8(rows)["out"] / np.float32([[SIDE] * 4 + [1] * 3]).T}


def yolox(rows):
    table, count = yolov5(rows, 1)["out"], 2 * len(rows)
    table[:count, :2] = table[:count, :2] / CELLS[:count, 2:] - CELLS[:count, :2]
    table[:count, 2:4] = np.log(table[:count, 2:4] / CELLS[:count, 2:])
    return {"out": table}


def detr(rows):
    scores = padded(class_scores(rows))
    logits = np.log(np.hstack([scores, 1 - scores.sum(axis=1, keepdims=True)]) + 1e-9)
    return {"pred_boxes": padded(centred(rows) / SIDE), "logits": logits}  # four logits, like a box


def rt_detr(rows):
    scores = padded(class_scores(rows)) + 1e-9
    return {"logits": np.log(scores / (1 - scores)), "pred_boxes": padded(centred(rows) / SIDE)}


def efficient_nms(rows):
    table = padded(rows, value=np.nan)  # the rows past the count hold anything
    classes = np.nan_to_num(table[:, 5], nan=99).astype(np.int32)
    return {
        "num_dets": np.int32([len(rows)]),
        "det_boxes": table[:, :4],
        "det_scores": table[:, 4],
        "det_classes": classes,
    }


def mmdeploy(rows):
    return {"dets": padded(rows)[:, :5], "labels": padded(rows, value=-1)[:, 5].astype(np.int64)}


def tensorflow(rows):
    table = padded(rows)
    return {
        "detection_classes": table[:, 5] + 1,
        "detection_boxes": table[:, [1, 0, 3, 2]] / SIDE,
        "num_detections": np.float32(len(rows)),
        "detection_scores": table[:, 4],
    }


def tflite(rows):
    outputs = tensorflow(rows - [0, 0, 0, 0, 0, 1])
    return {f"StatefulPartitionedCall:{place}": each for place, each in enumerate(outputs.values())}


def bench(scenes, encode, **options):
    return binfeed.bench(scenes.batches, scenes.model(encode), time_budget=0, out="run", **options)


@pytest.mark.parametrize(
    ("decoder", "encode"),
    [
        ("yolov5", yolov5),
        ("yolov8", yolov8),
        ("yolov8", lambda rows: {"out": yolov8(rows)["out"].T}),
        ("yolov8:normalized", yolov8_in_shares),
        ("end2end", lambda rows: {"out": padded(rows)[::-1]}),
        ("detr", detr),
        ("rt-detr", rt_detr),
        ("rt-detr", lambda rows: {"out": padded(np.hstack([centred(rows) / SIDE, rows[:, 4:]]))}),
        ("boxes", efficient_nms),
        ("boxes", mmdeploy),
        ("boxes", tensorflow),
        ("boxes", tflite),
        ("boxes:cxcywh", lambda rows: dict(zip("ab", np.split(yolov8(rows)["out"], [4]), strict=True))),
        ("boxes:cxcywh", lambda rows: dict(zip("ab", np.split(yolov8(rows)["out"].T, [4], 1), strict=True))),
        ("detr", lambda rows: detr(rows) | {"logits": np.exp(detr(rows)["logits"]).clip(0, 1)}),
        ("boxes:cxcywh", lambda rows: mmdeploy(np.hstack([centred(rows), rows[:, 4:]]))),
    ],
)
def test_a_layout(scenes, decoder, encode):
    result = bench(scenes, encode, decoder=decoder)
    assert result.figures == pytest.approx(scenes.expected(), abs=1e-4)
    written = json.loads(Path("run/detections.json").read_text())
    assert result.figures == pytest.approx(pycocotools_figures(scenes.labels, written), abs=1e-5)


def test_yolox_undoes_a_letterbox_by_one_scale(scenes):
    found = []
    for rows, (_, _, at) in zip(scenes.found, scenes.batches.samples, strict=True):
        corners = (at.to_tensor(rows[:, :4]) - (at.left, at.top) * 2) * max(at.height, at.width) / SIDE
        found.append(np.hstack([corners.clip(0, (at.width, at.height) * 2), rows[:, 4:]]))
    assert bench(scenes, yolox, decoder="yolox").figures == pytest.approx(scenes.expected(found), abs=1e-4)


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize(
    "encode", [tflite, lambda rows: dict(zip("abcd", efficient_nms(rows).values(), strict=True))]
)
def test_the_first_picture_does_not_decide_what_unnamed_outputs_are(scenes, encode, kept):
    found = [scenes.found[0][:kept], *scenes.found[1:]]
    result = binfeed.bench(scenes.batches, scenes.model(encode, found), decoder="boxes", time_budget=0)
    assert result.figures == pytest.approx(scenes.expected(found), abs=1e-4)


def test_more_boxes_than_are_kept_are_a_doubt(scenes):
    found = [scenes.found[0], np.repeat(scenes.found[1][-1:], 400, axis=0), *scenes.found[2:]]
    model = scenes.model(lambda rows: {"out": np.float32(rows)}, found)
    options = {"decoder": "end2end", "batch_size": 1, "time_budget": 0}
    assert "Pass --max-detections 400" in binfeed.bench(scenes.batches, model, **options).warnings[0]
    result = binfeed.bench(scenes.batches, model, max_detections=400, **options)
    assert result.figures == pytest.approx(scenes.expected(found), abs=1e-4)


def test_objectness_is_not_taken_for_a_background_class(scenes):
    [doubt] = bench(scenes, yolov5, decoder="yolov8").warnings
    assert "under --decoder yolov5. Pass that" in doubt


def test_streamed_and_at_several_batch_sizes(scenes):
    result = binfeed.bench(
        scenes.folder / "images",
        scenes.model(yolov8),
        labels=scenes.folder / "labels.json",
        recipe="yolo",
        size=SIDE,
        stream=True,
        decoder="yolov8",
        batch_size=(3, 16),
        time_budget=0,
    )
    for each in result.by_batch_size.values():
        assert each.figures == pytest.approx(scenes.expected(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"score_threshold": 0.5}, lambda rows: rows[rows[:, 4] > 0.5]),
        ({"max_detections": 1}, lambda rows: rows[[rows[:, 4].argmax()]]),
        ({"nms_iou": 1}, with_echoes),
    ],
)
def test_the_options_of_nms(scenes, options, kept):
    expected = scenes.expected(list(map(kept, scenes.found)))
    assert expected["map"] < scenes.expected()["map"] - 0.02
    result = bench(scenes, yolov8, decoder="yolov8", **options)
    assert result.figures["map50"] == pytest.approx(expected["map50"], abs=1e-4)


def test_a_function_of_the_users(scenes):
    Path("own.py").write_text("def decode(outputs):\n    return outputs['out'].T\n\nbad = len\n")

    def encode(rows):
        return {"out": padded(rows).T}

    assert bench(scenes, encode, decoder="own.py:decode").figures == pytest.approx(
        scenes.expected(), abs=1e-4
    )
    with pytest.raises(BinfeedError, match=r"own.py:bad returned \[\]. Have it take a dict"):
        bench(scenes, encode, decoder="own.py:bad")


@pytest.mark.parametrize(
    ("encode", "options", "message"),
    [
        (
            yolov8,
            {},
            r"does not say how its outputs become boxes.*float32\[7,84\]. They fit decoder=.?yolov8",
        ),
        (yolox, {}, "They fit decoder=.?yolov5.? or yolox"),
        (yolov8, {"decoder": "detr"}, "The decoder detr does not fit"),
        (lambda rows: {"out": np.zeros((85, 2, 2), "f4")}, {}, "No decoder fits them"),
        (lambda rows: yolov8(rows * [1, 1, 1, 1, 9, 1]), {"decoder": "yolov8"}, "which is no probability"),
        (lambda rows: {"out": padded(rows + 0.01)}, {"decoder": "end2end"}, "no whole number"),
        (lambda rows: {"out": padded(rows, value=np.nan)}, {"decoder": "end2end"}, "NaN or infinite"),
        (yolov8, {"decoder": "yolov9"}, "is not one of yolov5"),
        (yolov8, {"decoder": "yolov8:xyxy,xywh"}, "at most one of each"),
        (yolov8, {"decoder": "yolov8:coco91"}, "cannot be numbered coco91"),
        (yolov8, {"task": "tensor", "nms_iou": 0.5}, "is for a detector"),
    ],
)
def test_refusals(scenes, encode, options, message):
    with pytest.raises(BinfeedError, match=message):
        bench(scenes, encode, **options)
    assert not Path("run").exists()


def renumbered(numbers):
    return lambda rows: mmdeploy(np.column_stack([rows[:, :5], np.array(numbers)[rows[:, 5].astype(int)]]))


@pytest.mark.parametrize(
    ("encode", "mend"),
    [
        (renumbered([1, 2, 3]), "boxes:from-1"),
        (renumbered([3, 5, 9]), "boxes:ids"),
        (lambda rows: mmdeploy(rows / [SIDE, SIDE, SIDE, SIDE, 1, 1]), "boxes:xyxy,normalized"),
        (lambda rows: mmdeploy(np.hstack([centred(rows), rows[:, 4:]])), "boxes:cxcywh,pixels"),
    ],
)
def test_a_misreading_is_withheld_and_its_mend_works(scenes, encode, mend):
    misread = bench(scenes, encode, decoder="boxes")
    assert not misread.figures
    assert any(f"pass --decoder {mend}," in line for line in misread.warnings)
    assert bench(scenes, encode, decoder=mend).figures == pytest.approx(scenes.expected(), abs=1e-4)


@pytest.mark.parametrize(
    ("decoder", "encode", "finding"),
    [
        ("boxes", renumbered([1, 0, 2]), "if its classes are in another order"),
        (
            "yolov8",
            lambda rows: yolov8(rows, 5),
            "The set has 3 classes (cat, dog, emu), and the model scores 5",
        ),
    ],
)
def test_other_classes_are_a_doubt(scenes, decoder, encode, finding):
    [doubt] = bench(scenes, encode, decoder=decoder).warnings
    assert finding in doubt
    assert "--class-map" in doubt
    assert bench(scenes, encode, decoder=decoder, accept="doubtful-labels").figures["map"] > 0


@pytest.mark.parametrize("form", ["80 numbers", "91 numbers", "90 numbers", "80 scores", "91 scores"])
def test_cocos_80_classes_and_91_ids(of_coco, form):
    count, kind = form.split()
    numbers = {"80": np.arange(80), "91": np.array(of_coco.ids), "90": np.array(of_coco.ids) - 1}[count]

    def scores(rows):
        return yolov8(np.column_stack([rows[:, :5], numbers[rows[:, 5].astype(int)]]), int(count))

    options = (renumbered(numbers), "boxes") if kind == "numbers" else (scores, "yolov8")
    result = bench(of_coco, options[0], decoder=options[1])
    assert result.figures == pytest.approx(of_coco.expected(), abs=1e-4)


def test_a_coco_model_on_a_few_of_its_classes():
    scenes = make_scenes(Path("few"), 12, {"dog": 1, "person": 2})

    def encode(rows):
        return yolov8(np.column_stack([rows[:, :5], 16 - 16 * rows[:, 5]]), 80)

    assert bench(scenes, encode, decoder="yolov8").figures == pytest.approx(scenes.expected(), abs=1e-4)


def test_large_raw_outputs_are_not_stored(scenes, monkeypatch):
    def stored():
        bench(scenes, lambda rows: yolov8(rows) | {"depth": np.float32([len(rows)])}, decoder="yolov8")
        return [(each.name, each.metric) for each in read_run(Path("run")).run.outputs]

    assert stored() == [("detections", "detection"), ("out", "detection"), ("depth", "tensor")]
    monkeypatch.setattr("binfeed.verdict.tasks.task._MOST_RAW_BYTES", 1000)
    assert stored() == [("detections", "detection"), ("depth", "tensor")]
