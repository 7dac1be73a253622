"""Real detectors on real photos, held to their own libraries, and from there to a verdict."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import binfeed
from binfeed.verdict.run_folder import read_run
from binfeed.verdict.tasks.detection.boxes import Detections
from tests.support.scenes import pycocotools_figures

DETR = "facebook/detr-resnet-50"


@pytest.fixture
def labelled(coco):
    return {"source": coco / "json", "labels": coco / "json/instances_train2017.json", "time_budget": 0}


def with_halved_boxes(path, output, factors, offsets):
    """Write a copy of an ONNX file whose `output` is multiplied and shifted, along its last axis."""
    model = onnx.load(path)
    [node] = (node for node in model.graph.node if output in node.output)
    node.output[list(node.output).index(output)] = "whole"
    for name, values in (("factors", factors), ("offsets", offsets)):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    model.graph.node.append(helper.make_node("Mul", ["whole", "factors"], ["scaled"]))
    model.graph.node.append(helper.make_node("Add", ["scaled", "offsets"], [output]))
    onnx.save(model, "halved.onnx")
    return "halved.onnx"


@pytest.mark.parametrize("has_labels", [True, False])
def test_yolox(labelled, yolox_nano, has_labels):
    options = labelled | {"reference": yolox_nano, "recipe": "yolox", "decoder": "yolox"}
    options |= {"max_drop": 5} if has_labels else {"source": labelled["source"] / "train2017", "labels": None}
    result = binfeed.validate(model=yolox_nano, precision="fp16", **options)
    assert result.verdict == "PASS"
    if has_labels:
        figures = result.reference.figures
        assert (round(100 * figures["map"], 2), round(100 * figures["map50"], 2)) == (30.17, 43.16)
        written = json.loads((result.reference.folder / "detections.json").read_text())
        assert figures == pytest.approx(
            pycocotools_figures(json.loads(labelled["labels"].read_text()), written), abs=1e-4
        )

    halved = with_halved_boxes(yolox_nano, "output", 1, np.log([1, 1, 0.5, 0.5, *[1] * 81]))
    result = binfeed.validate(model=halved, **options)
    assert result.verdict == "FAIL"
    assert "their sides, about the centre, are 0.5" in str(result)


def test_detr_has_the_map_of_transformers_own_post_processing(labelled):
    from transformers import AutoImageProcessor
    from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

    result = binfeed.bench(model=f"hf:{DETR}", backend="torch", limit=12, batch_size=1, **labelled)
    stored = read_run(result.folder)
    _, logits, boxes = map(torch.tensor, stored.every_output[1])
    sizes = [sample.geometry[:2] for sample in stored.samples]
    found = AutoImageProcessor.from_pretrained(DETR).post_process_object_detection(
        DetrObjectDetectionOutput(logits=logits, pred_boxes=boxes), threshold=0, target_sizes=sizes
    )
    results = [
        {
            "image_id": sample.target.image_id,
            "category_id": label,
            "bbox": [x, y, right - x, low - y],
            "score": score,
        }
        for sample, own in zip(stored.samples, found, strict=True)
        for (x, y, right, low), score, label in zip(
            *(own[key].tolist() for key in ("boxes", "scores", "labels")), strict=True
        )
    ]
    labels, ids = json.loads(labelled["labels"].read_text()), {each["image_id"] for each in results}
    labels["images"] = [each for each in labels["images"] if each["id"] in ids]
    assert result.figures["map"] > 0.35
    assert result.figures == pytest.approx(pycocotools_figures(labels, results), abs=1e-4)


def test_yolov8s_boxes_are_ultralytics(labelled, ultralytics):
    from ultralytics.utils.nms import non_max_suppression
    from ultralytics.utils.ops import scale_boxes

    def detector(batch):
        random = np.random.default_rng(int(batch.sum()))
        boxes = random.uniform(20, 300, (len(batch), 4, 2100))
        return np.float32(np.hstack([boxes, random.random((len(batch), 80, 2100)) ** 300]))

    options = {"recipe": "yolo", "size": 320, "decoder": "yolov8", "limit": 8, "batch_size": 1}
    stored = read_run(binfeed.bench(model=detector, out=Path("run"), **options, **labelled).folder)
    for sample, kept, raw in zip(stored.samples, *stored.every_output[1], strict=True):
        [theirs] = non_max_suppression(torch.tensor(raw[None]), 0.001, 0.7, multi_label=True, max_time_img=60)
        theirs[:, :4] = scale_boxes((320, 320), theirs[:, :4], sample.geometry[:2])
        ours = Detections.of(kept)
        np.testing.assert_array_equal(np.column_stack([ours.scores, ours.labels]), theirs[:, 4:])
        np.testing.assert_allclose(ours.corners, theirs[:, :4], atol=1)
