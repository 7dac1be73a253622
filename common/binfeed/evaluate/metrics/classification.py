"""The metric for class scores: top-1, top-5 and mean class accuracy, and the predictions that change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names
from binfeed.evaluate.metrics.label_diagnosis import IMAGENET_CLASSES, diagnose, usual_causes
from binfeed.evaluate.metrics.metric import Change, Findings, Metric, OutputPair, Scorer, Scoring
from binfeed.evaluate.metrics.statistics import (
    Pairs,
    Top1,
    samples_to_settle,
    tango_interval,
    verdict,
    wilson_interval,
)
from binfeed.evaluate.outputs import non_finite_fault, row_chunks
from binfeed.evaluate.run import CLASSIFICATION, Result

UNSCORABLE = (
    "They cannot be scored. Check the weights and the set's normalisation, "
    "and look for an overflow if the model runs in float16."
)

_ROUNDING = 0.01  # of the range of a sample's scores: float16 stays within it


class Accuracy(NamedTuple):
    top1: float
    top5: float

    @classmethod
    def of_ranks(cls, ranks: NDArray[Any]) -> Self:
        return cls(float(np.mean(ranks < 1)), float(np.mean(ranks < 5)))


class ClassScorer(Scorer):
    """Scores `width` class scores a sample. Refuses at once labels that count from 1."""

    def __init__(self, width: int, scoring: Scoring) -> None:
        self._scoring, self._columns = scoring, None
        batch_set, remarks = scoring.batch_set, scoring.remarks
        if scoring.untrained or batch_set.labels is None:
            self.no_accuracy_reason = (
                "the model is untrained" if scoring.untrained else "the set has no labels"
            )
            return
        lowest, highest = int(batch_set.labels.min()), int(batch_set.labels.max())
        if lowest < 0 or highest > width or (highest == width and not lowest):
            self.no_accuracy_reason = f"the model's {width:,} outputs are not scores of the set's classes"
            remarks.warn(
                f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes "
                f"0 to {width - 1:,}, so there is no accuracy. For a classifier, label the set with its own "
                "classes (--class-map folders numbers the folders from 0)."
            )
            return
        self.label_offset = label_offset(width, batch_set.labels, len(batch_set.class_names))
        self._columns = batch_set.labels + self.label_offset
        if self.label_offset:
            remarks.note(
                "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
            )
        if doubt := class_doubt(batch_set.class_names, width - self.label_offset):
            remarks.warn(doubt)

    def with_figures(self, result: Result, outputs: NDArray[Any]) -> Result:
        if fault := non_finite_fault(outputs, self._scoring.batch_set.sources):
            message = f"At batch size {result.batch_size} the model gave {fault}."
            if self._columns is not None:
                raise BinfeedError(f"{message} {UNSCORABLE}")
            self._scoring.remarks.warn(message)
        if (columns := self._columns) is None:
            return result
        top1, top5 = accuracy(outputs, columns)
        return replace(
            result,
            top1=top1,
            top5=top5,
            mean_class_accuracy=mean_class_accuracy(outputs, columns),
            top1_interval=wilson_interval(round(top1 * len(columns)), len(columns)),
            top5_interval=wilson_interval(round(top5 * len(columns)), len(columns)),
        )

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        scoring, first = self._scoring, next(iter(outputs.values()))
        if (columns := self._columns) is not None:
            causes = usual_causes(columns, self.label_offset, first.shape[1], scoring)
            if warning := diagnose(predictions(first), columns, first.shape[1], causes):
                scoring.remarks.warn(warning)
        for warning in disagreements(outputs, scoring.batch_set.sources):
            scoring.remarks.warn(warning)


def _scorer(sample_output: NDArray[Any], scoring: Scoring) -> Scorer | None:
    is_vector = sample_output.ndim == 1 and sample_output.size > 1
    return ClassScorer(sample_output.size, scoring) if is_vector else None


def _compare(pair: OutputPair, margin: float) -> Findings:
    before = predictions(pair.reference) - pair.label_offset
    after = predictions(pair.run)[pair.order] - pair.label_offset - pair.column_shift
    labels = pair.labels
    changes = [
        Change(
            pair.sources[row], None if labels is None else int(labels[row]), int(before[row]), int(after[row])
        )
        for row in np.flatnonzero(before != after).tolist()
    ]
    top1 = None if labels is None else _top1(before == labels, after == labels, margin)
    return Findings(changes=changes, top1=top1)


METRIC = Metric(CLASSIFICATION, _scorer, _compare)


def background_columns(width: int, class_count: int) -> int:
    """Count 1 where the first of 1,001 outputs is a background class. A `class_count` of 0 is unknown."""
    return int(width == IMAGENET_CLASSES + 1 and class_count in (0, IMAGENET_CLASSES))


def label_offset(width: int, labels: NDArray[np.int64], class_count: int) -> int:
    """Give the column of label 0, or raise BinfeedError if the labels plainly count from 1."""
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest >= 1 and highest == width:
        raise BinfeedError(
            f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes 0 to "
            f"{width - 1:,}. If the labels count from 1, make the set again with --label-offset -1."
        )
    return background_columns(width, class_count) if highest < IMAGENET_CLASSES else 0


def class_doubt(class_names: Sequence[str], model_classes: int) -> str | None:
    """Word a warning if the set's classes are plainly not the model's."""
    if len(class_names) in (0, model_classes):
        return None
    return (
        f"The set has {counted(len(class_names), 'class', 'classes')} ({some_names(class_names)}) and the "
        f"model scores {model_classes:,}, so their class numbers are unlikely to agree and the accuracy may "
        "mean nothing. For an ImageNet model, name the folders by WordNet id, such as n01440764."
    )


def accuracy(scores: NDArray[Any], columns: NDArray[np.int64]) -> Accuracy:
    """Score finite `scores` [samples, width] against the true `columns`. Ties go to the lower index."""
    ranks = [true_ranks(scores[rows], columns[rows]) for rows in row_chunks(scores)]
    return Accuracy.of_ranks(np.concatenate(ranks))


def predictions(scores: NDArray[Any]) -> NDArray[np.int64]:
    """Give each sample's top-1 column. Ties go to the lower index."""
    return np.concatenate([scores[rows].argmax(axis=1) for rows in row_chunks(scores)], dtype=np.int64)


