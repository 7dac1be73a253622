"""The task for classifiers: top-1, top-5 and mean class accuracy, and the predictions that change.

A sample's output is a score for each class, or else one value: the class's number, or one score for two
classes. Ties go to the lower class.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names
from binfeed.evaluate.metrics.label_diagnosis import (
    IMAGENET_CLASSES,
    Cause,
    diagnose,
    diagnose_order,
    is_near_chance,
    usual_causes,
)
from binfeed.evaluate.metrics.metric import (
    ONE_CLASS,
    Change,
    ClassLoss,
    Findings,
    LostClass,
    Metric,
    OutputPair,
    Scorer,
    Scoring,
)
from binfeed.evaluate.metrics.statistics import (
    Pairs,
    Top1,
    establishes_drop,
    share_agreement,
    wilson_interval,
)
from binfeed.evaluate.outputs import SingleValue, are_probabilities, row_chunks, softmax
from binfeed.evaluate.run import CLASSIFICATION, ClassAccuracy, Result
from binfeed.labels.classes import Classes, loose_name
from binfeed.labels.imagenet import is_wnid, readable_name

DEFAULT_MAX_DROP = 1.0
CALIBRATION_OVERLAP = "calibration-overlap"

_DOUBTFUL_LABELS = "doubtful-labels"
_OTHER_CLASSES = "the set's classes are not the model's"
_CLASS_MAP = "Make the set again with a --class-map FILE that lists the model's classes"
_IF_AN_EMBEDDING = "give --task embedding if it is no classifier"
_ROUNDING = 0.01  # of the range of a sample's scores: float16 stays within it
_LISTED_CLASSES = 10
_MANY_TIES = 0.01
_MANY_CHANGES = 0.05
_FEWEST_CANCELLED = 3


class ClassScorer(Scorer):
    """Scores outputs of `width` values a sample. Refuses at once labels that count from 1."""

    def __init__(self, width: int, scoring: Scoring) -> None:
        super().__init__(scoring)
        self._scoring, self._names = scoring, scoring.batch_set.class_names
        self._is_unconfirmed = False  # whether something speaks against the set's classes being the model's
        self._columns: NDArray[np.int64] | None = None
        if scoring.untrained or self.labels is None:
            self.no_accuracy_reason = (
                "the model is untrained" if scoring.untrained else "the set has no labels"
            )
        elif self._follow_own_names(width) and self._fit_classes(width) and self._is_held_out():
            self._columns = self.labels + self.label_offset

    def _follow_own_names(self, width: int) -> bool:
        """Number the labels by the model's own names for its classes, and tell whether they can be scored."""
        assert self.labels is not None
        own, names = tuple(self._scoring.model_classes), self._names
        if len(own) != width:
            return True
        if not 0 <= self.labels.min() <= self.labels.max() < len(names):
            is_reordered = all(map(str.isdecimal, own)) and list(map(int, own)) != sorted(map(int, own))
            return not is_reordered or not self.withhold(
                _DOUBTFUL_LABELS,
                "the labels may be the names of the model's classes, or their places",
                f"The model's classes are named by numbers in another order ({some_names(own, 4)}), so a "
                "label may be a name or a place.",
                "If they are names, make the set again with a --class-map FILE that lists them in that order",
            )
        shift = background_columns(width, len(names))
        places = _places_among(own, {label: names[label] for label in np.unique(self.labels).tolist()}, shift)
        self._is_unconfirmed = not places and not any(map(is_wnid, names))
        moved = [f"{names[label]} is {place}" for label, place in places.items() if place != label + shift]
        if unknown := [names[label] for label in np.unique(self.labels).tolist() if label not in places]:
            return not moved or not self.withhold(
                _DOUBTFUL_LABELS,
                _OTHER_CLASSES,
                f"In the model's own list of classes {some_names(moved)}, unlike in the set, and it has no "
                f"one class for {some_names(unknown)}.",
                _CLASS_MAP,
            )
        self._names = own[shift:]
        if moved:
            self._scoring.remarks.note(f"Labels follow the model's own list of classes: {some_names(moved)}.")
            self.labels = np.array([places[label] for label in self.labels.tolist()], np.int64)
            self._names = self.class_names = own
        return True

    def _fit_classes(self, width: int) -> bool:
        """Find the column of label 0, and tell whether the set's classes can be the model's."""
        assert self.labels is not None
        names, lowest, highest = self._names, int(self.labels.min()), int(self.labels.max())
        self._class_count = width if width > 1 else max(2, len(names), highest + 1)
        scope = (
            f"The set's labels run from {lowest:,} to {highest:,}, and the model scores only classes 0 to "
            f"{width - 1:,}."
        )
        if lowest >= 1 and highest == self._class_count:
            raise BinfeedError(
                f"{scope} If the labels count from 1, make the set again with --label-offset -1."
            )
        if lowest < 0 or highest >= self._class_count:
            self.no_accuracy_reason = f"the model's {width:,} outputs are not scores of the set's classes"
            self.doubts.append(
                f"{scope} {_CLASS_MAP} (or --class-map folders, if it was trained on just these), or "
                f"{_IF_AN_EMBEDDING}."
            )
            note(f"There is no accuracy. {self.doubts[-1]}")
            return False
        if highest < IMAGENET_CLASSES and background_columns(width, len(names)):
            self.label_offset = 1
            self._scoring.remarks.note(
                "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
            )
        are_numbers = all(name.isdecimal() and int(name) == label for label, name in enumerate(names))
        if len(names) == self._class_count - self.label_offset:
            return True
        if are_numbers:
            self._is_unconfirmed |= highest + 1 < self._class_count - self.label_offset
            return True
        return not self.withhold(
            _DOUBTFUL_LABELS,
            _OTHER_CLASSES,
            f"The set has {counted(len(names), 'class', 'classes')} ({some_names(names)}), and the model "
            f"scores {self._class_count:,}.",
            f"{_CLASS_MAP} (ImageNet's need only folders named by WordNet id), {_IF_AN_EMBEDDING}",
        )

    def _is_held_out(self) -> bool:
        shared, total = self._scoring.calibrated_on, self._scoring.batch_set.sample_count
        return not shared or not self.withhold(
            CALIBRATION_OVERLAP,
            "the model was calibrated on these samples",
            f"The model was calibrated on {len(shared):,} of the {counted(total, 'sample')} "
            f"({some_names(shared)}), which flatters its accuracy.",
            "Calibrate on other samples",
        )

    def with_figures(self, result: Result, outputs: NDArray[Any], distinct: NDArray[np.bool_]) -> Result:
        if (columns := self._columns) is None:
            return result
        predicted = predictions(outputs)
        right, in_top5 = predicted == columns, None
        if outputs.shape[1] > 1:
            in_top5 = np.concatenate([true_ranks(outputs[r], columns[r]) for r in row_chunks(outputs)]) < 5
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
        if len(self._names) not in (0, IMAGENET_CLASSES):
            return None  # the set has classes of its own
        if self._scoring.batch_set.subset and len(used) == len(columns):
            return None  # the classes may be those that --limit reached
        best = np.concatenate([outputs[rows][:, used].argmax(axis=1) for rows in row_chunks(outputs)])
        return float(np.mean(used[best] == columns))

    def _worst_classes(self, right: NDArray[np.bool_]) -> list[ClassAccuracy]:
        assert self.labels is not None
        sizes, hits = np.bincount(self.labels), np.bincount(self.labels, right)
        labels = sorted(np.flatnonzero(hits < sizes).tolist(), key=lambda n: (hits[n] / sizes[n], -sizes[n]))
        return [
            ClassAccuracy(label=n, name=class_name(self._names, n), samples=int(sizes[n]), right=int(hits[n]))
            for n in labels[:_LISTED_CLASSES]
        ]

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        remarks, first = self._scoring.remarks, next(iter(outputs.values()))
        if (columns := self._columns) is not None:
            if first.shape[1] == 1:
                for each in outputs.values():
                    self._require_classes(predictions(each))
                remarks.note(f"The model's one value a sample is read as {SingleValue.of(first).value}.")
            self._diagnose(predictions(first), columns)
            if ties := count_ties(first):
                remarks.note(
                    f"Several classes tie for first place in {ties:,} of {counted(len(first), 'sample')}, "
                    "and the lowest counts as predicted. Outputs that are clipped or coarsely rounded do "
                    "that."
                )
        for disagreement in disagreements(outputs, self._scoring.batch_set.sources):
            remarks.note(disagreement)

    def _require_classes(self, predicted: NDArray[np.int64]) -> None:
        if not 0 <= predicted.min() <= predicted.max() <= self._class_count:
            raise BinfeedError(
                f"The model's one value a sample runs from {predicted.min():,} to {predicted.max():,}, so "
                f"it is no number of the set's {self._class_count:,} classes. If it is a quantised score, "
                "export the model with a float output."
            )

    def _diagnose(self, predicted: NDArray[np.int64], columns: NDArray[np.int64]) -> None:
        """Withhold the figures if the predictions show the labels to be wrong."""
        offset, width, scoring = self.label_offset, self._class_count, self._scoring
        causes = list(usual_causes(columns, offset, self._names, width, scoring))
        if self.class_names and (in_the_set := scoring.batch_set.labels) is not None:
            premise = "the model's own list of classes is out of date, and the set's order is right"
            causes.insert(0, Cause(premise, "Correct that list.", in_the_set))
        names = {label + offset: class_name(self._names, label) for label in range(len(self._names))}
        found = diagnose(predicted, columns, width, causes) or diagnose_order(
            predicted, columns, max(width, int(predicted.max()) + 1), names
        )
        if found:
            reason = f"the predictions fit the labels far better if {found.premise}"
            if self.withhold(_DOUBTFUL_LABELS, reason, found.finding, found.remedy.removesuffix(".")):
                self._columns, self.label_fault = None, found.premise
        elif self._is_unconfirmed and is_near_chance(float(np.mean(predicted == columns)), width):
            finding = "Top-1 is near chance, and the set's classes differ from the model's in name or number."
            if self.withhold(_DOUBTFUL_LABELS, _OTHER_CLASSES, finding, _CLASS_MAP):
                self._columns = None
        elif is_near_chance(wilson_interval(int((predicted == columns).sum()), len(columns))[1], width):
            scoring.remarks.note(
                f"Top-1 is near chance ({1 / width:.2%}), and these samples show no label offset or other "
                "order that explains it. Check the weights, the labels, and the input's layout and "
                "normalisation."
            )


