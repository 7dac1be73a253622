"""One picture's detections as a run stores them, and the forms in which models write a box."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.boxes import Objects
from binfeed.core.decoding import FORMS, UNITS
from binfeed.core.sample import Geometry, Sample

Floats = NDArray[np.float64]

COLUMNS = 10
"""Of a stored detection: its corners, score and class, and the four numbers that the model gave for it."""
CLASS_COLUMN = 5
CONFIDENT = 0.25
"""The score from which applications commonly show a box."""


class Detections(NamedTuple):
    """One picture's detections, by falling score.

    Attributes:
        corners: [boxes, left top right bottom], in the picture's pixels.
        stated: The same boxes as the model gave them, so that another `BoxFormat` can be tried.
    """

    corners: Floats
    scores: Floats
    labels: NDArray[np.int64]
    stated: Floats

    @classmethod
    def of(cls, stored: NDArray[Any]) -> Self:
        """Read [boxes, COLUMNS], in which the class of a row of padding is -1."""
        rows = np.asarray(stored[stored[:, CLASS_COLUMN] >= 0], np.float64)
        return cls(rows[:, :4], rows[:, 4], rows[:, CLASS_COLUMN].astype(np.int64), rows[:, 6:])

    def where(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.corners[chosen], self.scores[chosen], self.labels[chosen], self.stated[chosen])

    @property
    def confident(self) -> Self:
        return self.where(self.scores >= CONFIDENT)


class Truths(NamedTuple):
    """One picture's labelled objects. `corners` are in its pixels."""

    corners: Floats
    labels: NDArray[np.int64]
    areas: Floats
    crowds: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: Sample) -> Self:
        assert isinstance(sample.target, Objects)
        boxes = sample.target.in_pixels(*sample.geometry[:2]) if sample.geometry else sample.target.boxes
        rows = [
            (*box[:5], box.width * box.height if box.area is None else box.area, box.crowd) for box in boxes
        ]
        table = np.array(rows, np.float64).reshape(-1, 7)
        return cls(
            to_corners(table[:, 1:5], "xywh"), table[:, 0].astype(np.int64), table[:, 5], table[:, 6] > 0
        )


class BoxFormat(NamedTuple):
    """What a model's four numbers for a box mean: one of FORMS, in one of UNITS."""

    form: str
    units: str

    def __str__(self) -> str:
        return f"{self.form},{self.units}"

    @classmethod
    def every(cls) -> Iterator[Self]:
        return (cls(form, units) for units in UNITS for form in FORMS)

    def corners(self, stated: Floats, geometry: Geometry, size: tuple[int, int]) -> Floats:
        """Give the boxes' corners in the picture's pixels. `size` is the tensor's height and width."""
        corners = to_corners(stated, self.form)
        if self.units == "picture":
            return corners
        if self.units == "picture-normalized":
            return corners * ((geometry.width, geometry.height) * 2)
        return geometry.to_picture(corners * (size[::-1] * 2) if self.units == "normalized" else corners)


def whole_tensor(size: tuple[int, int]) -> Geometry:
    """Give the geometry of a sample that has none: its tensor stands for the picture."""
    return Geometry(*size, 0, 0, *size)


def to_corners(boxes: Floats, form: str) -> Floats:
    first, second = boxes[:, :2], boxes[:, 2:]
    if form == "yxyx":
        return boxes[:, [1, 0, 3, 2]]
    if form == "xywh":
        return np.hstack([first, first + second])
    if form == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return boxes


def to_xywh(corners: Floats) -> Floats:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def box_iou(corners: Floats, others: Floats, crowds: NDArray[np.bool_] | None = None) -> Floats:
    """Give [corners, others]. With one of the `crowds`, it is the share of a box that lies within it."""
    from hotcoco.primitives import bbox_iou

    if not (len(corners) and len(others)):
        return np.zeros((len(corners), len(others)))
    return bbox_iou(
        to_xywh(corners), to_xywh(others), np.zeros(len(others), bool) if crowds is None else crowds
    )
