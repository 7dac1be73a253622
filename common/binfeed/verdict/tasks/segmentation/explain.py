"""What tells two segmenters' runs apart: the pixels that agree, the classes that one has lost, its maps."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.sample import Sample
from binfeed.core.sections import Captioned
from binfeed.core.target_files import coloured
from binfeed.verdict.tasks.maps import DRAWN_SIDE, is_map, picture_area, planes_of, strip
from binfeed.verdict.tasks.segmentation import iou
from binfeed.verdict.tasks.segmentation.class_maps import Classes, classes_at, holds_numbers
from binfeed.verdict.tasks.statistics import lost_in_most, mean_agreement
from binfeed.verdict.tasks.task import ONE_CLASS, Findings, LostClass, OutputPair, of_rows

_SAME_OUTPUT = "the reference gives every sample the same classes"
_OTHER_RESIZING = (
    "One side gives class numbers, which are resized to a mask by nearest, and the other scores, which are "
    "resized bilinearly. That alone changes the mIoU."
)
_SAME_AND_OTHER = np.array([(40, 40, 40), (255, 70, 70)], np.uint8)


def explain(pair: OutputPair) -> Findings:
    if not (is_map(pair.reference[0]) and is_map(pair.run[0])):
        return Findings()
    reference, run = pair.sides
    ours, theirs = _planes(pair, 0)
    if ours.shape[1:] != theirs.shape[1:] and reference.picture_size != run.picture_size:
        return Findings()
    equal, is_constant = np.empty(len(pair.order)), True
    pixels: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros(3, np.int64))
    losses: dict[int, list[float]] = defaultdict(list)  # the share of a class's pixels lost, in each sample
    first = _maps(pair, 0)[0]
    for row, sample in enumerate(reference.samples):
        before, after = _maps(pair, row)
        is_constant = is_constant and np.array_equal(before, first)
        area = picture_area(sample.geometry, reference.picture_size, before.shape)
        before, after = before[area], after[area]
        equal[row] = np.mean(before == after)
        counts = [_pixel_counts(classes) for classes in (before, after, before[before == after])]
        for label in counts[0] | counts[1]:
            pixels[label] += [each.get(label, 0) for each in counts]
        if pair.distinct[row]:
            for label, count in counts[0].items():
                losses[label].append(1 - counts[2].get(label, 0) / count)
    ious = [both / (one + other - both) for one, other, both in pixels.values()]
    findings = Findings(
        agreement=mean_agreement(equal[pair.distinct]),
        shares={
            "of pixels agree": float(equal.mean()),
            "mean IoU against the reference": float(np.mean(ious)),
            "IoU of the worst class": float(min(ious)),
        },
        class_axis=None if len(ours) == 1 else 1 if ours.shape == pair.reference.shape[1:] else -1,
        sample_errors=1 - equal if equal.min() < 1 else None,
        draw=partial(_draw, pair, equal),
        drawn_side=DRAWN_SIDE,
        blind_spot=ONE_CLASS if len(losses) == 1 else _SAME_OUTPUT if is_constant else None,
        lost_classes=None if reference.is_labelled else partial(_lost_pixels, losses),
    )
    if reference.stats is None or run.stats is None:
        return findings
    resizing = [_OTHER_RESIZING] if holds_numbers(ours) != holds_numbers(theirs) else []
    both = reference.stats, run.stats
    # A pixel weighs as much as it does in its class's IoU, so that a small class's loss is shown.
    more_wrong = ((both[0]["both"] - both[1]["both"]) / np.maximum(both[0]["labelled"].sum(0), 1)).sum(axis=1)
    return replace(
        findings,
        sample_errors=more_wrong.clip(0) if more_wrong.max() > 0 else findings.sample_errors,
        cautions=[*iou.vanished(*both, pair.class_names), *resizing],
        lost_classes=partial(
            iou.lost_classes, of_rows(both[0], pair.distinct), of_rows(both[1], pair.distinct)
        ),
        sections=partial(iou.loss_table, *both),
    )


def _planes(pair: OutputPair, row: int) -> list[NDArray[Any]]:
    outputs = zip(pair.sides, (pair.reference[row], pair.run[pair.order[row]]), strict=True)
    return [planes_of(output, side.picture_size, side.channels_last) for side, output in outputs]


def _maps(pair: OutputPair, row: int) -> list[Classes]:
    """Give both sides' classes at the larger size, since a port may resize its scores itself."""
    both = _planes(pair, row)
    return [classes_at(planes, max(each.shape[1:] for each in both)) for planes in both]


def _pixel_counts(classes: Classes) -> dict[int, int]:
    counts = np.bincount(classes.ravel())
    return {label: int(counts[label]) for label in np.flatnonzero(counts).tolist()}


def _lost_pixels(losses: dict[int, list[float]], margin: float) -> list[LostClass]:
    return [
        LostClass(
            label,
            f"of its pixels in {count:,} of the {len(losses[label]):,} samples where the reference has it",
        )
        for label, count in lost_in_most(losses, margin)
    ]


def _draw(
    pair: OutputPair, equal: NDArray[np.float64], row: int, picture: NDArray[np.uint8], sample: Sample
) -> Captioned:
    before, after = _maps(pair, row)
    apart = _SAME_AND_OTHER[(before != after).view(np.uint8)]
    frames = {"reference": coloured(before), "run": coloured(after), "difference": apart}
    return strip(picture, sample, frames, f"{equal[row]:.1%} of the pixels agree")
