"""Splits a detector's loss by class and size, and into missed, misplaced, misclassified and false boxes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.sections import Table
from binfeed.verdict.tasks.detection.average_precision import mean_ap, precisions_by_area
from binfeed.verdict.tasks.detection.boxes import CONFIDENT, Detections, Floats, Truths, box_iou, to_xywh
from binfeed.verdict.tasks.detection.matching import AREAS
from binfeed.verdict.tasks.task import Stats

_KINDS = ("missed", "misplaced", "misclassified", "false")
_MISSED, _MISPLACED, _MISCLASSIFIED, _FALSE, _FOUND = range(5)
_WELL_PLACED, _SAME_OBJECT, _NEAR = 0.75, 0.5, 0.1  # IoUs
_LISTED_CLASSES = 10
_LEGEND = (
    f"Mistakes are the run's, among boxes that score {CONFIDENT} or more, with the change from the "
    f"reference in brackets. An object is misplaced if its class's box has an IoU of {_NEAR} to "
    f"{_WELL_PLACED}, misclassified if only another class's covers it, and else missed. Any other box is "
    "false."
)


class Mistakes(NamedTuple):
    """A row for each labelled object and each false box: its picture, class, area and kind of mistake."""

    pictures: NDArray[np.int64]
    labels: NDArray[np.int64]
    areas: Floats
    kinds: NDArray[np.int64]
    picture_count: int

    @classmethod
    def of(cls, detections: Sequence[Detections], truths: Sequence[Truths]) -> Self:
        each = [_of_one_picture(found.confident, own) for found, own in zip(detections, truths, strict=True)]
        pictures = np.repeat(np.arange(len(each)), [len(labels) for labels, _, _ in each])
        labels, areas, kinds = map(np.concatenate, zip(*each, strict=True))
        return cls(pictures, labels, areas, kinds, len(each))

    @property
    def per_picture(self) -> Floats:
        return np.bincount(self.pictures, self.kinds != _FOUND, self.picture_count).astype(np.float64)


def _of_one_picture(found: Detections, truths: Truths) -> tuple[NDArray[Any], ...]:
    """Give each object its best free box, the well-placed ones first."""
    ious = box_iou(found.corners, truths.corners, truths.crowds)
    is_same = found.labels[:, None] == truths.labels
    kinds, is_free = np.full(len(truths.labels), _MISSED), np.ones(len(found.labels), bool)
    for kind, fits in (
        (_FOUND, is_same & (ious >= _WELL_PLACED)),
        (_MISPLACED, is_same & (ious >= _SAME_OBJECT)),
        (_MISCLASSIFIED, ~is_same & (ious >= _SAME_OBJECT)),
        (_MISPLACED, is_same & (ious >= _NEAR)),
    ):
        for box, truth in np.argwhere(fits & ~truths.crowds).tolist():
            if is_free[box] and kinds[truth] == _MISSED:
                is_free[box], kinds[truth] = False, kind
    is_false = is_free & ~(is_same & truths.crowds & (ious >= _SAME_OBJECT)).any(axis=1)
    counts = ~truths.crowds
    return (
        np.concatenate([truths.labels[counts], found.labels[is_false]]),
        np.concatenate([truths.areas[counts], to_xywh(found.corners[is_false])[:, 2:].prod(axis=1)]),
        np.concatenate([kinds[counts], np.full(is_false.sum(), _FALSE)]),
    )


def loss_tables(
    stats: tuple[Stats, Stats], mistakes: tuple[Mistakes, Mistakes], title: Callable[[int], str]
) -> list[Table]:
    def cells(precisions: Sequence[Floats], chosen: Sequence[NDArray[np.bool_]]) -> dict[str, str]:
        before, after = (mean_ap(each) or 0.0 for each in precisions)
        was, now = (
            np.bincount(side.kinds[rows], minlength=_FOUND + 1)
            for side, rows in zip(mistakes, chosen, strict=True)
        )
        row = {"objects": f"{now.sum() - now[_FALSE]:,}", "reference": f"{before:.2%}", "run": f"{after:.2%}"}
        row["points"] = f"{100 * (after - before):+.2f}"
        return row | {kind: f"{now[n]:,} ({now[n] - was[n]:+,})" for n, kind in enumerate(_KINDS)}

    by_area = list(map(precisions_by_area, stats))
    by_size, precisions = [], {area: [side[area] for side in by_area] for area in AREAS}
    has_objects = ~np.isnan(precisions["all"][0][:, 0])
    for area, (lowest, highest) in AREAS.items():
        if mean_ap(precisions[area][0]) is not None:
            chosen = [
                (side.areas >= lowest)
                & (side.areas < highest)
                & np.isin(side.labels, np.flatnonzero(has_objects))
                for side in mistakes
            ]
            by_size.append({"size": area} | cells(precisions[area], chosen))
    losses = np.nan_to_num((precisions["all"][0] - precisions["all"][1]).mean(axis=1))
    by_class = [
        {"class": title(label)}
        | cells([side[label] for side in precisions["all"]], [side.labels == label for side in mistakes])
        for label in np.argsort(-losses, kind="stable")[:_LISTED_CLASSES].tolist()
        if losses[label] >= 5e-5
    ]
    return [
        Table("mAP and mistakes by size", by_size, [_LEGEND], text_columns=1),
        Table("Classes whose AP fell most", by_class, text_columns=1),
    ]
