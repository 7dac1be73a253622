"""How far two runs' confident boxes are the same, whatever their order. This needs no labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.boxes import CONFIDENT, Detections, box_iou
from binfeed.verdict.tasks.statistics import Agreement, clustered_interval

SAME_IOU, SAME_SCORE = 0.9, 0.1
_ROUNDING_IOU, _ROUNDING_SCORE = 0.999, 2e-4


class Partners(NamedTuple):
    """For each confident box of the reference and of the run, whether the other side has it too.

    The sides `are_equal` if those differ only by rounding, and so do the scores of all the others.
    """

    reference: NDArray[np.bool_]
    run: NDArray[np.bool_]
    are_equal: bool

    @property
    def alone(self) -> int:
        return int((~self.reference).sum() + (~self.run).sum())


def partners(before: Detections, after: Detections) -> Partners:
    """Pair one picture's boxes one to one. A confident box's partner may lie just under that score."""
    from hotcoco.primitives import lsap

    are_as_many = len(before.scores) == len(after.scores)
    score_alike = are_as_many and (np.abs(before.scores - after.scores) <= _ROUNDING_SCORE).all()
    before, after = (each.where(each.scores >= CONFIDENT - SAME_SCORE) for each in (before, after))
    ious, gaps = box_iou(before.corners, after.corners), np.abs(before.scores[:, None] - after.scores)
    ious[(before.corners[:, None] == after.corners).all(axis=2)] = 1  # even without an area
    fits = (before.labels[:, None] == after.labels) & (ious >= SAME_IOU) & (gaps <= SAME_SCORE)
    ours, theirs = before.scores >= CONFIDENT, after.scores >= CONFIDENT
    worth = fits * (ours[:, None] * 1.0 + theirs + ious - gaps)
    is_paired: NDArray[Any] = np.zeros(fits.shape, bool)
    if fits.any():
        is_paired[lsap(worth, maximize=True)] = True
    is_paired &= fits
    is_equal = is_paired & (ious >= _ROUNDING_IOU) & (gaps <= _ROUNDING_SCORE)
    are_equal = bool(score_alike and is_equal.sum(axis=1)[ours].all() and is_equal.sum(axis=0)[theirs].all())
    return Partners(is_paired.sum(axis=1)[ours] > 0, is_paired.sum(axis=0)[theirs] > 0, are_equal)


def box_agreement(pictures: Sequence[Partners]) -> Agreement:
    """Give the share of both sides' confident boxes that have a partner."""
    boxes = np.array([len(each.reference) + len(each.run) for each in pictures])
    paired = boxes - [each.alone for each in pictures]
    if not boxes.any():
        return Agreement("confident boxes", 1.0, (0.0, 1.0))
    interval = clustered_interval(
        paired[boxes > 0] / 2, boxes[boxes > 0] / 2
    )  # a pair is one piece of evidence
    return Agreement("confident boxes", float(paired.sum() / boxes.sum()), interval)
