"""Top-1, top-5 and mean class accuracy, and the checks that decide whether outputs can be scored."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names

IMAGENET_CLASSES = 1000
_CHUNK_VALUES = 1 << 22
_Z_95 = 1.959963984540054


class Accuracy(NamedTuple):
    top1: float
    top5: float


def score_vectors(output: NDArray[Any], rows: int) -> NDArray[Any] | None:
    """`output` as [rows, width], or None unless it is one vector of scores a sample.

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


def label_offset(width: int, labels: NDArray[np.int64], class_count: int) -> int:
    """The column of label 0: 1 where the first of 1,001 is a background class. `class_count` 0 is unknown.

    Raises BinfeedError if a label has no column.
    """
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest >= 1 and highest == width:
        raise BinfeedError(
            f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes 0 to "
            f"{width - 1:,}. If the labels count from 1, make the set again with --label-offset -1."
        )
    if lowest < 0 or highest >= width:
        raise BinfeedError(
            f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes 0 to "
            f"{width - 1:,}. Use a model trained on these classes, or label the set with the model's "
            "(--class-map folders numbers the folders from 0)."
        )
    is_imagenet = class_count in (0, IMAGENET_CLASSES) and highest < IMAGENET_CLASSES
    return int(is_imagenet and width == IMAGENET_CLASSES + 1)


def class_doubt(class_names: Sequence[str], model_classes: int) -> str | None:
    """A warning when the set's classes are plainly not the model's."""
    if len(class_names) in (0, model_classes):
        return None
    return (
        f"The set has {counted(len(class_names), 'class', 'classes')} ({some_names(class_names)}) and the "
        f"model scores {model_classes:,}, so their class numbers are unlikely to agree and the accuracy may "
        "mean nothing. For an ImageNet model, name the folders by WordNet id, such as n01440764."
    )


def non_finite_fault(scores: NDArray[Any], sources: Sequence[str]) -> str | None:
    """Which samples have a NaN or an infinity among their scores, if any do."""
    finite = np.concatenate([np.isfinite(scores[rows]).all(axis=1) for rows in row_chunks(scores)])
    if finite.all():
        return None
    faulty = [sources[row] for row in np.flatnonzero(~finite).tolist()]
    share = f"{len(faulty):,} of {counted(len(finite), 'sample')}"
    return f"NaN or infinite outputs for {share} ({some_names(faulty)})"


def accuracy(scores: NDArray[Any], columns: NDArray[np.int64]) -> Accuracy:
    """Of finite `scores` [samples, width], given each sample's true column. Ties go to the lower index."""
    ranks = np.concatenate([_ranks(scores[rows], columns[rows, None]) for rows in row_chunks(scores)])
    return Accuracy(float(np.mean(ranks < 1)), float(np.mean(ranks < 5)))


def predictions(scores: NDArray[Any]) -> NDArray[np.int64]:
    """Each sample's top-1 column. Ties go to the lower index."""
    return np.concatenate([scores[rows].argmax(axis=1) for rows in row_chunks(scores)], dtype=np.int64)


def wilson_interval(successes: int, count: int) -> list[float]:
    """[low, high]: Wilson's 95% score interval for a proportion."""
    centre = successes + _Z_95**2 / 2
    reach = _Z_95 * math.sqrt(successes * (count - successes) / count + _Z_95**2 / 4)
    low, high = ((centre + sign * reach) / (count + _Z_95**2) for sign in (-1, 1))
    return [low if successes else 0.0, high if successes < count else 1.0]


def mean_class_accuracy(scores: NDArray[Any], columns: NDArray[np.int64]) -> float:
    """The mean of each class's own top-1.

    As in mmaction2, a class that is predicted and has no samples counts as 0, and one that is neither
    predicted nor labelled does not count.
    """
    predicted = predictions(scores)
    width = scores.shape[1]
    hits = np.bincount(columns[predicted == columns], minlength=width)
    shares = hits / np.maximum(np.bincount(columns, minlength=width), 1)
    return float(shares[np.union1d(predicted, columns)].mean())


def _ranks(scores: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many classes come before the true one."""
    true = np.take_along_axis(scores, columns, axis=1)
    before = np.where(np.arange(scores.shape[1]) < columns, scores >= true, scores > true)
    ranks: NDArray[np.int64] = before.sum(axis=1)
    return ranks


def row_chunks(scores: NDArray[Any]) -> Iterator[slice]:
    """Scores may be a file larger than memory."""
    step = max(1, _CHUNK_VALUES // math.prod(scores.shape[1:]))
    return (slice(first, first + step) for first in range(0, len(scores), step))
