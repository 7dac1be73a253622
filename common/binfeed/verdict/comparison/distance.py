"""How far apart two runs' raw outputs are, read a few samples at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.arrays import ChannelSums, are_probabilities, release_pages, row_chunks, softmax
from binfeed.verdict.comparison.result import OutputDifference
from binfeed.verdict.tasks.task import OutputPair

_Rows = NDArray[np.float64]

_HUGE_ERROR = 1e30  # for any difference from a reference of zeros, since JSON has no infinity
_FAINTEST = 0.01  # of the largest value: a smaller channel still carries the rounding of the large ones
_BEYOND = 0.01  # of the reference's range: how far it must pass the run's extreme to show clipping


def output_kind(outputs: NDArray[Any], class_axis: int) -> str:
    """Name the kind of scores, since different kinds can rank the classes alike and still be far apart."""
    if outputs.dtype.kind != "f":
        return f"{outputs.dtype} values"
    chunks = (np.moveaxis(outputs[rows], class_axis, -1) for rows in row_chunks(outputs))
    return "probabilities" if all(map(are_probabilities, chunks)) else "logits"


def measure_distance(pair: OutputPair, class_axis: int | None) -> tuple[OutputDifference, _Rows] | None:
    """Measure the distance, and give each sample's relative error too, or None for outputs of two shapes.

    Logits against probabilities are compared as probabilities.
    """
    shape = pair.reference.shape
    if pair.run.shape != (*shape[:-1], shape[-1] + pair.column_shift):
        return None
    kinds = [output_kind(each, class_axis) for each in (pair.reference, pair.run)] if class_axis else []
    logits = kinds.index("logits") if set(kinds) == {"logits", "probabilities"} else None

    def chunks() -> Iterator[tuple[slice, _Rows, _Rows]]:
        for rows in row_chunks(pair.reference):
            both = [
                np.array(pair.reference[rows], np.float64),
                np.array(pair.run[pair.order[rows]], np.float64),
            ]
            release_pages(pair.run)
            if logits is not None and class_axis:
                both[logits] = softmax(both[logits], class_axis)
            ours, theirs = (each.reshape(len(each), -1) for each in both)
            yield rows, ours[:, max(0, -pair.column_shift) :], theirs[:, max(0, pair.column_shift) :]

    errors, cosines = np.empty(len(pair.order)), np.empty(len(pair.order))
    lows, highs = np.full(2, np.inf), np.full(2, -np.inf)
    line = (*shape[1:-1], min(shape[-1], pair.run.shape[-1]))  # one sample's shape, without a background
    # A table's channels, such as a detector's, lie along its shorter side.
    is_table = len(shape) == 3 and not pair.column_shift
    channels = ChannelSums(1 if shape[1] <= shape[2] else 2) if is_table else None
    tops, bottoms, gaps = (np.full(math.prod(line), start) for start in (-np.inf, np.inf, 0))
    for rows, ours, theirs in chunks():
        apart, lengths = ours - theirs, _norms(ours)
        tops, bottoms = np.maximum(tops, ours.max(axis=0)), np.minimum(bottoms, ours.min(axis=0))
        gaps = np.maximum(gaps, np.abs(apart).max(axis=0))
        errors[rows] = np.minimum(_norms(apart) / np.maximum(lengths, 1 / _HUGE_ERROR), _HUGE_ERROR)
        cosines[rows] = _cosine_differences(ours, theirs)
        lows = np.minimum(lows, (ours.min(), theirs.min()))
        highs = np.maximum(highs, (ours.max(), theirs.max()))
        if channels:
            channels.add(ours.reshape(-1, *shape[1:]), apart.reshape(-1, *shape[1:]))
    margin = _BEYOND * (highs[0] - lows[0])
    clipped = 0
    if highs[0] > highs[1] + margin or lows[0] < lows[1] - margin:
        for _, ours, theirs in chunks():
            above = (theirs == highs[1]) & (ours > highs[1] + margin)
            clipped += int((above | ((theirs == lows[1]) & (ours < lows[1] - margin))).sum())
    difference = OutputDifference(
        largest=float(gaps.max()),
        worst_cosine=float(cosines.max()),
        mean_cosine=float(cosines.mean()),
        worst_error=float(errors.max()),
        worst_error_source=pair.sources[int(errors.argmax())],
        worst_cosine_source=pair.sources[int(cosines.argmax())],
        kinds=kinds if len(set(kinds)) > 1 else [],
        # Each end of a narrower range is reached once anyway.
        clipped=clipped if clipped > 2 and pair.run.dtype.kind == pair.reference.dtype.kind else 0,
        reference_range=(float(lows[0]), float(highs[0])),
        run_range=(float(lows[1]), float(highs[1])),
        small_error=channels.small_error() if channels else None,
        channel_error=_channel_error(np.maximum(tops, -bottoms).reshape(line), gaps.reshape(line)),
        varies=bool((tops > bottoms).any()),
    )
    return difference, errors


def _channel_error(peaks: _Rows, gaps: _Rows) -> float:
    """Give the largest difference in any channel, as a share of that channel's largest value.

    Both arrays have a sample's shape. Nothing tells which axis has the channels, so each is tried.
    """
    faintest, worst = max(_FAINTEST * peaks.max(), 1 / _HUGE_ERROR), 0.0
    for axis in range(peaks.ndim):
        others = tuple(each for each in range(peaks.ndim) if each != axis)
        worst = max(worst, (gaps.max(others) / np.maximum(peaks.max(others), faintest)).max())
    return float(min(worst, _HUGE_ERROR))


def _norms(rows: _Rows) -> _Rows:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def _cosine_differences(ours: _Rows, theirs: _Rows) -> _Rows:
    """Give 1 - cosine as half the squared distance of the unit vectors, which keeps small values.

    A row of zeros has no direction. It is 0 from another such row, and 1 from any other.
    """
    lengths = _norms(ours)[:, None], _norms(theirs)[:, None]
    apart = ours / np.where(lengths[0], lengths[0], 1) - theirs / np.where(lengths[1], lengths[1], 1)
    one_is_zero = (lengths[0] == 0) != (lengths[1] == 0)
    return np.where(one_is_zero[:, 0], 1.0, np.einsum("ij,ij->i", apart, apart) / 2)
