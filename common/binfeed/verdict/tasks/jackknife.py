"""How sure a mean over classes is, such as mAP or mIoU, and the difference between two."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.figures import FigureKind, PairedDifference
from binfeed.verdict.tasks.statistics import FEWEST_FOR_A_MEAN, jackknife_error, unseen_loss

MOST_GROUPS = 50
"""Neighbouring pictures are left out together, so that one video's frames do not pass for independent."""


class Jackknife(NamedTuple):
    """A figure, the same without each group of pictures, and what pictures not in the set could lose."""

    value: float
    without_each: NDArray[np.float64]
    unseen: float
    samples: int

    @classmethod
    def of(cls, by_class: NDArray[np.float64], amounts: NDArray[Any], missing_alike: float) -> Self | None:
        """Average over the classes. Gives None where too few pictures have any.

        Args:
            by_class: [1 + groups, classes], for all the pictures and then without each group.
            amounts: [pictures, classes], the objects or pixels that the labels have.
            missing_alike: How many pictures like the weightiest the set may have missed.
        """
        if amounts.any(axis=1).sum() < FEWEST_FOR_A_MEAN or np.isnan(by_class).all(axis=1).any():
            return None
        values, has = np.nanmean(by_class, axis=1), amounts.any(axis=0)
        weights = amounts[:, has] @ (by_class[0, has] / amounts[:, has].sum(axis=0)) / has.sum()
        return cls(float(values[0]), values[1:], unseen_loss(weights, missing_alike), len(weights))

    @property
    def interval(self) -> tuple[float, float]:
        bias, reach = jackknife_error(self.value, self.without_each)
        reach = math.hypot(reach, self.unseen)
        return max(0.0, self.value - max(bias, 0) - reach), min(1.0, self.value + reach)


@dataclass(frozen=True, kw_only=True)
class JackknifeDifference(PairedDifference):
    @classmethod
    def of(cls, kind: FigureKind, reference: Jackknife, run: Jackknife) -> Self:
        difference = run.value - reference.value
        _, reach = jackknife_error(difference, run.without_each - reference.without_each)
        return cls(
            kind=kind,
            reference=reference.value,
            run=run.value,
            difference=difference,
            interval=(difference - reach, difference + reach),
            samples=reference.samples,
        ).widened(reference.unseen)

    @property
    def method(self) -> str:
        return (
            f"Points are the run's {self.kind.title} minus the reference's. The interval is a paired "
            "jackknife's over the pictures, widened by what a few pictures that are not in the set could "
            "lose."
        )
