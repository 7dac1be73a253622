"""COCO's average precision from matched detections, and its interval by a jackknife over the pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.boxes import Floats
from binfeed.verdict.tasks.detection.matching import AREAS, THRESHOLDS
from binfeed.verdict.tasks.jackknife import MOST_GROUPS
from binfeed.verdict.tasks.task import Stats

_RECALLS = np.linspace(0, 1, 101)


def average_precisions(stats: Stats) -> Floats:
    """Give [classes, THRESHOLDS]. A class without an object is NaN."""
    return np.asarray(_without_each_group(stats, _ranked(stats), 0, 0)[0])


def precisions_by_area(stats: Stats) -> dict[str, Floats]:
    """Give the same for the objects of each size."""
    ranked = _ranked(stats)
    return {area: _without_each_group(stats, ranked, index, 0)[0] for index, area in enumerate(AREAS)}


def mean_ap(precisions: Floats) -> float | None:
    return None if np.isnan(precisions).all() else float(np.nanmean(precisions))


def jackknife(stats: Stats) -> Floats:
    """Give each class's AP, [1 + groups, classes]: of all the pictures, then without each group of them."""
    group_count = min(len(stats["order"]), MOST_GROUPS)
    return np.asarray(_without_each_group(stats, _ranked(stats), 0, group_count).mean(axis=2))


def _ranked(stats: Stats) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Give the rows and places of each class's detections, by falling score and then by their pictures."""
    pictures = stats["order"].argsort(kind="stable")
    rows, places = np.nonzero(stats["labels"][pictures] >= 0)
    rows = pictures[rows]
    labels = stats["labels"][rows, places]
    order = np.argsort(2.0 * labels - stats["scores"][rows, places], kind="stable")  # one key is faster
    starts = np.searchsorted(labels[order], range(1, stats["truths"].shape[1]))
    return list(zip(np.split(rows[order], starts), np.split(places[order], starts), strict=True))


def _without_each_group(
    stats: Stats, ranked: Sequence[tuple[NDArray[np.intp], NDArray[np.intp]]], area: int, group_count: int
) -> Floats:
    """Give [1 + group_count, classes, THRESHOLDS]. The first leaves out no picture."""
    groups = 1 + stats["order"].argsort().argsort() * group_count // len(stats["order"])
    truths = stats["truths"][..., area]
    left_out = np.zeros((2 + group_count, truths.shape[1]), np.int64)
    np.add.at(left_out, groups, truths)
    objects = left_out.sum(axis=0) - left_out[: 1 + group_count]
    precisions = np.full((*objects.shape, THRESHOLDS), np.nan)
    for label in np.flatnonzero(objects[0]).tolist():
        rows, places = ranked[label]
        hits, misses = (stats[name][rows, places, area] for name in ("hits", "misses"))
        precisions[:, label] = _of_one_class(hits, misses, groups[rows], objects[:, label])
    return precisions


def _of_one_class(
    hits: NDArray[Any], misses: NDArray[Any], groups: NDArray[Any], objects: NDArray[np.int64]
) -> Floats:
    """Give [groups, THRESHOLDS] from a class's detections, by falling score, and its objects without each."""
    is_step = hits > 0  # the curve can rise only at a hit
    steps: NDArray[Any] = np.cumsum(is_step) - is_step
    step_count = int(is_step.sum())
    counts = steps < step_count
    cells = groups[counts] * step_count + steps[counts]

    def so_far(outcomes: NDArray[Any]) -> Floats:
        """Count the outcomes up to each step, without each group: [groups, steps]."""
        sums = np.bincount(cells, outcomes, (len(objects) + 1) * step_count).reshape(len(objects) + 1, -1)
        return np.asarray((sums.sum(axis=0) - sums[:-1]).cumsum(axis=1))

    precisions = np.zeros((len(objects), THRESHOLDS))
    hits, misses = hits[counts], misses[counts]
    for bit in range(THRESHOLDS if step_count else 0):
        true, false = so_far(hits >> bit & 1), so_far(misses >> bit & 1)
        envelope = np.maximum.accumulate((true / np.maximum(true + false, 1))[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, true / np.maximum(objects, 1)[:, None], side="right")
        precisions[:, bit] = (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1) / len(_RECALLS)
    return np.where(objects[:, None] > 0, precisions, np.nan)
