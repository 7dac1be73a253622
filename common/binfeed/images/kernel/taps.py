"""Which source pixels make each resized pixel, and with what weights. The arithmetic must stay Pillow's."""

import math

import numpy as np
from numpy.typing import NDArray

from binfeed.images.kernel.jit import step
from binfeed.images.kernel.layout import COUNT, FILTERS, START, SUPPORT, WEIGHTS
from binfeed.images.kernel.vectors import WEIGHT_BITS

_NEAREST, _BOX, _BILINEAR, _HAMMING, _BICUBIC = map(
    FILTERS.index, ("nearest", "box", "bilinear", "hamming", "bicubic")
)
_HAMMING_A, _HAMMING_B = float(np.float32(0.54)), float(np.float32(0.46))
_SUPPORT = np.array(SUPPORT)  # indexing a tuple could raise, and the kernel runs without Python
_ONE = 1 << WEIGHT_BITS


@step
def _sinc(x: float) -> float:
    return 1.0 if x == 0.0 else math.sin(x * math.pi) / (x * math.pi)


@step
def _response(filter_index: int, x: float) -> float:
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


@step
def fill_taps(
    taps: NDArray[np.int32], filter_index: int, source: int, resized: int, first: int
) -> tuple[int, int]:
    """Fill a row for each resized pixel from `first`. Returns the span of source pixels that they read."""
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
                total += _response(filter_index, (pixel - centre + 0.5) * squeeze)
            for pixel in range(start, stop):
                weight = _response(filter_index, (pixel - centre + 0.5) * squeeze)
                if total != 0.0:
                    weight /= total
                taps[row, WEIGHTS + pixel - start] = int(weight * _ONE + (-0.5 if weight < 0.0 else 0.5))
            taps[row, START] = start
            taps[row, COUNT] = stop - start
    last = len(taps) - 1
    return taps[0, START], taps[last, START] + taps[last, COUNT]
