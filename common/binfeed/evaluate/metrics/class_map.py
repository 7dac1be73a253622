"""The metric for segmentation: the pixels whose class a port keeps, and its IoU against the reference."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.evaluate.metrics.metric import Findings, Metric, OutputPair, Scorer, Scoring
from binfeed.evaluate.metrics.statistics import mean_agreement

_HUE_STEP = 0.618  # the golden ratio keeps the colours of neighbouring classes apart
_COLOURS = np.array(
    [colorsys.hsv_to_rgb(n * _HUE_STEP % 1, 0.7, 255 if n else 40) for n in range(256)], np.uint8
)


def _class_axis(sample_output: NDArray[Any], channels_last: bool) -> int | None:
    """Give the axis of one sample's class scores, or None where it holds the classes' numbers."""
    return None if sample_output.squeeze().ndim == 2 else -1 if channels_last else 0


def _classes(sample_output: NDArray[Any], channels_last: bool) -> NDArray[np.int64]:
    """Give [height, width]."""
    axis = _class_axis(sample_output, channels_last)
    return np.asarray(sample_output.squeeze() if axis is None else sample_output.argmax(axis), np.int64)


def _is_map(sample_output: NDArray[Any]) -> bool:
    long_axes = sample_output.squeeze().ndim
    return (long_axes == sample_output.ndim == 3) or (long_axes == 2 and sample_output.dtype.kind in "iub")


def _scorer(sample_output: NDArray[Any], scoring: Scoring) -> Scorer | None:
    return Scorer("a sample's output is a map, not class scores") if _is_map(sample_output) else None


def _compare(pair: OutputPair) -> Findings:
    def maps(row: int) -> list[NDArray[np.int64]]:
        return [
            _classes(each, pair.channels_last) for each in (pair.reference[row], pair.run[pair.order[row]])
        ]

    if not _is_map(pair.run[0]) or len({each.shape for each in maps(0)}) > 1:
        return Findings()
    equal = np.empty(len(pair.order))
    pixels: dict[int, NDArray[np.int64]] = {}  # of each class: in the reference, in the run, and in both
    for row in range(len(equal)):
        before, after = maps(row)
        equal[row] = np.mean(before == after)
        for place, classes in enumerate((before, after, before[before == after])):
            for label, count in zip(*np.unique(classes, return_counts=True), strict=True):
                pixels.setdefault(int(label), np.zeros(3, np.int64))[place] += count
    ious = [both / (in_reference + in_run - both) for in_reference, in_run, both in pixels.values()]
    axis = _class_axis(pair.reference[0], pair.channels_last)
    return Findings(
        agreement=mean_agreement(equal[pair.distinct]),
        shares={
            "of pixels agree": float(equal.mean()),
            "mean IoU against the reference": float(np.mean(ious)),
            "IoU of the worst class": float(min(ious)),
        },
        class_axis=1 if axis == 0 else axis,
        draw=lambda row: [_COLOURS[classes % len(_COLOURS)] for classes in maps(row)],
    )


METRIC = Metric("class map", _scorer, _compare)
