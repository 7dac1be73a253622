"""The task for segmenters: mIoU against masks, and the pixels whose class a port keeps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from binfeed.core.sample import Mask, Sample, Target
from binfeed.core.target_files import read_mask
from binfeed.verdict.tasks.figures import Figure, FigureKind, PairedDifference
from binfeed.verdict.tasks.jackknife import JackknifeDifference
from binfeed.verdict.tasks.maps import is_map
from binfeed.verdict.tasks.segmentation.explain import explain
from binfeed.verdict.tasks.segmentation.iou import MIOU, class_ious, miou_jackknife
from binfeed.verdict.tasks.segmentation.mask_scorer import MaskScorer
from binfeed.verdict.tasks.task import Findings, OutputPair, Scoring, Stats, Task, of_rows


def is_no_picture(sample_output: NDArray[Any], channels_last: bool) -> bool:
    """Whether an output is a map with another number of channels than a grey or colour picture has."""
    has_channels = sample_output.squeeze().ndim == sample_output.ndim == 3
    return has_channels and sample_output.shape[-1 if channels_last else 0] != 3


def _miou(stats: Stats) -> float:
    return float(np.nanmean(class_ious(stats)))


class Segmentation(Task[NDArray[Any]]):
    name = "segmentation"
    target_type = Mask
    figure_kinds = (MIOU, FigureKind("pixel_accuracy", "pixel accuracy"))
    gate_without_figures: ClassVar = {"min_agreement": 99.0}
    gates_on_a_mean = ("--min-agreement",)
    close_agreement = 0.98

    def reads(self, sample_output: NDArray[Any]) -> bool:
        return is_map(sample_output)

    def scorer(self, sample_output: NDArray[Any], scoring: Scoring) -> MaskScorer:
        return MaskScorer(sample_output, scoring)

    def figures(self, stats: Stats, distinct: NDArray[np.bool_]) -> dict[str, Figure]:
        jackknife = miou_jackknife(of_rows(stats, distinct))
        return {
            "miou": Figure(_miou(stats), jackknife.interval if jackknife else None),
            "pixel_accuracy": Figure(float(stats["both"].sum() / stats["labelled"].sum())),
        }

    def difference(
        self, reference: Stats, run: Stats, distinct: NDArray[np.bool_]
    ) -> PairedDifference | None:
        before, after = (miou_jackknife(of_rows(stats, distinct)) for stats in (reference, run))
        if before is None or after is None:
            return None
        return replace(
            JackknifeDifference.of(MIOU, before, after), reference=_miou(reference), run=_miou(run)
        )

    def lacks_a_class(self, part: Sequence[Sample], stats: Stats, whole: Sequence[Target | None]) -> bool:
        if not stats:
            return False
        seen = [-1, *np.flatnonzero(stats["labelled"].any(axis=0))]
        return any(not np.isin(read_mask(each), seen).all() for each in whole if isinstance(each, Mask))

    def explain(self, pair: OutputPair) -> Findings:
        return explain(pair)


TASK = Segmentation()
