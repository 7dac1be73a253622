"""The kernel's source: Pillow's two resampling passes over the crop alone, then the normalisation.

numba turns it into LLVM code that needs neither Python nor numba to run. The first pass runs along the inner
axis, on a strip of LANES lines at a time. The second runs along the outer axis as soon as it has the lines
that it needs. Both read their pixels as pairs (see PAIR_BYTES) from small rings, which stay in the cache.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import carray
from numpy.typing import NDArray

from binfeed.data.images.kernel import (
    CACHE_LINE,
    COUNT,
    FILTERS,
    LANES,
    PAIR_BYTES,
    START,
    SUPPORT,
    WEIGHTS,
)
from binfeed.data.images.kernel.vectors import (
    LOW_BITS,
    WEIGHT_BITS,
    arguments_at,
    look_up,
    normalise,
    pair_columns,
    pair_rows,
    pair_square,
    pointer,
    prefetch,
    weighted_sum,
)

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing may raise or allocate: both would call into numba's runtime.
_OPTIONS = {"error_model": "numpy", "boundscheck": False}

_NEAREST, _BOX, _BILINEAR, _HAMMING, _BICUBIC = map(
    FILTERS.index, ("nearest", "box", "bilinear", "hamming", "bicubic")
)
_HAMMING_A, _HAMMING_B = float(np.float32(0.54)), float(np.float32(0.46))
_SUPPORT = np.array(SUPPORT)  # indexing a tuple could raise, and the kernel runs without Python
_ONE, _LOW_MASK = 1 << WEIGHT_BITS, (1 << LOW_BITS) - 1


def _inlined(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, forceinline=True, **unwrapped, **_OPTIONS))


@cache
def llvm_code() -> tuple[str, str]:
    """Compile `kernel`, and give the optimised LLVM module and the function's name in it."""
    compiled = numba.cfunc(numba.void(*[numba.intp] * 4), **_OPTIONS)(kernel)
    return compiled.inspect_llvm(), compiled.native_name


