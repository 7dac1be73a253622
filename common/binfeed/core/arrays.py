"""Reads and compares arrays that have a row for each sample. They may be files larger than memory."""

import math
import mmap
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.text import counted, some_names

_FLOAT32_STEPS = 8  # what a few operations in another order can leave
_FLOAT16_TIES = 0.05  # the share of float16 values that such rounding may tip
_CHUNK_VALUES = 1 << 17  # several float64 copies of a chunk stay in the processor's cache
_DWARFED = 0.02  # of the largest value
_OVERSHOOT = 0.01
_SUM_TOLERANCE = 5e-3  # float16 outputs, and those printed as text, are rounded


def score_vectors(output: NDArray[Any], rows: int) -> NDArray[Any] | None:
    """Reshape `output` to [rows, width], or give None unless it is one vector of scores a sample.

    [rows, 1000, 1, 1] is such a vector. A single value a sample, a map or a list of boxes is not.
    """
    long_axes = [side for side in output.shape[1:] if side != 1]
    if (
        output.shape[:1] != (rows,)
        or output.dtype.kind not in "fiu"
        or len(long_axes) != 1
        or not output.size
    ):
        return None
    return output.reshape(rows, -1)


def sample_rows(output: NDArray[Any], rows: int) -> NDArray[Any] | None:
    """Give `output` as it is stored, a vector or single value as [rows, width], or None without rows."""
    if output.shape[:1] != (rows,) or not output.size or output.dtype.kind not in "fiub":
        return None
    return output.reshape(rows, -1) if sum(side != 1 for side in output.shape[1:]) <= 1 else output


def softmax(scores: NDArray[Any], axis: int = -1) -> NDArray[Any]:
    powers = np.exp(scores - scores.max(axis=axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis=axis, keepdims=True))


def non_finite_fault(scores: NDArray[Any], sources: Sequence[str]) -> str | None:
    """Say which samples have a NaN or an infinity among their outputs, if any do."""
    if scores.dtype.kind != "f":
        return None
    finite = np.concatenate(
        [np.isfinite(scores[rows]).all(axis=tuple(range(1, scores.ndim))) for rows in row_chunks(scores)]
    )
    if finite.all():
        return None
    faulty = [sources[row] for row in np.flatnonzero(~finite).tolist()]
    share = f"{len(faulty):,} of {counted(len(finite), 'sample')}"
    return f"NaN or infinite outputs for {share} ({some_names(faulty)})"


def row_chunks(scores: NDArray[Any]) -> Iterator[slice]:
    """Divide the rows into chunks that fit in memory, and give back each one's pages after it."""
    step = max(1, _CHUNK_VALUES // math.prod(scores.shape[1:]))
    for first in range(0, len(scores), step):
        yield slice(first, first + step)
        release_pages(scores)


def release_pages(array: NDArray[Any]) -> None:
    """Free the memory that reading a mapped file has taken. Any other array is left alone."""
    if isinstance(array.base, np.ndarray):
        release_pages(array.base)
    elif isinstance(array.base, mmap.mmap) and memoryview(array.base).readonly:
        array.base.madvise(mmap.MADV_DONTNEED)


def are_probabilities(scores: NDArray[Any]) -> bool:
    """Whether the model has applied a softmax itself."""
    sums = scores.sum(axis=-1, dtype=np.float64)
    return bool((scores >= 0).all() and (abs(sums - 1) <= _SUM_TOLERANCE).all())


class SingleValue(Enum):
    """What one value for a sample or a pixel stands for, in words."""

    NUMBER = "the class's number"
    PROBABILITY = "the probability of class 1"
    LOGIT = "the logit of class 1"

    @classmethod
    def of(cls, outputs: NDArray[Any]) -> "SingleValue":
        if all((outputs[rows] % 1 == 0).all() for rows in row_chunks(outputs)):
            return cls.NUMBER
        # ONNX Runtime's sigmoid can give 1.0000001, and a quantised one a whole step more.
        if all(np.abs(outputs[rows] - 0.5).max() <= 0.5 + _OVERSHOOT for rows in row_chunks(outputs)):
            return cls.PROBABILITY
        return cls.LOGIT

    def classes(self, values: NDArray[Any]) -> NDArray[np.int64]:
        if self is SingleValue.NUMBER:
            return np.asarray(values, np.int64)
        return np.asarray(values > (0.5 if self is SingleValue.PROBABILITY else 0), np.int64)


class ChannelSums:
    """Running sums for each channel along `axis`, of some values and of their errors."""

    def __init__(self, axis: int) -> None:
        self._axis, self._sums = axis, np.zeros((3, 1))

    def add(self, values: NDArray[Any], errors: NDArray[Any]) -> None:
        others = tuple(np.delete(range(values.ndim), self._axis))
        if self._sums.shape[1] in (1, values.shape[self._axis]):  # a list of boxes has any length
            peaks, squares, wrong = self._sums
            self._sums = np.array(
                [
                    np.maximum(peaks, np.abs(values).max(others)),
                    squares + np.square(values).sum(others),
                    wrong + np.square(errors).sum(others),
                ]
            )

    def small_error(self) -> float | None:
        """Give the relative error of the channels that others dwarf."""
        _, squares, wrong = self._sums[:, self._sums[0] < _DWARFED * self._sums[0].max()].sum(axis=1)
        return math.sqrt(wrong / squares) if squares else None


def tolerance(expected: NDArray[Any]) -> float:
    """Give the largest difference from `expected` that rounding explains."""
    if expected.dtype.kind != "f":
        return 0.0
    largest = max(float(expected.max()), -float(expected.min()), 1.0)
    relative = _FLOAT32_STEPS * np.finfo(np.float32).eps
    if expected.dtype == np.float16:
        relative += np.finfo(np.float16).eps
    return largest * float(relative)


def agree(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two tensors are equal but for float32's rounding, which tips a few float16 values too."""
    unequal = actual != expected
    if expected.dtype.kind != "f" or not unequal.any():
        return not unequal.any()
    with np.errstate(all="ignore"):
        largest = abs(actual.astype(np.float32, copy=False) - expected).max()
    return bool(
        largest <= tolerance(expected) and (expected.dtype != "f2" or unequal.mean() <= _FLOAT16_TIES)
    )
