"""The task for detectors: COCO's mAP, and the confident boxes that a port keeps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from binfeed.core.boxes import Objects
from binfeed.core.decoding import DETECTION
from binfeed.core.sample import Sample, Target
from binfeed.verdict.tasks.detection.average_precision import mean_ap, precisions_by_area
from binfeed.verdict.tasks.detection.box_decoder import BoxDecoder
from binfeed.verdict.tasks.detection.boxes import COLUMNS, Detections
from binfeed.verdict.tasks.detection.explain import explain
from binfeed.verdict.tasks.detection.interval import MAP, map_difference, map_jackknife
from binfeed.verdict.tasks.detection.matching import match
from binfeed.verdict.tasks.figures import Figure, FigureKind, PairedDifference
from binfeed.verdict.tasks.task import Findings, OutputPair, Scoring, Stats, Task, of_rows

_SIZES = ("small", "medium", "large")


class Detection(Task[list[Detections]]):
    name = DETECTION
    target_type = Objects
    decodes = True
    figure_kinds = (
        MAP,
        FigureKind("map50", "mAP50"),
        FigureKind("map75", "mAP75", shown="report"),
        *(FigureKind(f"map_{size}", f"mAP {size}", shown="report") for size in _SIZES),
    )
    gate_without_figures: ClassVar = {"min_agreement": 95.0}
    close_agreement = 0.9

    def decoder(self, examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> BoxDecoder:
        return BoxDecoder(examples, scoring)

    def reads(self, sample_output: NDArray[Any]) -> bool:
        return sample_output.shape[1:] == (COLUMNS,)

    def decode(self, outputs: NDArray[Any], samples: Sequence[Sample]) -> list[Detections]:
        return list(map(Detections.of, outputs))

    def stats(self, predictions: list[Detections], samples: Sequence[Sample]) -> Stats:
        return match(predictions, samples)

    def figures(self, stats: Stats, distinct: NDArray[np.bool_]) -> dict[str, Figure]:
        by_area = precisions_by_area(stats)
        precisions = by_area["all"]
        values = {
            "map": mean_ap(precisions),
            "map50": mean_ap(precisions[:, 0]),
            "map75": mean_ap(precisions[:, 5]),
        }
        values |= {f"map_{size}": mean_ap(by_area[size]) for size in _SIZES}
        jackknife = map_jackknife(of_rows(stats, distinct))
        intervals = {"map": jackknife.interval} if jackknife else {}
        return {
            name: Figure(value, intervals.get(name)) for name, value in values.items() if value is not None
        }

    def difference(
        self, reference: Stats, run: Stats, distinct: NDArray[np.bool_]
    ) -> PairedDifference | None:
        return map_difference(reference, run, distinct)

    def lacks_a_class(self, part: Sequence[Sample], stats: Stats, whole: Sequence[Target | None]) -> bool:
        return _class_count(sample.target for sample in part) < _class_count(whole)

    def explain(self, pair: OutputPair) -> Findings:
        return explain(pair)


def _class_count(targets: Iterable[Target | None]) -> int:
    """Count them, since a run may have renumbered them."""
    return len(
        {box.label for each in targets if isinstance(each, Objects) for box in each.boxes if not box.crowd}
    )


TASK = Detection()
