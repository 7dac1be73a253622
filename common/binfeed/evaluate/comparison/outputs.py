"""How far apart two runs' raw outputs are, read a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.evaluate.comparison.result import OutputDifference
from binfeed.evaluate.views import are_probabilities

_CHUNK_VALUES = 1 << 17  # several float64 copies of a chunk stay in the processor's cache


def output_difference(
    reference: NDArray[Any], run: NDArray[Any], order: NDArray[np.int64], column_shift: int
) -> OutputDifference:
    """Over the columns that both have. `order` and `column_shift` are a Pairing's."""
    largest = worst = total = 0.0
    for rows in _chunks(reference):
        ours = np.array(reference[rows, max(0, -column_shift) :], np.float64)
        theirs = np.array(run[order[rows], max(0, column_shift) :], np.float64)
        largest = max(largest, float(np.abs(ours - theirs).max()))
        cosines = _cosine_differences(ours, theirs)
        worst, total = max(worst, float(cosines.max())), total + float(cosines.sum())
    return OutputDifference(largest=largest, worst_cosine=worst, mean_cosine=total / len(reference))


def output_kind(scores: NDArray[Any]) -> str:
    """Outputs of different kinds can rank the classes alike and still be far apart."""
    if scores.dtype.kind != "f":
        return f"{scores.dtype} values"
    return "probabilities" if all(are_probabilities(scores[rows]) for rows in _chunks(scores)) else "logits"


def _cosine_differences(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Half the squared distance of the unit vectors: 1 - cosine, without losing the small ones to rounding.

    A row of zeros has no direction. It is 0 from another such row, and 1 from any other.
    """
    lengths = [np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] for rows in (ours, theirs)]
    apart = ours / np.where(lengths[0], lengths[0], 1) - theirs / np.where(lengths[1], lengths[1], 1)
    one_is_zero = (lengths[0] == 0) != (lengths[1] == 0)
    return np.where(one_is_zero[:, 0], 1.0, np.einsum("ij,ij->i", apart, apart) / 2)


def _chunks(scores: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _CHUNK_VALUES // scores.shape[1])
    return (slice(first, first + step) for first in range(0, len(scores), step))