def _places_among(own: Sequence[str], names: Mapping[int, str], shift: int) -> dict[int, int]:
    """Give the place in a model's `own` names of each label whose name has just one, and has it alone.

    A label stays `shift` after its number if its name fits there: ImageNet has two cranes and two maillots.
    """
    classes = Classes(tuple(own), {index: name.split(",") for index, name in enumerate(own)})
    places = {}
    for label, name in names.items():
        there = own[label + shift].split(",") if label + shift < len(own) else []
        if not set(map(loose_name, there)).isdisjoint(map(loose_name, name.split(","))):
            places[label] = label + shift
        elif len(found := classes.find(name)) == 1:
            places[label] = found[0]
    takers = Counter(places.values())
    return {label: place for label, place in places.items() if takers[place] == 1}


def can_score(sample_output: NDArray[Any], labels: NDArray[np.int64]) -> bool:
    """Whether an output can be held against these labels. One fraction tells only two classes apart."""
    if sample_output.ndim != 1:
        return False
    return sample_output.size > 1 or labels.max() <= 1 or float(sample_output[0]).is_integer()


def _compare(pair: OutputPair) -> Findings:
    if pair.reference.ndim != 2 or pair.run.ndim != 2:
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
        changes=changes,
        agreement=share_agreement((before == after)[pair.distinct]),
        class_axis=1,
        blind_spot=ONE_CLASS if len(np.unique(before)) == 1 else None,
    )
    truth = labels if pair.is_labelled else before  # without labels, the reference's classes stand in
    if truth is not None:
        was_right, is_right = ((each == truth)[pair.distinct] for each in (before, after))
        lost_classes = partial(_lost_classes, truth[pair.distinct], was_right, is_right)
        findings = replace(findings, lost_classes=lost_classes)
    if labels is None:
        return findings

    top1 = Top1.of(before == labels, after == labels, pair.distinct)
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
        cautions=cautions,
    )


