"""The task for segmenters: the pixels whose class a port keeps, and its IoU against the reference."""

import colorsys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.arrays import SingleValue
from binfeed.core.sample import Geometry
from binfeed.core.sections import Captioned
from binfeed.core.text import printable
from binfeed.verdict.tasks.statistics import lost_in_most, mean_agreement
from binfeed.verdict.tasks.task import ONE_CLASS, Findings, LostClass, OutputPair, Task

_HUE_STEP = 0.618  # the golden ratio keeps the colours of neighbouring classes apart
_COLOURS = np.array(
    [colorsys.hsv_to_rgb(n * _HUE_STEP % 1, 0.7, 255 if n else 40) for n in range(256)], np.uint8
)


def _class_axis(sample_output: NDArray[Any], channels_last: bool) -> int | None:
    """Give the axis of one sample's class scores, or None where it has one value a pixel."""
    return None if sample_output.squeeze().ndim == 2 else -1 if channels_last else 0


def _is_map(sample_output: NDArray[Any]) -> bool:
    long_axes = sample_output.squeeze().ndim
    return long_axes == 2 or long_axes == sample_output.ndim == 3


def is_no_picture(sample_output: NDArray[Any], channels_last: bool) -> bool:
    """Whether an output is a map with another number of channels than a grey or colour picture has."""
    axis = _class_axis(sample_output, channels_last)
    return _is_map(sample_output) and axis is not None and sample_output.shape[axis] != 3


def _class_reader(outputs: NDArray[Any], channels_last: bool) -> Callable[[int], NDArray[np.int64]]:
    """Give a function from a sample's row to its classes, [height, width]."""
    if (axis := _class_axis(outputs[0], channels_last)) is not None:
        return lambda row: np.asarray(outputs[row].argmax(axis), np.int64)
    meaning = SingleValue.of(outputs)
    return lambda row: meaning.classes(outputs[row].squeeze())


def _compare(pair: OutputPair) -> Findings:
    if not (_is_map(pair.reference[0]) and _is_map(pair.run[0])):
        return Findings()
    in_reference, in_run = (_class_reader(each, pair.channels_last) for each in (pair.reference, pair.run))

    def maps(row: int) -> list[NDArray[np.int64]]:
        return [in_reference(row), in_run(pair.order[row])]

    def draw(row: int, picture: NDArray[np.uint8], _: Geometry | None) -> Captioned:
        coloured = (Image.fromarray(_COLOURS[classes % len(_COLOURS)]) for classes in maps(row))
        drawn = [np.asarray(each.resize(picture.shape[1::-1], Image.Resampling.NEAREST)) for each in coloured]
        lines = [
            f"{equal[row]:.1%} of the pixels agree",
            printable(pair.sources[row]),
            "input, reference, run",
        ]
        return Captioned(np.stack([picture, *drawn]), lines)

    if len({each.shape for each in maps(0)}) > 1:
        return Findings()
    equal = np.empty(len(pair.order))
    pixels: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros(3, np.int64))
    losses: dict[int, list[float]] = defaultdict(list)  # the share of a class's pixels lost, in each sample
    for row in range(len(equal)):
        before, after = maps(row)
        equal[row] = np.mean(before == after)
        counts = [_pixel_counts(classes) for classes in (before, after, before[before == after])]
        for label in counts[0] | counts[1]:
            pixels[label] += [each.get(label, 0) for each in counts]
        if pair.distinct[row]:
            for label, count in counts[0].items():
                losses[label].append(1 - counts[2].get(label, 0) / count)
    ious = [both / (ours + theirs - both) for ours, theirs, both in pixels.values()]
    axis = _class_axis(pair.reference[0], pair.channels_last)
    return Findings(
        agreement=mean_agreement(equal[pair.distinct]),
        shares={
            "of pixels agree": float(equal.mean()),
            "mean IoU against the reference": float(np.mean(ious)),
            "IoU of the worst class": float(min(ious)),
        },
        class_axis=1 if axis == 0 else axis,
        draw=draw,
        blind_spot=ONE_CLASS if len(losses) == 1 else None,
        lost_classes=lambda margin: _lost_classes(losses, margin),
    )


def _pixel_counts(classes: NDArray[np.int64]) -> dict[int, int]:
    labels, counts = np.unique(classes, return_counts=True)
    return dict(zip(labels.tolist(), counts.tolist(), strict=True))


def _lost_classes(losses: dict[int, list[float]], margin: float) -> list[LostClass]:
    return [
        LostClass(
            label,
            f"of its pixels in {count:,} of the {len(losses[label]):,} samples where the reference has it",
        )
        for label, count in lost_in_most(losses, margin)
    ]


class Segmentation(Task[NDArray[Any]]):
    name = "segmentation"
    gate_without_figures: ClassVar = {"min_agreement": 99.0}

    def reads(self, sample_output: NDArray[Any]) -> bool:
        return _is_map(sample_output)

    def explain(self, pair: OutputPair) -> Findings:
        return _compare(pair)


TASK = Segmentation()
