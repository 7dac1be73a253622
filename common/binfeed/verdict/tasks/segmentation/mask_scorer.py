"""Counts a segmenter's pixels against the masks as they come, and doubts masks that do not fit it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import non_finite_fault
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Geometry, Mask
from binfeed.core.target_files import MOST_CLASSES, read_mask
from binfeed.verdict.tasks.maps import MapScorer
from binfeed.verdict.tasks.segmentation.class_maps import classes_at, classes_of_mask, holds_numbers
from binfeed.verdict.tasks.task import DOUBTFUL_LABELS, Scoring

_FAR_BETTER = 0.1, 0.2  # of mIoU: twice as good, within these gains
_NEARLY_ALL = 0.9
_GLIMPSE_VALUES = 1024
_MAP_THEM = "Give --class-map a line for each value in the masks with its class, or --ignore-index"


class MaskScorer(MapScorer):
    """Where the scores are too large to keep, it stores each pixel's class, at the tensor's size at least."""

    target_type = Mask
    _offset = 0

    def __init__(self, sample_output: NDArray[Any], scoring: Scoring) -> None:
        super().__init__(scoring)
        channels, *shape = (planes := self.planes(sample_output)).shape
        self._class_count = None if holds_numbers(planes) else max(channels, 2)
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._glimpses: list[NDArray[Any]] = []
        if self.is_labelled or not scoring.batch_set.class_names:
            self.class_names = scoring.batch_set.class_names or scoring.model_classes
        if not scoring.can_keep(sample_output.nbytes):
            self.reduced = np.zeros(
                np.maximum(shape, self.size), np.uint8 if 1 < channels <= 256 else np.uint16
            )

    def to_store(self, rows: NDArray[Any], first: int) -> NDArray[Any]:
        if self.reduced is None:
            return super().to_store(rows, first)
        if not np.isfinite([rows.min(), rows.max()]).all():
            raise BinfeedError(
                f"The model gave {non_finite_fault(rows, self.scoring.batch_set.sources[first:])}, which "
                "have no classes. Look for an overflow if it runs in float16."
            )
        super().to_store(rows, first)
        step = -(-rows[0].size // _GLIMPSE_VALUES) | 1  # odd, so that it does not stay in one column
        self._glimpses[first:] = [each.flat[::step][None] for each in rows]
        return np.array(
            [classes_at(self.planes(each), self.reduced.shape) for each in rows], self.reduced.dtype
        )

    def as_given(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored if self.reduced is None else np.array(self._glimpses)

    def measure(self, planes: NDArray[Any], target: Any, geometry: Geometry) -> Mapping[str, Any]:
        truth, self._offset = read_mask(target), target.offset
        classes, part = classes_of_mask(planes, geometry, self.size, truth.shape)
        height, width = int(truth.max()) + 2, min(int(classes.max(initial=0)), MOST_CLASSES) + 1
        cells = (truth[part] + 1).astype(np.intp) * width + np.minimum(classes, MOST_CLASSES)
        confusion = np.bincount(cells.ravel(), minlength=height * width).reshape(height, width)[1:]
        for label, predicted in np.argwhere(confusion).tolist():
            self._confusion[label, predicted] += int(confusion[label, predicted])
        return {
            "both": confusion.diagonal().copy(),
            "labelled": confusion.sum(1),
            "predicted": confusion.sum(0),
        }

    def stacked(self, values: list[Any]) -> NDArray[Any]:
        width = 1 + max((label for label, _ in self._confusion), default=0)
        return np.array([np.pad(each[:width], (0, max(0, width - len(each)))) for each in values], np.int32)

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        super().review(outputs)
        if self.no_accuracy_reason:
            return
        if not self._confusion:
            self.no_accuracy_reason = "every pixel of the masks is ignored"
            return
        confusion = np.zeros((1 + max(map(max, self._confusion)),) * 2)
        confusion[tuple(zip(*self._confusion, strict=True))] = list(self._confusion.values())
        labels = np.flatnonzero(confusion.any(axis=1))
        if len(labels) == 1:
            finding = f"The masks have only the class {labels[0]}, beside any pixels that are ignored."
            way_out = "If 255 marks the object, pass --class-map binary"
            self.withhold(DOUBTFUL_LABELS, "the masks have only one class", finding, way_out)
        elif better := _better_numbering(confusion, labels, self._offset):
            premise, finding, way_out = better
            self.withhold(DOUBTFUL_LABELS, f"the predictions fit far better if {premise}", finding, way_out)
            self.label_fault = premise if self.no_accuracy_reason else None
        elif self._class_count and labels[-1] >= self._class_count:
            finding = f"The masks have classes up to {labels[-1]}, and the model has {self._class_count}."
            way_out = f"{_MAP_THEM}, or --task image if they are pictures"
            self.withhold(DOUBTFUL_LABELS, "the masks' classes are not the model's", finding, way_out)


def _better_numbering(
    confusion: NDArray[np.float64], labels: NDArray[np.intp], offset: int
) -> tuple[str, str, str] | None:
    """Find a numbering of the masks that fits far better. Gives it in words, the evidence and the way out."""
    from scipy.optimize import linear_sum_assignment

    ious = (confusion / np.maximum(confusion.sum(0) + confusion.sum(1)[:, None] - confusion, 1))[labels]
    rows, best = linear_sum_assignment(ious, maximize=True)
    as_given, at_best = ious[rows, labels].mean(), ious[rows, best].mean()
    if at_best - as_given < np.clip(as_given, *_FAR_BETTER):
        return None
    premise, way_out = "the masks' classes are in another order", _MAP_THEM
    for shift in (-1, 1):
        if np.average(best - labels == shift, weights=ious[rows, best]) > _NEARLY_ALL:
            premise = f"{shift:+} is added to the masks' classes"
            way_out = f"If so, pass --label-offset {offset + shift}"
    return premise, f"mIoU is {as_given:.1%}, and would be about {at_best:.1%} if {premise}.", way_out
