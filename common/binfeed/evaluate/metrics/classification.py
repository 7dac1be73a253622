"""The metric for a classifier: top-1, top-5 and mean class accuracy, and the predictions that change.

A sample's output is a score for each class, or else one value: the class's number, or one score for two
classes. Ties go to the lower class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names
from binfeed.evaluate.metrics.embedding import neighbours_kept
from binfeed.evaluate.metrics.label_diagnosis import (
    IMAGENET_CLASSES,
    diagnose,
    diagnose_names,
    is_near_chance,
    usual_causes,
)
from binfeed.evaluate.metrics.metric import Change, ClassLoss, Findings, Metric, OutputPair, Scorer, Scoring
from binfeed.evaluate.metrics.statistics import Top1, share_agreement, wilson_interval
from binfeed.evaluate.outputs import are_probabilities, row_chunks, softmax
from binfeed.evaluate.run import CLASSIFICATION, ClassAccuracy, Result
from binfeed.labels.imagenet import readable_name

_ROUNDING = 0.01  # of the range of a sample's scores: float16 stays within it
_LISTED_CLASSES = 10
_MANY_TIES = 0.01
_MANY_CHANGES = 0.05
_FEWEST_CANCELLED = 3


class ClassScorer(Scorer):
    """Scores outputs of `width` values a sample. Refuses at once labels that count from 1."""

    def __init__(self, width: int, scoring: Scoring) -> None:
        super().__init__()
        self._scoring, self._columns = scoring, None
        labels, names, remarks = scoring.batch_set.labels, scoring.batch_set.class_names, scoring.remarks
        if scoring.untrained or labels is None:
            self.no_accuracy_reason = (
                "the model is untrained" if scoring.untrained else "the set has no labels"
            )
            return
        lowest, highest = int(labels.min()), int(labels.max())
        self._class_count = width if width > 1 else max(2, len(names), highest + 1)
        if lowest >= 1 and highest == self._class_count:
            raise BinfeedError(
                f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes 0 "
                f"to {width - 1:,}. If the labels count from 1, make the set again with --label-offset -1."
            )
        if lowest < 0 or highest >= self._class_count:
            self.no_accuracy_reason = f"the model's {width:,} outputs are not scores of the set's classes"
            remarks.warn(
                f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes "
                f"0 to {width - 1:,}, so there is no accuracy. That is as it should be for an embedding. "
                "For a classifier, label the set with its own classes (--class-map folders numbers them "
                "from 0)."
            )
            return
        if highest < IMAGENET_CLASSES and background_columns(width, len(names)):
            self.label_offset = 1
            remarks.note(
                "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
            )
        self._columns = labels + self.label_offset
        if len(names) not in (0, self._class_count - self.label_offset):
            remarks.warn(
                f"The set has {counted(len(names), 'class', 'classes')} ({some_names(names)}) and the model "
                f"scores {self._class_count:,}, so their class numbers are unlikely to agree and the "
                "accuracy may mean nothing. For an ImageNet model, name the folders by WordNet id, such as "
                "n01440764."
            )

    def with_figures(self, result: Result, outputs: NDArray[Any], distinct: NDArray[np.bool_]) -> Result:
        if (columns := self._columns) is None:
            return result
        predicted = predictions(outputs)
        right, in_top5 = predicted == columns, None
        if outputs.shape[1] > 1:
            in_top5 = np.concatenate([true_ranks(outputs[r], columns[r]) for r in row_chunks(outputs)]) < 5
        elif not 0 <= predicted.min() <= predicted.max() <= self._class_count:
            raise BinfeedError(
                f"The model's one value a sample runs from {predicted.min():,} to {predicted.max():,}, so "
                f"it is no number of the set's {self._class_count:,} classes. If it is a quantised score, "
                "export the model with a float output."
            )
        return replace(
            result,
            top1=float(right.mean()),
            top1_interval=wilson_interval(int(right[distinct].sum()), int(distinct.sum())),
            top5=None if in_top5 is None else float(in_top5.mean()),
            top5_interval=None
            if in_top5 is None
            else wilson_interval(int(in_top5[distinct].sum()), int(distinct.sum())),
            mean_class_accuracy=mean_class_accuracy(predicted, columns),
            top1_among_classes=self._top1_among_classes(outputs, columns),
            worst_classes=self._worst_classes(right),
        )

    def _top1_among_classes(self, outputs: NDArray[Any], columns: NDArray[np.int64]) -> float | None:
        """Score a set with some of ImageNet's classes among those alone, as for ImageNet-R and -A."""
        used = np.unique(columns)
        if outputs.shape[1] - self.label_offset != IMAGENET_CLASSES or not 1 < len(used) < IMAGENET_CLASSES:
            return None
        if len(self._scoring.batch_set.class_names) not in (0, IMAGENET_CLASSES):
            return None  # the set has classes of its own
        if self._scoring.batch_set.subset and len(used) == len(columns):
            return None  # the classes may be those that --limit reached
        best = np.concatenate([outputs[rows][:, used].argmax(axis=1) for rows in row_chunks(outputs)])
        return float(np.mean(used[best] == columns))

    def _worst_classes(self, right: NDArray[np.bool_]) -> list[ClassAccuracy]:
        batch_set = self._scoring.batch_set
        assert batch_set.labels is not None
        sizes, hits = np.bincount(batch_set.labels), np.bincount(batch_set.labels, right)
        labels = sorted(np.flatnonzero(hits < sizes).tolist(), key=lambda n: (hits[n] / sizes[n], -sizes[n]))
        return [
            ClassAccuracy(
                label=n, name=class_name(batch_set.class_names, n), samples=int(sizes[n]), right=int(hits[n])
            )
            for n in labels[:_LISTED_CLASSES]
        ]

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        scoring, first = self._scoring, next(iter(outputs.values()))
        if (columns := self._columns) is not None:
            if first.shape[1] == 1:
                scoring.remarks.note(f"The model's one value a sample is read as {_single_value(first)[0]}.")
            self._diagnose(predictions(first), columns)
            if ties := count_ties(first):
                say = scoring.remarks.warn if ties >= _MANY_TIES * len(first) else scoring.remarks.note
                say(
                    f"Several classes tie for first place in {ties:,} of {counted(len(first), 'sample')}, "
                    "and the lowest counts as predicted. Outputs that are clipped or coarsely rounded do "
                    "that."
                )
        for warning in disagreements(outputs, scoring.batch_set.sources):
            scoring.remarks.warn(warning)

    def _diagnose(self, predicted: NDArray[np.int64], columns: NDArray[np.int64]) -> None:
        """Warn of labels that look wrong: by the model's names for its classes, or by its predictions."""
        offset, width, scoring = self.label_offset, self._class_count, self._scoring
        found = [diagnose_names(predicted, columns, offset, width, scoring)]
        if not (found[0] and found[0].premise):
            found.append(diagnose(predicted, columns, width, usual_causes(columns, offset, width, scoring)))
        for diagnosis in filter(None, found):
            scoring.remarks.warn(diagnosis.warning)
            self.label_fault = diagnosis.premise


