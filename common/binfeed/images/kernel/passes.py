"""The two resampling passes over the crop's window alone, then the table lookup into the batch buffer.

Both passes sum whole rows of bytes. For the horizontal one, strips of LANES rows are transposed, so that each
column is a row; transposing them back leaves the colours in planes.
"""

from typing import Any

import numpy as np
from numba import carray
from numpy.typing import NDArray

from binfeed.images.kernel.jit import step
from binfeed.images.kernel.layout import BLOCK, COUNT, LANES, START, WEIGHTS
from binfeed.images.kernel.taps import fill_taps
from binfeed.images.kernel.vectors import int32_pointer, look_up, transpose_block, weighted_sum


@step
def _address(array: NDArray[Any]) -> int:
    return np.intp(array.ctypes.data)  # type: ignore[return-value]


@step
def _vertical(target: int, pitch: int, source: int, stride: int, width: int, taps: NDArray[np.int32]) -> None:
    """Make a row of `width` bytes for each row of `taps`. `source` is where row 0 would begin."""
    for y in range(len(taps)):
        top = source + taps[y, START] * stride
        weights = _address(taps) + y * taps.strides[0] + 4 * WEIGHTS
        for x in range(0, width, LANES):
            weighted_sum(target + y * pitch + x, top + x, stride, weights, taps[y, COUNT])


@step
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
    """The entry point. It takes addresses, and resizer.py gives each the room that it needs."""
    row_taps = carray(int32_pointer(row_table), (height, row_width))
    column_taps = carray(int32_pointer(column_table), (width, column_width))
    top, bottom = fill_taps(row_taps, filter_index, source_height, resized_height, first_row)
    left, right = fill_taps(column_taps, filter_index, source_width, resized_width, first_column)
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
