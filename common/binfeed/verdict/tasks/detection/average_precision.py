"""COCO's average precision from matched detections, and its interval by a jackknife over the pictures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.boxes import Floats
from binfeed.verdict.tasks.detection.matching import AREAS, THRESHOLDS
from binfeed.verdict.tasks.task import Stats

_RECALLS = np.linspace(0, 1, 101)
_MOST_GROUPS = 50


def average_precisions(stats: Stats, area: str = "all") -> Floats:
    """Give [classes, THRESHOLDS]. A class without an object of that size is NaN."""
    return np.asarray(_without_each_group(stats, area, 0)[0])


def mean_ap(precisions: Floats) -> float | None:
    return None if np.isnan(precisions).all() else float(np.nanmean(precisions))


def jackknife(stats: Stats) -> Floats:
    """Give each class's AP, [1 + groups, classes]: of all the pictures, then without each group of them."""
    return np.asarray(_without_each_group(stats, "all", min(len(stats["order"]), _MOST_GROUPS)).mean(axis=2))


def _without_each_group(stats: Stats, area: str, group_count: int) -> Floats:
    """Give [1 + group_count, classes, THRESHOLDS]. The first leaves out no picture."""
    index = list(AREAS).index(area)
    # Neighbours stay together, so that the frames of one video do not pass for independent pictures.
    groups = 1 + stats["order"].argsort().argsort() * group_count // len(stats["order"])
    truths = stats["truths"][..., index]
    left_out = np.zeros((2 + group_count, truths.shape[1]), np.int64)
    np.add.at(left_out, groups, truths)
    objects = left_out.sum(axis=0) - left_out[: 1 + group_count]

    rows, places = np.nonzero(stats["labels"] >= 0)
    labels = stats["labels"][rows, places]
    order = np.lexsort((stats["order"][rows], -stats["scores"][rows, places], labels))
    rows, places, starts = (
        rows[order],
        places[order],
        np.searchsorted(labels[order], range(truths.shape[1] + 1)),
    )
    precisions = np.full((*objects.shape, THRESHOLDS), np.nan)
    for label in np.flatnonzero(objects[0]):
        own = slice(starts[label], starts[label + 1])
        hits, misses = (stats[name][rows[own], places[own], index] for name in ("hits", "misses"))
        precisions[:, label] = _of_one_class(hits, misses, groups[rows[own]], objects[:, label])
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