def _scorer(sample_output: NDArray[Any], scoring: Scoring) -> Scorer | None:
    if not scoring.is_main or sample_output.ndim != 1 or not sample_output.size:
        return None
    labels = scoring.batch_set.labels
    has_two_classes = labels is not None and len(scoring.batch_set.class_names) <= 2 and labels.max() <= 1
    if sample_output.size > 1 or has_two_classes or float(sample_output[0]).is_integer():
        return ClassScorer(sample_output.size, scoring)
    return None


def _compare(pair: OutputPair) -> Findings:
    if pair.run.ndim != 2:
        return Findings()
    before = predictions(pair.reference) - pair.label_offset
    after = predictions(pair.run)[pair.order] - pair.label_offset - pair.column_shift
    labels, rows = pair.labels, np.flatnonzero(before != after)
    confidences = _confidences(pair.reference, rows), _confidences(pair.run, pair.order[rows])
    changes = [
        Change(
            pair.sources[r], None if labels is None else int(labels[r]), int(before[r]), int(after[r]), *both
        )
        for r, *both in zip(rows.tolist(), *confidences, strict=True)
    ]
    findings = Findings(
        changes=changes, agreement=share_agreement((before == after)[pair.distinct]), class_axis=1
    )
    if labels is None:  # then nothing tells a classifier from an embedder
        return replace(findings, shares=neighbours_kept(pair))
    top1 = Top1.of(before == labels, after == labels, pair.distinct)
    is_weak = is_near_chance(top1.reference, max(2, pair.reference.shape[1]))
    cautions = []
    if len(rows) >= _MANY_CHANGES * len(labels) and top1.gained >= max(_FEWEST_CANCELLED, top1.lost / 2):
        cautions.append(
            f"{len(rows) / len(labels):.1%} of the predictions changed. Top-1 hides that, because "
            f"{top1.gained:,} gained cancel against {top1.lost:,} lost. --min-agreement judges it."
        )
    if (ties := count_ties(pair.run)) >= _MANY_TIES * len(labels) + (own := count_ties(pair.reference)):
        cautions.append(
            f"Classes tie for first place in {counted(ties, 'sample')} of the run, against {own:,} of the "
            "reference, so its top-1 depends on how ties are broken."
        )
    return replace(
        findings,
        top1=top1,
        class_losses=_class_losses(labels, before == labels, after == labels),
        shares=neighbours_kept(pair) if is_weak else {},
        cautions=cautions,
    )


