"""mAP against pycocotools, NMS against torchvision, and the jackknife against leaving pictures out."""

import numpy as np
import pytest

from binfeed.core.boxes import Box, Objects
from binfeed.core.sample import Sample
from binfeed.verdict.tasks.detection.average_precision import average_precisions, jackknife
from binfeed.verdict.tasks.detection.boxes import Detections, to_corners
from binfeed.verdict.tasks.detection.nms import suppress
from binfeed.verdict.tasks.detection.task import TASK
from binfeed.verdict.tasks.statistics import clustered_interval, unseen_loss, wilson_interval
from binfeed.verdict.tasks.task import of_rows
from tests.support.scenes import pycocotools_figures


def crowded(seed, pictures=12):
    """Overlapping boxes, with tied scores, crowds, areas at the limits, and over 100 of a class."""
    random = np.random.default_rng(seed)
    samples, detections, annotations, results = [], [], [], []
    for image_id in random.permutation(pictures).tolist():
        boxes = []
        for _ in range(random.integers(0, 7)):
            bbox = [*random.integers(0, 30, 2).tolist(), *random.choice([10, 32, 40, 96, 120], 2).tolist()]
            box = Box(
                int(random.integers(3)),
                *bbox,
                bbox[2] * bbox[3] * random.choice([1, 0.6]),
                random.random() < 0.15,
            )
            boxes.append(box)
            own = {"category_id": box.label, "bbox": bbox, "area": box.area, "iscrowd": int(box.crowd)}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id} | own)
        count = random.choice([0, 5, 30, 350])
        near = np.array([box[1:5] for box in boxes] or [[5, 5, 20, 20]], float)
        xywh = near[random.integers(len(near), size=count)] + random.integers(-4, 5, (count, 4))
        scores, labels = (
            -np.sort(-random.integers(1, 40, count) / 64),
            random.choice(4, count, p=[0.5, 0.2, 0.2, 0.1]),
        )
        samples.append(Sample(str(image_id), Objects(tuple(boxes), image_id=image_id)))
        detections.append(Detections(to_corners(xywh, "xywh"), scores, labels, xywh))
        results += [
            {"image_id": image_id, "category_id": int(label), "bbox": box.tolist(), "score": score}
            for box, score, label in zip(xywh, scores, labels, strict=True)
        ]
    images, categories = ([{"id": number} for number in range(count)] for count in (pictures, 4))
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return TASK.stats(detections, samples), labels, results


@pytest.mark.parametrize("seed", range(8))
def test_every_figure_is_pycocotools(seed):
    stats, labels, results = crowded(seed)
    figures = {name: each.value for name, each in TASK.figures(stats, np.ones(12, bool)).items()}
    assert figures == pytest.approx(pycocotools_figures(labels, results), abs=1e-9)


def test_the_order_of_the_pictures_changes_nothing():
    stats, _, _ = crowded(0, 60)
    shuffled = of_rows(stats, np.random.default_rng(0).permutation(60))
    np.testing.assert_array_equal(jackknife(stats), jackknife(shuffled))


def test_the_jackknife_leaves_each_picture_out():
    stats, _, _ = crowded(1)
    expected = [
        average_precisions(of_rows(stats, stats["order"] != left)).mean(axis=1) for left in range(-1, 12)
    ]
    np.testing.assert_allclose(jackknife(stats), expected, atol=1e-12)


@pytest.mark.parametrize("most", [5, 300, 2000])
def test_nms_is_torchvisions(most):
    import torch
    from torchvision.ops import batched_nms

    random = np.random.default_rng(0)
    corners = to_corners(random.uniform(10, 60, (1000, 4)), "xywh")
    labels, scores = random.integers(0, 3, 1000), np.linspace(1, 0, 1000)
    expected = batched_nms(*map(torch.from_numpy, (corners, scores, labels)), 0.5).tolist()
    assert 300 < len(expected) < 1000
    assert suppress(corners, labels, 0.5, most) == expected[:most]


def test_equal_weights_give_wilsons_bound_and_unequal_ones_more():
    assert unseen_loss(np.full(100, 0.003), 2) == pytest.approx(0.3 * 3.8415 / 103.8415, rel=1e-4)
    assert unseen_loss(np.r_[0.2, np.full(99, 0.001)], 2) == 0.4


def test_boxes_that_fail_together_count_as_their_pictures():
    boxes = np.full(200, 10)
    apart, together = np.r_[np.full(100, 9), boxes[:100]], np.r_[np.zeros(10), boxes[:190]]
    assert clustered_interval(apart, boxes) == pytest.approx(wilson_interval(1900, 2000))
    assert clustered_interval(together, boxes) == pytest.approx(wilson_interval(190, 200), abs=1e-3)
    assert clustered_interval(boxes, boxes) == wilson_interval(200, 200)
