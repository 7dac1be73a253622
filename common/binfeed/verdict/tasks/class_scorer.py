"""Fits a set's labels to a classifier's classes, and withholds its accuracy where they are in doubt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import (
    IMAGENET_CLASSES,
    ClassNames,
    background_columns,
    is_wnid,
    loose_name,
    readable_name,
)
from binfeed.core.arrays import SingleValue, row_chunks
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names
from binfeed.verdict.tasks.figures import ClassAccuracy
from binfeed.verdict.tasks.label_diagnosis import (
    Cause,
    diagnose,
    diagnose_order,
    is_near_chance,
    usual_causes,
)
from binfeed.verdict.tasks.statistics import wilson_interval
from binfeed.verdict.tasks.task import DOUBTFUL_LABELS, Scorer, Scoring, Stats

AMONG_CLASSES = "top1_among_classes"
LISTED_CLASSES = 10

_OTHER_CLASSES = "the set's classes are not the model's"
_CLASS_MAP = "Make the set again with a --class-map FILE that lists the model's classes"
_IF_AN_EMBEDDING = "give --task embedding if it is no classifier"
_ROUNDING = 0.01  # of the range of a sample's scores: float16 stays within it


class ClassScorer(Scorer):
    """The scorer of outputs with `width` values a sample. It refuses at once labels that count from 1."""

    def __init__(self, width: int, scoring: Scoring) -> None:
        self._width, self._names = width, scoring.batch_set.class_names
        self._is_unconfirmed = False  # whether something speaks against the set's classes being the model's
        super().__init__(scoring)

    def fit_labels(self) -> None:
        self._follow_own_names(self._width)
        if self.no_accuracy_reason is None:
            self._fit_classes(self._width)
        if not self._is_part_of_imagenet():
            self.omitted = {AMONG_CLASSES}

    def keep_first(self, count: int) -> None:
        if self.labels is not None and set(self.labels[:count].tolist()) != set(self.labels.tolist()):
            self.omitted = {AMONG_CLASSES}  # these samples' classes are a matter of chance
        super().keep_first(count)

    def _follow_own_names(self, width: int) -> None:
        """Number the labels by the model's own names for its classes."""
        assert self.labels is not None
        own, names, used = tuple(self.scoring.model_classes), self._names, np.unique(self.labels).tolist()
        if len(own) != width:
            return
        if not 0 <= used[0] <= used[-1] < len(names):
            if all(map(str.isdecimal, own)) and list(map(int, own)) != sorted(map(int, own)):
                self.withhold(
                    DOUBTFUL_LABELS,
                    "the labels may be the names of the model's classes, or their places",
                    f"The model's classes are named by numbers in another order ({some_names(own, 4)}), so a "
                    "label may be a name or a place.",
                    "If they are names, make the set again with a --class-map FILE that lists them in that "
                    "order",
                )
            return
        shift = background_columns(width, len(names))
        places = _places_among(own, {label: names[label] for label in used}, shift)
        self._is_unconfirmed = not places and not any(map(is_wnid, names))
        moved = [f"{names[label]} is {place}" for label, place in places.items() if place != label + shift]
        unknown = [names[label] for label in used if label not in places]
        if moved and unknown:
            self.withhold(
                DOUBTFUL_LABELS,
                _OTHER_CLASSES,
                f"In the model's own list of classes {some_names(moved)}, unlike in the set, and it has no "
                f"one class for {some_names(unknown)}.",
                _CLASS_MAP,
            )
        elif moved:
            self.scoring.remarks.note(f"Labels follow the model's own list of classes: {some_names(moved)}.")
            self.labels = np.array([places[label] for label in self.labels.tolist()], np.int64)
            self._names = self.class_names = own
        elif not unknown:
            self._names = own[shift:]

    def _fit_classes(self, width: int) -> None:
        """Find the column of label 0, and check that the set's classes can be the model's."""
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
            return
        if highest < IMAGENET_CLASSES and background_columns(width, len(names)):
            self.label_offset = 1
            self.scoring.remarks.note(
                "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
            )
        if len(names) == (scored := self._class_count - self.label_offset):
            return
        if all(name.isdecimal() and int(name) == label for label, name in enumerate(names)):
            self._is_unconfirmed |= highest + 1 < scored
            return
        self.withhold(
            DOUBTFUL_LABELS,
            _OTHER_CLASSES,
            f"The set has {counted(len(names), 'class', 'classes')} ({some_names(names)}), and the model "
            f"scores {self._class_count:,}.",
            f"{_CLASS_MAP} (ImageNet's need only folders named by WordNet id), {_IF_AN_EMBEDDING}",
        )

    def _is_part_of_imagenet(self) -> bool:
        """Whether the set may have some of ImageNet's classes by design, as ImageNet-R and -A have."""
        assert self.labels is not None
        is_by_chance = self.scoring.batch_set.subset and len(np.unique(self.labels)) == len(self.labels)
        has_own_classes = len(self._names) not in (0, IMAGENET_CLASSES)
        return self._width - self.label_offset == IMAGENET_CLASSES and not (has_own_classes or is_by_chance)

    def worst_classes(self, stats: Stats) -> list[ClassAccuracy]:
        assert self.labels is not None
        sizes, hits = np.bincount(self.labels), np.bincount(self.labels, stats["top1"])
        labels = sorted(np.flatnonzero(hits < sizes).tolist(), key=lambda n: (hits[n] / sizes[n], -sizes[n]))
        return [
            ClassAccuracy(label=n, name=class_name(self._names, n), samples=int(sizes[n]), right=int(hits[n]))
            for n in labels[:LISTED_CLASSES]
        ]

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        remarks, first = self.scoring.remarks, next(iter(outputs.values()))
        if (columns := self.targets) is not None:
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
        for disagreement in disagreements(outputs, self.scoring.batch_set.sources):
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
        offset, width, scoring = self.label_offset, self._class_count, self.scoring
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
            self.withhold(DOUBTFUL_LABELS, reason, found.finding, found.remedy.removesuffix("."))
            self.label_fault = found.premise if self.no_accuracy_reason else None
        elif self._is_unconfirmed and is_near_chance(float(np.mean(predicted == columns)), width):
            finding = "Top-1 is near chance, and the set's classes differ from the model's in name or number."
            self.withhold(DOUBTFUL_LABELS, _OTHER_CLASSES, finding, _CLASS_MAP)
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
    classes = ClassNames(tuple(own), {index: name.split(",") for index, name in enumerate(own)})
    places = {}
    for label, name in names.items():
        there = own[label + shift].split(",") if label + shift < len(own) else []
        if not set(map(loose_name, there)).isdisjoint(map(loose_name, name.split(","))):
            places[label] = label + shift
        elif len(found := classes.find(name)) == 1:
            places[label] = found[0]
    takers = Counter(places.values())
    return {label: place for label, place in places.items() if takers[place] == 1}


def class_name(names: Sequence[str], label: int) -> str:
    """Give a class's name for people, which is empty where it has only its number."""
    return readable_name(names[label]) if 0 <= label < len(names) and names[label] != str(label) else ""


def predictions(outputs: NDArray[Any]) -> NDArray[np.int64]:
    """Give each sample's top-1 column."""
    if outputs.shape[1] == 1:
        return SingleValue.of(outputs).classes(outputs[:, 0])
    return np.concatenate([outputs[rows].argmax(axis=1) for rows in row_chunks(outputs)], dtype=np.int64)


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
