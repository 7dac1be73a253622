"""The kernel's source: Pillow's two resampling passes over the crop alone, then the lookup that normalises.

numba turns it into LLVM code that needs neither Python nor numba to run. Both passes sum whole rows of bytes.
For the horizontal one, strips of LANES rows are transposed, so that each column is a row; transposing them
back leaves the colours in planes.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import carray
from numpy.typing import NDArray

from binfeed.images.kernel import ARGUMENTS, BLOCK, COUNT, FILTERS, LANES, START, SUPPORT, WEIGHTS
from binfeed.images.kernel.vectors import WEIGHT_BITS, int32_pointer, look_up, transpose_block, weighted_sum

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing may raise or allocate: both would call into numba's runtime.
_OPTIONS = {"error_model": "numpy", "boundscheck": False}

_NEAREST, _BOX, _BILINEAR, _HAMMING, _BICUBIC = map(
    FILTERS.index, ("nearest", "box", "bilinear", "hamming", "bicubic")
)
_HAMMING_A, _HAMMING_B = float(np.float32(0.54)), float(np.float32(0.46))
_SUPPORT = np.array(SUPPORT)  # indexing a tuple could raise, and the kernel runs without Python
_ONE = 1 << WEIGHT_BITS


def _inlined(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, forceinline=True, **unwrapped, **_OPTIONS))


def llvm_code() -> tuple[str, str]:
    """Compile `resample`, and give the optimised LLVM module and the function's name in it."""
    compiled = numba.cfunc(numba.void(*[numba.intp] * ARGUMENTS), **_OPTIONS)(resample)
    return compiled.inspect_llvm(), compiled.native_name


def resample(
    pixels: int, colours: int, filter_index: int, vertical_first: int,
    source_height: int, resized_height: int, first_row: int, height: int,
    row_table: int, row_width: int,
    source_width: int, resized_width: int, first_column: int, width: int,
    column_table: int, column_width: int,
    strips: int, middle: int, pitch: int, final: int, final_pitch: int,
    table: int, value_bytes: int, first_colour: int, colour_step: int,
    area: int, channel_stride: int, row_stride: int, value_stride: int,
) -> None:  # fmt: skip
    """Resize, crop and normalise one picture. Buffers are addresses, and resizer.py sees to their room."""
    row_taps = carray(int32_pointer(row_table), (height, row_width))
    column_taps = carray(int32_pointer(column_table), (width, column_width))
    top, bottom = _fill_taps(row_taps, filter_index, source_height, resized_height, first_row)
    left, right = _fill_taps(column_taps, filter_index, source_width, resized_width, first_column)
    stride, corner = source_width * colours, pixels + left * colours
    if vertical_first:
        _vertical(middle, pitch, corner, stride, (right - left) * colours, row_taps)
        _horizontal(final, final_pitch, middle, pitch, height, colours, column_taps, strips)
    else:
        corner += top * stride
        _horizontal(middle, pitch, corner, stride, bottom - top, colours, column_taps, strips)
        _vertical(final, final_pitch, middle - top * pitch, pitch, colours * width, row_taps)
    for channel in range(3):
        plane = final + ((first_colour + channel * colour_step) * width if colours == 3 else 0)
        levels = table + 256 * channel * value_bytes
        for y in range(height):
            target = area + channel * channel_stride + y * row_stride
            look_up(target, value_stride, plane + y * final_pitch, width, levels, value_bytes)


@_inlined
def _vertical(target: int, pitch: int, source: int, stride: int, width: int, taps: NDArray[np.int32]) -> None:
    """Make a row of `width` bytes for each row of `taps`. `source` is where row 0 would begin."""
    for y in range(len(taps)):
        top = source + taps[y, START] * stride
        weights = _address(taps) + y * taps.strides[0] + 4 * WEIGHTS
        for x in range(0, width, LANES):
            weighted_sum(target + y * pitch + x, top + x, stride, weights, taps[y, COUNT])


@_inlined
def _horizontal(
    target: int,
    pitch: int,
    source: int,
    stride: int,
    height: int,
    colours: int,
    taps: NDArray[np.int32],
    strips: int,
) -> None:
    """Make `height` rows, each a plane after another. `source` is the first pixel that `taps` reads."""
    width = len(taps)
    left = taps[0, START]
    source_bytes = (taps[width - 1, START] + taps[width - 1, COUNT] - left) * colours
    summed = strips + (source_bytes + BLOCK) * LANES
    for top in range(0, height, LANES):
        for y in range(0, LANES, BLOCK):
            for x in range(0, source_bytes, BLOCK):
                transpose_block(strips + x * LANES + y, LANES, source + (top + y) * stride + x, stride)
        for x in range(width):
            column = strips + (taps[x, START] - left) * colours * LANES
            weights = _address(taps) + x * taps.strides[0] + 4 * WEIGHTS
            for colour in range(colours):
                place = summed + (colour * width + x) * LANES
                weighted_sum(place, column + colour * LANES, colours * LANES, weights, taps[x, COUNT])
        for y in range(0, LANES, BLOCK):
            for x in range(0, colours * width, BLOCK):
                transpose_block(target + (top + y) * pitch + x, pitch, summed + x * LANES + y, LANES)


@_inlined
def _address(array: NDArray[Any]) -> int:
    return np.intp(array.ctypes.data)  # type: ignore[return-value]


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
    taps: NDArray[np.int32], filter_index: int, source: int, resized: int, first: int
) -> tuple[int, int]:
    """Fill in the source pixels and weights of each resized pixel from `first`, by Pillow's arithmetic.

    Returns the span of source pixels that they read.
    """
    scale = source / resized
    if source == resized or filter_index == _NEAREST:
        position = scale * 0.5  # Pillow steps by addition, whose rounding differs from a product's.
        for index in range(first + len(taps)):
            if index >= first:
                taps[index - first, START] = int(position)
                taps[index - first, COUNT] = 1
                taps[index - first, WEIGHTS] = _ONE
            position += scale
    else:
        stretch = scale if scale > 1.0 else 1.0
        support, squeeze = _SUPPORT[filter_index] * stretch, 1.0 / stretch
        for row in range(len(taps)):
            centre = (first + row + 0.5) * scale
            start, stop = int(centre - support + 0.5), int(centre + support + 0.5)
            start, stop = (start if start > 0 else 0), (stop if stop < source else source)
            total = 0.0
            for pixel in range(start, stop):
                total += _filter_weight(filter_index, (pixel - centre + 0.5) * squeeze)
            for pixel in range(start, stop):
                weight = _filter_weight(filter_index, (pixel - centre + 0.5) * squeeze)
                if total != 0.0:
                    weight /= total
                taps[row, WEIGHTS + pixel - start] = int(weight * _ONE + (-0.5 if weight < 0.0 else 0.5))
            taps[row, START] = start
            taps[row, COUNT] = stop - start
    last = len(taps) - 1
    return taps[0, START], taps[last, START] + taps[last, COUNT]
