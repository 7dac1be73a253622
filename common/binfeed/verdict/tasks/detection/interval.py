"""How sure an mAP is, and the difference between two. docs/detectors.md has the simulation behind it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.detection.average_precision import average_precisions, jackknife, mean_ap
from binfeed.verdict.tasks.figures import FigureKind
from binfeed.verdict.tasks.jackknife import Jackknife, JackknifeDifference
from binfeed.verdict.tasks.task import Stats, of_rows

MAP = FigureKind(
    "map",
    "mAP",
    article="an",
    legend="mAP is COCO's, over IoUs from 0.5 to 0.95. Its interval is a jackknife's over the pictures, and "
    "reaches further down because few pictures score higher than many.",
)
MISSING_ALIKE = 2


def map_jackknife(stats: Stats) -> Jackknife | None:
    return Jackknife.of(jackknife(stats), stats["truths"][..., 0], MISSING_ALIKE)


def map_difference(reference: Stats, run: Stats, distinct: NDArray[np.bool_]) -> JackknifeDifference | None:
    before, after = (map_jackknife(of_rows(stats, distinct)) for stats in (reference, run))
    if before is None or after is None:
        return None
    paired = JackknifeDifference.of(MAP, before, after)
    if distinct.all():
        return paired
    ours, theirs = (mean_ap(average_precisions(stats)) or 0.0 for stats in (reference, run))
    return replace(paired, reference=ours, run=theirs)