METRIC = Metric(CLASSIFICATION, _scorer, _compare)


def background_columns(width: int, class_count: int) -> int:
    """Count 1 where the first of 1,001 outputs is a background class. A `class_count` of 0 is unknown."""
    return int(width == IMAGENET_CLASSES + 1 and class_count in (0, IMAGENET_CLASSES))


def class_name(names: Sequence[str], label: int) -> str:
    """Give a class's name for people, which is empty where it has only its number."""
    return readable_name(names[label]) if 0 <= label < len(names) and names[label] != str(label) else ""


def predictions(outputs: NDArray[Any]) -> NDArray[np.int64]:
    """Give each sample's top-1 column."""
    if outputs.shape[1] == 1:
        return _single_value(outputs)[1]
    return np.concatenate([outputs[rows].argmax(axis=1) for rows in row_chunks(outputs)], dtype=np.int64)


def _single_value(outputs: NDArray[Any]) -> tuple[str, NDArray[np.int64]]:
    """Say what one value a sample stands for, and give the classes that it means."""
    values = np.asarray(outputs[:, 0], np.float64)
    if (values == values.round()).all():
        return "the class's number", values.astype(np.int64)
    if ((values >= 0) & (values <= 1)).all():
        return "the probability of class 1", (values > 0.5).astype(np.int64)
    return "the logit of class 1", (values > 0).astype(np.int64)


def true_ranks(scores: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count, for each sample, the classes that come before the true one."""
    true = np.take_along_axis(scores, columns[:, None], axis=1)
    before = np.where(np.arange(scores.shape[1]) < columns[:, None], scores >= true, scores > true)
    ranks: NDArray[np.int64] = before.sum(axis=1)
    return ranks


def mean_class_accuracy(predicted: NDArray[np.int64], columns: NDArray[np.int64]) -> float:
    """Give the mean of each class's own top-1.

    As in mmaction2, a class that is predicted and has no samples counts as 0, and one that is neither
    predicted nor labelled does not count.
    """
    width = max(predicted.max(), columns.max()) + 1
    hits = np.bincount(columns[predicted == columns], minlength=width)
    shares = hits / np.maximum(np.bincount(columns, minlength=width), 1)
    return float(shares[np.union1d(predicted, columns)].mean())


def count_ties(scores: NDArray[Any]) -> int:
    """Count the samples in which several classes have the best score."""
    chunks = (scores[rows] for rows in row_chunks(scores))
    return sum(int(((chunk == chunk.max(axis=1, keepdims=True)).sum(axis=1) > 1).sum()) for chunk in chunks)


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


def _confidences(scores: NDArray[Any], rows: NDArray[np.int64]) -> list[float | None]:
    if scores.shape[1] == 1 or scores.dtype.kind != "f":
        return [None] * len(rows)
    each = (np.asarray(scores[row], np.float64) for row in rows)
    return [float((one if are_probabilities(one) else softmax(one)).max()) for one in each]


def _class_losses(
    labels: NDArray[np.int64], was_right: NDArray[np.bool_], is_right: NDArray[np.bool_]
) -> list[ClassLoss]:
    """List the classes that lost most: by the samples lost, weighted by their share of the class."""
    classes, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    before, after = np.bincount(places, was_right), np.bincount(places, is_right)
    order = sorted(np.flatnonzero(after < before), key=lambda n: -((before[n] - after[n]) ** 2) / before[n])
    return [
        ClassLoss(
            label=int(classes[n]),
            samples=int(sizes[n]),
            reference_right=int(before[n]),
            run_right=int(after[n]),
        )
        for n in order[:_LISTED_CLASSES]
    ]
