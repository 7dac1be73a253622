"""How sure an mAP is, and the difference between two. docs/detectors.md has the simulation behind it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.average_precision import average_precisions, jackknife, mean_ap
from binfeed.verdict.tasks.detection.boxes import Floats
from binfeed.verdict.tasks.figures import FigureKind, PairedDifference
from binfeed.verdict.tasks.statistics import FEWEST_FOR_A_MEAN, jackknife_error, unseen_loss
from binfeed.verdict.tasks.task import Stats, of_rows

MAP = FigureKind(
    "map",
    "mAP",
    legend="mAP is COCO's, over IoUs from 0.5 to 0.95. Its interval is a jackknife's over the pictures, and "
    "reaches further down because few pictures score higher than many.",
)


class Jackknife(NamedTuple):
    """An mAP, the same without each group of pictures, and the part of it that each picture carries."""

    value: float
    without_each: Floats
    weights: Floats

    @classmethod
    def of(cls, stats: Stats) -> Self | None:
        """Gives None where too few pictures have an object."""
        return cls.of_classes(jackknife(stats), stats["truths"][..., 0])

    @classmethod
    def of_classes(cls, by_class: Floats, objects: NDArray[np.uint16]) -> Self | None:
        """Average a `jackknife` over the classes, whose `objects` are [pictures, classes]."""
        if objects.any(axis=1).sum() < FEWEST_FOR_A_MEAN or np.isnan(by_class).all(axis=1).any():
            return None
        values, has = np.nanmean(by_class, axis=1), objects.any(axis=0)
        weights = objects[:, has] @ (by_class[0, has] / objects[:, has].sum(axis=0)) / has.sum()
        return cls(float(values[0]), values[1:], weights)

    @property
    def interval(self) -> tuple[float, float]:
        bias, reach = jackknife_error(self.value, self.without_each)
        reach = math.hypot(reach, unseen_loss(self.weights))
        return max(0.0, self.value - max(bias, 0) - reach), min(1.0, self.value + reach)


@dataclass(frozen=True, kw_only=True)
class MapDifference(PairedDifference):
    @classmethod
    def of(cls, reference: Jackknife, run: Jackknife) -> Self:
        difference = run.value - reference.value
        _, reach = jackknife_error(difference, run.without_each - reference.without_each)
        reach = math.hypot(reach, unseen_loss(reference.weights))
        return cls(
            kind=MAP,
            reference=reference.value,
            run=run.value,
            difference=difference,
            interval=(difference - reach, difference + reach),
            samples=len(reference.weights),
        )

    @property
    def method(self) -> str:
        return (
            "Points are the run's mAP minus the reference's. The interval is a paired jackknife's over the "
            "pictures, widened by what a few pictures that are not in the set could lose."
        )


def map_difference(reference: Stats, run: Stats, distinct: NDArray[np.bool_]) -> MapDifference | None:
    before, after = (Jackknife.of(of_rows(stats, distinct)) for stats in (reference, run))
    if before is None or after is None:
        return None
    paired = MapDifference.of(before, after)
    if distinct.all():
        return paired
    ours, theirs = (mean_ap(average_precisions(stats)) or 0.0 for stats in (reference, run))
    return replace(paired, reference=ours, run=theirs)
