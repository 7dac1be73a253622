"""Matches detections to labelled objects as COCO does, by hotcoco, and keeps each one's outcomes."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.boxes import Objects
from binfeed.core.execution.resources import gc_paused
from binfeed.core.sample import Sample
from binfeed.verdict.tasks.detection.boxes import Detections, Floats, Truths, box_iou, to_xywh
from binfeed.verdict.tasks.task import Stats

THRESHOLDS = 10
"""The IoUs from 0.5 to 0.95. An outcome has a bit for each, from the lowest."""
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}

_MOST_OF_A_CLASS = 100
_PICTURES_AT_ONCE = 500  # the evaluator's records take far more memory than ours
_BITS = 1 << np.arange(THRESHOLDS)


def match(detections: Sequence[Detections], samples: Sequence[Sample]) -> Stats:
    """Give all that mAP needs of each picture.

    Returns:
        `scores` and `labels` [pictures, boxes], with the label -1 for a box that does not count; `hits` and
        `misses` [pictures, boxes, AREAS], as bits; `truths` [pictures, classes, AREAS], the objects to find;
        and `order` [pictures], by which COCO breaks ties of scores.
    """
    truths = list(map(Truths.of, samples))
    shape = len(samples), max(len(each.scores) for each in detections)
    classes = 1 + max(int(each.labels.max(initial=0)) for each in truths)
    stats: dict[str, NDArray[Any]] = {
        "scores": np.zeros(shape, np.float32),
        "labels": np.full(shape, -1, np.int32),
        "hits": np.zeros((*shape, len(AREAS)), np.uint16),
        "misses": np.zeros((*shape, len(AREAS)), np.uint16),
        "truths": np.zeros((len(samples), classes, len(AREAS)), np.uint16),
        "order": _order_of_ids(samples),
    }
    contenders = []  # any other box is false at every IoU, and can take no object from these
    for row, (found, truth) in enumerate(zip(detections, truths, strict=True)):
        places = np.flatnonzero((found.labels < classes) & (_ranks_in_class(found.labels) < _MOST_OF_A_CLASS))
        corners, labels = found.corners[places], found.labels[places]
        stats["scores"][row, places], stats["labels"][row, places] = found.scores[places], labels
        stats["misses"][row, places] = _in_areas(to_xywh(corners)[:, 2:].prod(axis=1)) * _BITS.sum()
        np.add.at(stats["truths"][row], truth.labels, _in_areas(truth.areas) & ~truth.crowds[:, None])
        overlaps = box_iou(corners, truth.corners, truth.crowds) > 0.49
        contenders.append(places[(overlaps & (labels[:, None] == truth.labels)).any(axis=1)])
    for first in range(0, len(samples), _PICTURES_AT_ONCE):
        rows = slice(first, first + _PICTURES_AT_ONCE)
        if any(map(len, contenders[rows])):
            at, hits, misses = _evaluate(detections[rows], truths[rows], contenders[rows])
            stats["hits"][rows][at], stats["misses"][rows][at] = hits, misses
    return stats


@gc_paused()
def _evaluate(
    detections: Sequence[Detections], truths: Sequence[Truths], contenders: Sequence[NDArray[np.intp]]
) -> tuple[tuple[NDArray[Any], ...], NDArray[Any], NDArray[Any]]:
    """Give an index of pictures, the `contenders` in them and areas, and the hits and the misses there."""
    from hotcoco import COCO, COCOeval

    chosen = [found.where(own) for found, own in zip(detections, contenders, strict=True)]
    found = Detections(*map(np.concatenate, zip(*chosen, strict=True)))
    truth = Truths(*map(np.concatenate, zip(*truths, strict=True)))
    found_in, truth_in = (
        np.repeat(range(len(each)), [len(one.labels) for one in each]) for each in (chosen, truths)
    )
    labelled = COCO.from_arrays(
        [{"id": row, "width": 0, "height": 0} for row in range(len(truths))],
        [{"id": label, "name": str(label)} for label in np.unique(truth.labels).tolist()],
        truth_in,
        truth.labels,
        to_xywh(truth.corners),
        area=truth.areas,
        iscrowd=truth.crowds,
    )
    results = labelled.load_res(
        np.column_stack([found_in, to_xywh(found.corners), found.scores, found.labels])
    )
    evaluation = COCOeval(labelled, results, "bbox")
    evaluation.evaluate()
    records = [record for record in evaluation.eval_imgs if record]

    def by_threshold(key: str) -> NDArray[np.bool_]:
        lists = (record[key][bit] for bit in range(THRESHOLDS) for record in records if record["dtIds"])
        return np.fromiter(chain.from_iterable(lists), bool).reshape(THRESHOLDS, -1)

    boxes = np.fromiter(chain.from_iterable(record["dtIds"] for record in records), np.intp) - 1
    ranges = list(AREAS.values())
    areas = np.repeat(
        [ranges.index(tuple(each["aRng"])) for each in records], [len(each["dtIds"]) for each in records]
    )
    is_matched, counts = by_threshold("dtMatched"), ~by_threshold("dtIgnore")
    at = found_in[boxes], np.concatenate(contenders)[boxes], areas
    return at, _BITS @ (is_matched & counts), _BITS @ (~is_matched & counts)


def _in_areas(areas: Floats) -> NDArray[np.bool_]:
    lowest, highest = np.array(list(AREAS.values())).T
    return np.asarray((areas[:, None] >= lowest) & (areas[:, None] <= highest))


def _ranks_in_class(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count, for each box, the earlier ones of its class."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _order_of_ids(samples: Sequence[Sample]) -> NDArray[np.int64]:
    """Rank the pictures by their ids, or else their names, so that their order in a set changes no figure."""
    ids = [each.target.image_id if isinstance(each.target, Objects) else None for each in samples]
    keys = np.array([each.source for each in samples] if None in ids else ids)
    return np.asarray(keys.argsort(kind="stable").argsort())
