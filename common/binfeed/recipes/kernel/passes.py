"""The two resampling passes over the crop's window alone, then the table lookup into the batch buffer.

Both passes sum whole rows of bytes. For the horizontal one, strips of LANES rows are transposed, so that each
column is a row; transposing them back leaves the colours in planes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.recipes.kernel.jit import entry_point, step
from binfeed.recipes.kernel.taps import COUNT, START, WEIGHTS, fill_taps
from binfeed.recipes.kernel.vectors import BLOCK, LANES, look_up, transpose_block, weighted_sum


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


@entry_point
def resample(
    pixels: NDArray[np.uint8],
    colours: int,
    rows: tuple[int, int, int],
    columns: tuple[int, int, int],
    filter_index: int,
    vertical_first: bool,
    row_taps: NDArray[np.int32],
    column_taps: NDArray[np.int32],
    strips: NDArray[np.uint8],
    between: NDArray[np.uint8],
    planes: NDArray[np.uint8],
    table: NDArray[Any],
    table_colours: NDArray[np.intp],
    area: int,
    area_strides: tuple[int, ...],
) -> None:
    """`rows` and `columns` are (source, resized, first). resizer.py gives each array the room it needs."""
    top, bottom = fill_taps(row_taps, filter_index, rows[0], rows[1], rows[2])
    left, right = fill_taps(column_taps, filter_index, columns[0], columns[1], columns[2])
    height, width = len(row_taps), len(column_taps)
    stride, corner = columns[0] * colours, _address(pixels) + left * colours
    middle, pitch = _address(between), between.shape[1]
    final, final_pitch = _address(planes), planes.shape[1]
    if vertical_first:
        _vertical(middle, pitch, corner, stride, (right - left) * colours, row_taps)
        _horizontal(final, final_pitch, middle, pitch, height, colours, column_taps, _address(strips))
    else:
        corner += top * stride
        _horizontal(middle, pitch, corner, stride, bottom - top, colours, column_taps, _address(strips))
        _vertical(final, final_pitch, middle - top * pitch, pitch, colours * width, row_taps)
    for channel in range(3):
        plane = final + (table_colours[channel] * width if colours == 3 else 0)
        for y in range(height):
            target = area + channel * area_strides[0] + y * area_strides[1]
            look_up(target, area_strides[2], plane + y * final_pitch, width, table, 256 * channel)
