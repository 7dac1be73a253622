"""Holds a detector's confident boxes against the labels, for a sign that its outputs are misread."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from binfeed.core.text import counted
from binfeed.verdict.tasks.detection.boxes import BoxFormat, Detections, Floats, Truths, box_iou
from binfeed.verdict.tasks.detection.numbering import Numbering, Numbers, better_numbering

_FEWEST_TELLING = 10  # objects
_FEW = 1 / 3  # of the confident boxes, which a sound detector mostly puts on objects


class Misreading(NamedTuple):
    """What would fit the labels far better, the evidence, and any words for --decoder that say so."""

    premise: str
    finding: str
    words: Mapping[str, str]


class Review:
    """Some `pictures` by their rows. `corners` turns one's four numbers for each box into its pixels."""

    def __init__(
        self,
        pictures: Mapping[int, tuple[Detections, Truths]],
        corners: Callable[[Floats, int, BoxFormat], Floats],
        box_format: BoxFormat,
    ) -> None:
        self._pictures, self._corners, self._format = pictures, corners, box_format
        self._found = self._found_objects(box_format)
        self.finds_few = len(self._found) < _FEW * sum(len(boxes.scores) for boxes, _ in pictures.values())

    def of_boxes(self) -> Misreading | None:
        if not self.finds_few:
            return None
        counts = {each: len(self._found_objects(each)) for each in BoxFormat.every()}
        if counts[best := max(counts, key=counts.__getitem__)] < max(_FEWEST_TELLING, 2 * len(self._found)):
            return None
        finding = (
            f"As {self._format}, the model's confident boxes cover {counted(len(self._found), 'object')}, "
            f"and as {best} they would cover {counts[best]:,}."
        )
        return Misreading(f"the boxes are {best}", finding, best._asdict())

    def of_classes(self, chosen: Numbering, usual: Mapping[str, Numbers]) -> Misreading | None:
        if (better := better_numbering(chosen, usual, *self._found.T)) is None:
            return None
        word, finding = better
        premise = f"the classes are numbered {word or 'in another order'}"
        return Misreading(premise, finding, {"numbering": word} if word else {})

    def _found_objects(self, box_format: BoxFormat) -> Numbers:
        """Give [objects, the model's class and their own], for those that a confident box covers."""
        pairs = [np.zeros((0, 2), np.int64)]
        for row, (boxes, truths) in self._pictures.items():
            covers = box_iou(self._corners(boxes.stated, row, box_format), truths.corners) >= 0.5
            if len(objects := np.flatnonzero(covers.any(axis=0) & ~truths.crowds)):
                best = covers[:, objects].argmax(axis=0)
                pairs.append(np.column_stack([boxes.labels[best], truths.labels[objects]]))
        return np.concatenate(pairs)
