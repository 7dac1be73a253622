"""The metrics, and the choice of one for an output."""

from typing import Any

from numpy.typing import NDArray

from binfeed.core.text import tensor_type
from binfeed.evaluate.metrics import class_map, classification, embedding
from binfeed.evaluate.metrics.metric import Findings, Metric, Scorer, Scoring


def _unscored(sample_output: NDArray[Any], scoring: Scoring) -> Scorer:
    return Scorer(
        f"a sample's output is {tensor_type(sample_output.dtype, sample_output.shape)}, not class scores"
    )


TENSOR = Metric("tensor", _unscored, lambda pair: Findings())
"""Any output at all. Like every other, it is judged by its distance from the reference's."""

METRICS = [classification.METRIC, embedding.METRIC, class_map.METRIC, TENSOR]
"""The first that takes an output has it."""


def choose_metric(sample_output: NDArray[Any], scoring: Scoring) -> tuple[Metric, Scorer]:
    """Find the metric for an output, given one sample's."""
    offers = ((metric, metric.scorer(sample_output, scoring)) for metric in METRICS)
    return next((metric, scorer) for metric, scorer in offers if scorer)


def metric_named(name: str) -> Metric:
    return next((metric for metric in METRICS if metric.name == name), TENSOR)
