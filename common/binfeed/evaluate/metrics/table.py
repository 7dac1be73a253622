"""The metrics, and the choice of one for an output."""

from typing import Any

from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.evaluate.metrics import classification
from binfeed.evaluate.metrics.metric import Metric, Scorer, Scoring

METRICS = [classification.METRIC]
"""The first that takes an output has it."""


def choose_metric(sample_output: NDArray[Any], scoring: Scoring) -> tuple[Metric, Scorer] | None:
    """Find the metric for an output, given one sample's."""
    offers = ((metric, metric.scorer(sample_output, scoring)) for metric in METRICS)
    return next(((metric, scorer) for metric, scorer in offers if scorer), None)


def metric_named(name: str) -> Metric:
    for metric in METRICS:
        if metric.name == name:
            return metric
    raise BinfeedError(f"A run's outputs are of the kind {name}, which this binfeed lacks. Upgrade binfeed.")
