"""Calls the kernel safely, once it has been shown to give the installed Pillow's bytes."""

import math
import struct
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.data.images.kernel import ARGUMENTS, CACHE_LINE, FILTERS, LANES, PAIR_BYTES, SUPPORT, WEIGHTS
from binfeed.data.images.kernel.machine_code import host_cpu, load_kernel
from binfeed.recipes.apply import resize_and_crop
from binfeed.recipes.placement import KEPT_SIZES, Axis, Placement
from binfeed.recipes.recipe import Interpolation
from binfeed.recipes.tensor import Scratch, TensorFormat, noise

PassOrder = Callable[[Axis, Axis], bool]
"""Whether the vertical pass runs first. Pixels are rounded between the passes, so the order changes bytes."""
Shape = tuple[int, ...]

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


class _Plan(NamedTuple):
    """What the kernel needs for a size of picture. It is kept, since working it out holds the GIL."""

    arguments: bytes
    scratch_bytes: int


class Resizer:
    """Resizes, crops and normalises pictures with the kernel. Each thread has buffers of its own."""

    def __init__(self, interpolation: Interpolation, tensor: TensorFormat, pass_order: PassOrder) -> None:
        self._filter_index = FILTERS.index(interpolation)
        self._vertical_first = pass_order
        self._resample = load_kernel(*host_cpu())
        self._tensor = tensor
        self._pixels, self._scratch = Scratch(), Scratch()
        self._thread = threading.local()
        self._plan = lru_cache(KEPT_SIZES)(self._make_plan)

    def room_for(self, height: int, width: int, colours: int) -> NDArray[np.uint8]:
        """Give an array to decode into, which saves `store` a copy. A spare strip, which is read, follows."""
        buffer = self._pixels.take((height + LANES) * width * colours + 3 * LANES)
        room: NDArray[np.uint8] = np.ndarray((height, width, colours), np.uint8, buffer)
        self._thread.room = room
        return room

    def store(self, pixels: NDArray[np.uint8], placement: Placement, area: NDArray[Any]) -> None:
        """Resize, crop and normalise `pixels` [height, width, 1 or 3] into `area` [3, height, width]."""
        plan = self._plan(placement, pixels.shape, area.shape, area.strides, area.dtype)
        if pixels is not getattr(self._thread, "room", None):
            self.room_for(*pixels.shape)[...] = pixels
        scratch = self._scratch.take(plan.scratch_bytes)
        self._resample(self._pixels.address, area.ctypes.data, self._scratch.address, plan.arguments)
        del scratch, self._thread.room  # a huge picture's buffers belonged to nothing else

    def _make_plan(
        self, placement: Placement, given: Shape, shape: Shape, strides: Shape, dtype: np.dtype[Any]
    ) -> _Plan:
        (rows, columns), colours, table = placement, given[2], self._tensor.table
        expected = (rows.source, columns.source), (3, rows.kept, columns.kept), table.dtype
        if (given[:2], shape, dtype) != expected:
            raise ValueError("these pixels and this area do not fit the placement")
        vertical_first = self._vertical_first(rows, columns)
        inner, outer = (rows, columns) if vertical_first else (columns, rows)
        inner_width, inner_pairs = self._sizes(inner, ahead=LANES * inner.source / inner.resized + 4)
        outer_width, outer_pairs = self._sizes(outer, ahead=0)
        blocks = math.ceil(inner.kept / LANES)
        rings = (inner_pairs + outer_pairs * blocks) * PAIR_BYTES
        tables = 4 * (inner_width * inner.kept + outer_width * outer.kept)
        resized = 3 * blocks * LANES * (outer.kept if vertical_first else 1)
        formula, (first, second, _) = self._tensor.formula, (self._tensor.colours % colours).tolist()
        formula_address = formula.ctypes.data if formula is not None and strides[2] == 4 else 0
        arguments = (
            *(colours, colours * columns.source, vertical_first, self._filter_index),
            *(*inner[:4], inner_width, inner_pairs),
            *(*outer[:4], outer_width, outer_pairs),
            *strides,
            *(table.ctypes.data, table.itemsize, formula_address, first, second - first),
        )
        scratch_bytes = CACHE_LINE + rings + 3 * LANES * LANES + tables + resized
        return _Plan(struct.pack(f"{ARGUMENTS}n", *arguments), scratch_bytes)

    def _sizes(self, axis: Axis, ahead: float) -> tuple[int, int]:
        """Give the width of an axis's table of taps, and how many pairs its ring holds.

        That is a pixel's own, those of `ahead` more source pixels, and the LANES that are made at once.
        """
        pairs = 1 + math.ceil(SUPPORT[self._filter_index] * max(1.0, axis.source / axis.resized))
        held = min(pairs + math.ceil(ahead / 2), axis.source // 2 + 1) + LANES // 2
        return WEIGHTS + 2 * pairs, 1 << (held - 1).bit_length()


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