METRIC = Metric(
    name=CLASSIFICATION,
    reads=lambda output: output.ndim == 1,
    scorer=lambda output, scoring: ClassScorer(output.size, scoring),
    compare=_compare,
    default_gate=lambda is_labelled: (
        {"max_drop": DEFAULT_MAX_DROP} if is_labelled else {"min_agreement": 99.0}
    ),
)


def background_columns(width: int, class_count: int) -> int:
    """Count 1 where the first of 1,001 outputs is a background class. A `class_count` of 0 is unknown."""
    return int(width == IMAGENET_CLASSES + 1 and class_count in (0, IMAGENET_CLASSES))


def class_name(names: Sequence[str], label: int) -> str:
    """Give a class's name for people, which is empty where it has only its number."""
    return readable_name(names[label]) if 0 <= label < len(names) and names[label] != str(label) else ""


def predictions(outputs: NDArray[Any]) -> NDArray[np.int64]:
    """Give each sample's top-1 column."""
    if outputs.shape[1] == 1:
        return SingleValue.of(outputs).classes(outputs[:, 0])
    return np.concatenate([outputs[rows].argmax(axis=1) for rows in row_chunks(outputs)], dtype=np.int64)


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
    """Word a note for each batch size whose predictions are not those of the first."""
    if len(scores) < 2:
        return []
    (first_size, first), *others = scores.items()
    expected = predictions(first)
    notes = []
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
        notes.append(
            f"Predictions at batch size {size} differ from those at {first_size} for {len(changed):,} of "
            f"{counted(len(sources), 'sample')} ({some_names([sources[row] for row in changed])}). {meaning}"
        )
    return notes


def _are_close(one: NDArray[Any], other: NDArray[Any]) -> bool:
    wide = one.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(wide - other).max() <= _ROUNDING * np.ptp(wide))


def _confidences(scores: NDArray[Any], rows: NDArray[np.int64]) -> list[float | None]:
    if scores.shape[1] == 1 or scores.dtype.kind != "f":
        return [None] * len(rows)
    each = (np.asarray(scores[row], np.float64) for row in rows)
    return [float((one if are_probabilities(one) else softmax(one)).max()) for one in each]


def _lost_classes(
    labels: NDArray[np.int64], was_right: NDArray[np.bool_], is_right: NDArray[np.bool_], margin: float
) -> list[LostClass]:
    """List the classes whose own top-1 has certainly dropped by more than `margin`."""
    classes, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    lost, gained = np.bincount(places, was_right & ~is_right), np.bincount(places, is_right & ~was_right)
    return [
        LostClass(int(label), f"({pairs.lost:,} lost and {pairs.gained:,} gained, of {pairs.samples:,})")
        for label, *counts in zip(classes, sizes, lost, gained, strict=True)
        if establishes_drop(pairs := Pairs(*map(int, counts)), margin, tests=len(classes))
    ]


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
