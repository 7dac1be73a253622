"""Turns a segmenter's planes into each pixel's class, at the size of a mask or of another map."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import SingleValue
from binfeed.core.sample import Geometry
from binfeed.verdict.tasks.maps import Size, picture_area

Classes = NDArray[np.uint16]


class _Axis(NamedTuple):
    """For each pixel along one axis: the cells before and after it, and the weight of the second."""

    before: NDArray[np.intp]
    after: NDArray[np.intp]
    weight: NDArray[np.float32]

    @classmethod
    def at(cls, centres: NDArray[np.float64], cells: slice) -> "_Axis":
        """`centres` are in cells from the map's edge. Only `cells` are read, as after a crop."""
        places = (centres - 0.5).round(6).clip(cells.start, cells.stop - 1)
        before = places.astype(np.intp)
        return cls(before, np.minimum(before + 1, cells.stop - 1), (places - before).astype(np.float32))

    @property
    def nearest(self) -> NDArray[np.intp]:
        return np.where(self.weight < 0.5, self.before, self.after)

    def blend(self, plane: NDArray[Any], axis: int) -> NDArray[Any]:
        """Resize bilinearly along `axis`, as torch does without align_corners."""
        if not self.weight.any():
            is_all = np.array_equal(self.before, range(plane.shape[axis]))
            return plane if is_all else plane.take(self.before, axis)
        weight, plane = np.expand_dims(self.weight, 1 - axis), plane.astype(np.float32, copy=False)
        return np.asarray(
            plane.take(self.before, axis) * (1 - weight) + plane.take(self.after, axis) * weight
        )


def classes_at(planes: NDArray[Any], shape: tuple[int, ...]) -> Classes:
    """Give the classes of a map of this shape, which covers what the planes do."""
    rows, columns = (
        _Axis.at((np.arange(side) + 0.5) * cells / side, slice(0, cells))
        for side, cells in zip(shape, planes.shape[1:], strict=True)
    )
    return _classes(planes, rows, columns)


def classes_of_mask(
    planes: NDArray[Any], geometry: Geometry, size: Size, shape: tuple[int, ...]
) -> tuple[Classes, tuple[slice, slice]]:
    """Give the classes for a picture's mask of this shape, and the part of it that a tensor of `size` has."""
    spans = (geometry.top, geometry.box_height), (geometry.left, geometry.box_width)
    area, axes, parts = picture_area(geometry, size, planes.shape[1:]), [], []
    for axis, (start, length) in enumerate(spans):
        centres = start + (np.arange(shape[axis]) + 0.5) * length / shape[axis]
        parts.append(part := slice(*np.searchsorted(centres, (0, size[axis]))))
        axes.append(_Axis.at(centres[part] * planes.shape[1 + axis] / size[axis], area[axis]))
    return _classes(planes, *axes), (parts[0], parts[1])


def holds_numbers(planes: NDArray[Any]) -> bool:
    """Whether they are one plane of class numbers, and not scores."""
    return len(planes) == 1 and (planes.dtype.kind != "f" or SingleValue.of(planes) is SingleValue.NUMBER)


def _classes(planes: NDArray[Any], rows: _Axis, columns: _Axis) -> Classes:
    if holds_numbers(planes):
        numbers = planes[0].take(rows.nearest, 0).take(columns.nearest, 1)
        return np.asarray(numbers.astype(np.int32), np.uint16)  # a float's -1 has no unsigned form
    resized = (rows.blend(columns.blend(plane, 1), 0) for plane in planes)
    return (
        _best(resized) if len(planes) > 1 else SingleValue.of(planes).classes(next(resized)).astype(np.uint16)
    )


def _best(planes: Iterable[NDArray[Any]]) -> Classes:
    """Give the argmax, holding one resized plane at a time."""
    for label, plane in enumerate(planes):
        if not label:
            highest, classes = plane.copy(), np.zeros(plane.shape, np.uint16)
        else:
            np.maximum(classes, (plane > highest) * np.uint16(label), out=classes)
            np.maximum(highest, plane, out=highest)
    return classes
