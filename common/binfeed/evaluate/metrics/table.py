"""The tasks, and the choice of one for a model. A shape can rule a task out, but never decides it."""

from typing import Any

from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import tensor_type
from binfeed.evaluate.metrics import classification, embedding, segmentation
from binfeed.evaluate.metrics.metric import Metric, Scorer, Scoring


def _unscored(sample_output: NDArray[Any], scoring: Scoring) -> Scorer:
    if scoring.batch_set.labels is None:
        return Scorer(scoring, "the set has no labels")
    output = tensor_type(sample_output.dtype, sample_output.shape)
    return Scorer(scoring, f"a sample's output, {output}, is not read as class scores")


TENSOR = Metric("tensor", lambda output: True, _unscored, embedding.METRIC.compare, lambda is_labelled: {})
"""Outputs of no known meaning."""

METRICS = [classification.METRIC, embedding.METRIC, segmentation.METRIC, TENSOR]


def stated_metric(named: str | None, own: str | None, sample_output: NDArray[Any]) -> Metric | None:
    """Find the task that --task has `named`, else the model's `own`, if that reads its main output."""
    metric = next((each for each in METRICS if each.name == (named or own)), None)
    if metric and metric.reads(sample_output):
        return metric
    if named:
        raise BinfeedError(
            f"--task {named} does not fit the model, whose main output for a sample is "
            f"{tensor_type(sample_output.dtype, sample_output.shape)}. Name another task, or choose another "
            "output with --output-name."
        )
    return None


def metric_of_labels(labels: NDArray[Any] | None, sample_output: NDArray[Any]) -> Metric:
    """Find the task of a model that says nothing of itself. Labels that are classes make it a classifier."""
    is_classifier = labels is not None and classification.can_score(sample_output, labels)
    return classification.METRIC if is_classifier else TENSOR
