"""Calls the kernel safely, once it has been shown to give the installed Pillow's bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.images.geometry import Axis, Placement, resize_and_crop
from binfeed.images.kernel import BLOCK, FILTERS, LANES, table_width
from binfeed.images.kernel.machine_code import load_kernel
from binfeed.images.tensor import Scratch, TensorFormat, noise
from binfeed.recipes.recipe import Interpolation

PassOrder = Callable[[Axis, Axis], bool]
"""Whether the vertical pass runs first. Pixels are rounded between the passes, so the order changes bytes."""

# Height, width, and both resized: either side of each rule's edges, shrinking, enlarging and unchanged.
_PROBES = (
    (75, 100, 47, 62),
    (100, 50, 60, 30),
    (101, 50, 60, 30),
    (100, 30, 70, 45),
    (20, 30, 41, 61),
    (40, 10, 42, 70),
    (40, 64, 40, 37),
    (500, 5, 90, 9),
    (501, 5, 90, 9),
)


class Resizer:
    """Resizes, crops and normalises pictures with the kernel. Each thread has buffers of its own."""

    def __init__(self, interpolation: Interpolation, tensor: TensorFormat, pass_order: PassOrder) -> None:
        self._filter_index = FILTERS.index(interpolation)
        self._vertical_first = pass_order
        self._resample = load_kernel()
        self._table = np.ascontiguousarray(tensor.table)
        first, second, _ = tensor.colours.tolist()
        self._look_up = (self._table.ctypes.data, self._table.itemsize, first, second - first)
        self._pixels, self._row_taps, self._column_taps = Scratch(), Scratch(), Scratch()
        self._strips, self._between, self._planes = Scratch(), Scratch(), Scratch()

    def room_for(self, height: int, width: int, colours: int) -> NDArray[np.uint8]:
        """Give a buffer to decode into, which saves `store` a copy. It has the spare strip that is read."""
        return self._pixels.take((height + LANES) * width * colours + LANES)

    def store(self, pixels: NDArray[np.uint8], placement: Placement, area: NDArray[Any]) -> None:
        """Resize, crop and normalise `pixels` [height, width, 1 or 3] into `area` [3, height, width]."""
        rows, columns = placement
        colours = pixels.shape[2]
        expected = (rows.source, columns.source, 3, rows.kept, columns.kept, self._table.itemsize)
        if (*pixels.shape[:2], *area.shape, area.itemsize) != expected:
            raise ValueError("these pixels and this area do not fit the placement")
        source_bytes, planar_bytes = columns.source * colours, columns.kept * colours
        vertical_first = self._vertical_first(rows, columns)
        between = (rows.kept, source_bytes) if vertical_first else (rows.source, planar_bytes)
        # Named, so that they outlive the call: a huge picture's buffers belong to nothing else.
        room = self._with_room(pixels)
        row_width, column_width = (table_width(axis, self._filter_index) for axis in placement)
        row_taps = self._row_taps.take(4 * rows.kept * row_width)
        column_taps = self._column_taps.take(4 * columns.kept * column_width)
        strips = self._strips.take((source_bytes + planar_bytes + 2 * BLOCK) * LANES)
        middle, pitch = _padded(self._between, *between)
        final, final_pitch = _padded(self._planes, rows.kept, planar_bytes)
        self._resample(
            *(room.ctypes.data, colours, self._filter_index, vertical_first),
            *(*rows[:4], row_taps.ctypes.data, row_width),
            *(*columns[:4], column_taps.ctypes.data, column_width),
            *(strips.ctypes.data, middle.ctypes.data, pitch, final.ctypes.data, final_pitch),
            *self._look_up,
            *(area.ctypes.data, *area.strides),
        )

    def _with_room(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        room = self.room_for(*pixels.shape)
        if room.ctypes.data != pixels.ctypes.data or not pixels.flags.c_contiguous:
            room[: pixels.size].reshape(pixels.shape)[...] = pixels
        return room


def _padded(scratch: Scratch, height: int, width: int) -> tuple[NDArray[np.uint8], int]:
    """Take rows with room for whole vectors to the right and a whole strip below. Gives their pitch too."""
    pitch = -(-width // LANES) * LANES
    return scratch.take((height + LANES) * pitch), pitch


def checked_resizer(interpolation: Interpolation, tensor: TensorFormat) -> Resizer | None:
    """Find the pass order that gives the installed Pillow's bytes on every probe. None if no order does."""
    candidates = (Resizer(interpolation, tensor, order) for order in _PASS_ORDERS)
    return next((resizer for resizer in candidates if _passes_probes(resizer, interpolation, tensor)), None)


def _passes_probes(resizer: Resizer, interpolation: Interpolation, tensor: TensorFormat) -> bool:
    for index, (height, width, resized_height, resized_width) in enumerate(_PROBES):
        pixels = noise(height, width, 3 if index else 1)
        placement = Placement(
            Axis(height, resized_height, 2, resized_height - 3, 0),
            Axis(width, resized_width, 1, resized_width - 2, 0),
        )
        expected, actual = np.zeros((2, 3, resized_height - 3, resized_width - 2), tensor.table.dtype)
        tensor.store(resize_and_crop(pixels, placement, interpolation), expected)
        resizer.store(pixels, placement, actual)
        if actual.tobytes() != expected.tobytes():
            return False
    return True


def _when_height_shrinks_most(rows: Axis, columns: Axis) -> bool:
    return rows.source - rows.resized > max(0, 2 * (columns.source - columns.resized))


def _when_very_tall(rows: Axis, columns: Axis) -> bool:
    return rows.source > 100 * columns.source and rows.resized < rows.source


def _never(rows: Axis, columns: Axis) -> bool:
    return False


# The rules that Pillow has had, newest first.
_PASS_ORDERS: tuple[PassOrder, ...] = (_when_height_shrinks_most, _when_very_tall, _never)