def mean_class_accuracy(scores: NDArray[Any], columns: NDArray[np.int64]) -> float:
    """Give the mean of each class's own top-1.

    As in mmaction2, a class that is predicted and has no samples counts as 0, and one that is neither
    predicted nor labelled does not count.
    """
    predicted = predictions(scores)
    width = scores.shape[1]
    hits = np.bincount(columns[predicted == columns], minlength=width)
    shares = hits / np.maximum(np.bincount(columns, minlength=width), 1)
    return float(shares[np.union1d(predicted, columns)].mean())


def true_ranks(scores: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count, for each sample, the classes that come before the true one."""
    true = np.take_along_axis(scores, columns[:, None], axis=1)
    before = np.where(np.arange(scores.shape[1]) < columns[:, None], scores >= true, scores > true)
    ranks: NDArray[np.int64] = before.sum(axis=1)
    return ranks


def disagreements(scores: Mapping[int, NDArray[Any]], sources: Sequence[str]) -> list[str]:
    """Word a warning for each batch size whose predictions are not those of the first."""
    if len(scores) < 2:
        return []
    (first_size, first), *others = scores.items()
    expected = predictions(first)
    warnings = []
    for size, other in others:
        changed = np.flatnonzero(predictions(other) != expected).tolist()
        if not changed:
            continue
        meaning = (
            "Their best classes are nearly tied, and the outputs differ no more than rounding explains."
            if all(_are_close(first[row], other[row]) for row in changed)
            else "The outputs differ by more than rounding: look for a layer that mixes a batch's samples, "
            "such as batch norm in training mode or dynamic quantisation, or for dropout left on."
        )
        warnings.append(
            f"Predictions at batch size {size} differ from those at {first_size} for {len(changed):,} of "
            f"{counted(len(sources), 'sample')} ({some_names([sources[row] for row in changed])}). {meaning}"
        )
    return warnings


def _are_close(one: NDArray[Any], other: NDArray[Any]) -> bool:
    wide = one.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(wide - other).max() <= _ROUNDING * np.ptp(wide))


def _top1(was_right: NDArray[np.bool_], is_right: NDArray[np.bool_], margin: float) -> Top1:
    pairs = Pairs(len(was_right), int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum()))
    outcome = verdict(pairs, margin)
    return Top1(
        reference=float(was_right.mean()),
        run=float(is_right.mean()),
        lost=pairs.lost,
        gained=pairs.gained,
        difference=pairs.difference,
        interval=tango_interval(pairs),
        verdict=outcome,
        samples_to_settle=samples_to_settle(pairs, margin) if outcome == "INCONCLUSIVE" else None,
    )