def kernel(pixels: int, area: int, scratch: int, arguments: int) -> None:
    """Resize, crop and normalise one picture into `lines` lines of `length` pixels.

    An axis's `width` is that of its table of taps, and `pairs` the size of its ring, a power of two.
    Values of `size` bytes are stored `step` apart. `formula` is 0 unless it applies.
    Buffers are addresses, and resizer.py sees to their room.
    """
    (
        colours, stride, vertical_first, filter_index,
        inner_source, inner_resized, inner_first, length, inner_width, inner_pairs,
        outer_source, outer_resized, outer_first, lines, outer_width, outer_pairs,
        channel_stride, row_stride, step,
        table, size, formula, first_colour, colour_step,
    ) = arguments_at(arguments)  # fmt: skip
    blocks = (length + LANES - 1) // LANES
    pitch = blocks * PAIR_BYTES
    inner_ring = (scratch + CACHE_LINE - 1) & -CACHE_LINE
    outer_ring = inner_ring + inner_pairs * PAIR_BYTES
    squares = outer_ring + outer_pairs * pitch
    inner_table = squares + 3 * LANES * LANES
    outer_table = inner_table + 4 * length * inner_width
    resized = outer_table + 4 * lines * outer_width

    inner_taps = carray(pointer(inner_table), (length, inner_width), np.int32)
    outer_taps = carray(pointer(outer_table), (lines, outer_width), np.int32)
    exact = carray(pointer(inner_ring), inner_width + outer_width, np.float64)  # the rings are still free
    inner_origin = _fill_taps(inner_taps, exact, filter_index, inner_source, inner_resized, inner_first)
    outer_origin = _fill_taps(outer_taps, exact, filter_index, outer_source, outer_resized, outer_first)
    inner_step, outer_step = (stride, colours) if vertical_first else (colours, stride)
    corner = pixels + inner_origin * inner_step + outer_origin * outer_step

    paired, plane = 0, blocks * LANES
    for index in range(lines):
        while paired < outer_taps[index, START] + outer_taps[index, COUNT]:
            target, strip = (
                outer_ring + (paired & (outer_pairs - 1)) * pitch,
                corner + 2 * paired * outer_step,
            )
            _first_pass(
                target, pitch, strip, stride, colours, vertical_first,
                inner_taps, inner_ring, inner_pairs, squares,
            )  # fmt: skip
            paired += LANES // 2
        line = resized + index * 3 * plane if vertical_first else resized
        taps = outer_table + index * outer_taps.strides[0]
        for block in range(blocks):
            ring = outer_ring + block * PAIR_BYTES
            weighted_sum(colours, line + block * LANES, plane, ring, pitch, outer_pairs - 1, taps)
            for channel in range(0 if vertical_first else 3):
                prefetch(area + channel * channel_stride + (index + 1) * row_stride + block * LANES * step)
        if vertical_first:
            continue
        done = length // LANES * LANES if formula else 0
        for channel in range(3):
            source = line + (first_colour + channel * colour_step) * plane
            target = area + channel * channel_stride + index * row_stride
            if formula:
                normalise(target, source, done // LANES, formula + 16 * channel)
            levels = table + channel * 256 * size
            look_up(size, target + done * step, step, source + done, 1, length - done, levels)
    # Here the lines are columns. They were all kept, because storing a column at a time is slow.
    for channel in range(3 if vertical_first else 0):
        source = resized + (first_colour + channel * colour_step) * plane
        target, levels = area + channel * channel_stride, table + channel * 256 * size
        for y in range(length):
            look_up(size, target + y * row_stride, step, source + y, 3 * plane, lines, levels)


@_inlined
def _first_pass(
    target: int, pitch: int, strip: int, stride: int, colours: int, vertical: int,
    taps: NDArray[np.int32], ring: int, ring_pairs: int, squares: int,
) -> None:  # fmt: skip
    """Resample the LANES lines at `strip`, and store them as rows of pairs, `pitch` apart."""
    paired = 0
    for first in range(0, len(taps), LANES):
        stop = min(len(taps), first + LANES)
        while paired < taps[stop - 1, START] + taps[stop - 1, COUNT]:
            pairs = ring + (paired & (ring_pairs - 1)) * PAIR_BYTES
            if vertical:
                source = strip + 2 * paired * stride
                pair_rows(colours, pairs, source, stride)
                ahead = source + 2 * LANES * colours
            else:
                source = strip + 2 * paired * colours
                pair_columns(colours, pairs, source, stride)
                ahead = source + (LANES + 2 * paired % LANES) * stride
            for row in range(4):  # what the next strip will read
                prefetch(ahead + row * stride)
            paired += 2
        for x in range(first, stop):
            weights = np.intp(taps.ctypes.data) + x * taps.strides[0]
            square = squares + (x - first) * LANES
            weighted_sum(colours, square, LANES * LANES, ring, PAIR_BYTES, ring_pairs - 1, weights)
        for colour in range(colours):
            pair_square(target + colour * (PAIR_BYTES // 3), pitch, squares + colour * LANES * LANES)
        target += PAIR_BYTES


@_inlined
def _sinc(x: float) -> float:
    return 1.0 if x == 0.0 else math.sin(x * math.pi) / (x * math.pi)


@_inlined
def _filter_weight(filter_index: int, x: float) -> float:
    distance = -x if x < 0.0 else x
    if filter_index == _BICUBIC:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1.0
        return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5 if distance < 2.0 else 0.0
    if filter_index == _BOX:
        return 1.0 if -0.5 < x <= 0.5 else 0.0
    if filter_index == _BILINEAR:
        return 1.0 - distance if distance < 1.0 else 0.0
    if filter_index == _HAMMING:
        if distance == 0.0:
            return 1.0
        window = _HAMMING_A + _HAMMING_B * math.cos(distance * math.pi)
        return _sinc(distance) * window if distance < 1.0 else 0.0
    return _sinc(x) * _sinc(x / 3.0) if -3.0 <= x < 3.0 else 0.0


@_inlined
def _fill_taps(
    taps: NDArray[np.int32],
    exact: NDArray[np.float64],
    filter_index: int,
    source: int,
    resized: int,
    first: int,
) -> int:
    """Fill in the pairs and weights of each resized pixel from `first`, by Pillow's arithmetic.

    Returns the source pixel with which pair 0 begins. `exact` is room for one pixel's weights.
    """
    scale = source / resized
    stretch = scale if scale > 1.0 else 1.0
    support, squeeze = _SUPPORT[filter_index] * stretch, 1.0 / stretch
    position, origin = scale * 0.5, 0
    for _ in range(first):
        position += scale  # Pillow steps by addition, whose rounding differs from a product's.
    for row in range(len(taps)):
        if source == resized or filter_index == _NEAREST:
            start, count, total = int(position), 1, 1.0
            exact[0] = 1.0
            position += scale
        else:
            centre = (first + row + 0.5) * scale
            start = max(0, int(centre - support + 0.5))
            count, total = min(source, int(centre + support + 0.5)) - start, 0.0
            for tap in range(count):
                exact[tap] = _filter_weight(filter_index, (start + tap - centre + 0.5) * squeeze)
                total += exact[tap]
        if row == 0:
            origin = start
        skipped = (start - origin) & 1
        taps[row, START] = (start - origin) >> 1
        taps[row, COUNT] = max(1, (skipped + count + 1) >> 1)
        for pair in range(taps[row, COUNT]):
            tap = 2 * pair - skipped
            even = _fixed_point(exact[tap], total) if 0 <= tap < count else 0
            odd = _fixed_point(exact[tap + 1], total) if tap + 1 < count else 0
            taps[row, WEIGHTS + 2 * pair] = (even >> LOW_BITS) & 0xFFFF | (odd >> LOW_BITS) << 16
            taps[row, WEIGHTS + 2 * pair + 1] = even & _LOW_MASK | (odd & _LOW_MASK) << 16
    return origin


@_inlined
def _fixed_point(weight: float, total: float) -> int:
    share = weight / total if total != 0.0 else weight
    return int(share * _ONE + (-0.5 if share < 0.0 else 0.5))
