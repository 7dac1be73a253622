"""The task for classifiers: top-1, top-5 and mean class accuracy, and the predictions that change.

A sample's output is a score for each class, or else one value: the class's number, or one score for two
classes. Ties go to the lower class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import IMAGENET_CLASSES
from binfeed.core.arrays import are_probabilities, row_chunks, softmax
from binfeed.core.sample import Sample
from binfeed.core.sections import Table
from binfeed.core.text import counted
from binfeed.verdict.tasks import CLASSIFICATION
from binfeed.verdict.tasks.class_scorer import (
    AMONG_CLASSES,
    LISTED_CLASSES,
    ClassScorer,
    count_ties,
    predictions,
)
from binfeed.verdict.tasks.figures import Figure, FigureKind, PairedDifference
from binfeed.verdict.tasks.label_diagnosis import is_near_chance
from binfeed.verdict.tasks.statistics import (
    Pairs,
    establishes_drop,
    samples_to_settle,
    share_agreement,
    tango_interval,
    wilson_interval,
)
from binfeed.verdict.tasks.task import (
    ONE_CLASS,
    Change,
    ClassLoss,
    Closeness,
    Findings,
    LostClass,
    OutputPair,
    Scorer,
    Scoring,
    Stats,
    Task,
)

_MANY_TIES = 0.01
_CLOSE_MOVE = 0.06  # of the probability: about as many predictions then change
_MANY_CHANGES = 0.05
_FEWEST_CANCELLED = 3
_MOST_CLASSES_IN_A_MATRIX = 10

_TOP1 = FigureKind(
    "top1",
    "top-1",
    legend="The intervals are Wilson's, and tell how far the figure for all such data may lie from this "
    "sample's.",
)


class _Predictions(NamedTuple):
    """Each sample's best class, and the scores that it was chosen by."""

    classes: NDArray[np.int64]
    scores: NDArray[Any]


class Classification(Task[_Predictions]):
    name = CLASSIFICATION
    figure_kinds = (
        _TOP1,
        FigureKind("top5", "top-5", fewest_scores=10),
        FigureKind(
            "mean_class_accuracy",
            "mean class",
            shown="report",
            legend="Mean class accuracy is the mean of each class's top-1, where a class that is predicted "
            "but has no samples counts as 0.",
        ),
        FigureKind(
            AMONG_CLASSES,
            "top-1 among the set's classes",
            shown="sentence",
            legend="Top-1 among the set's own classes alone is {}, as ImageNet-R and -A are scored.",
        ),
    )
    close_agreement = 0.95
    gate_without_figures: ClassVar = {"min_agreement": 99.0}

    def reads(self, sample_output: NDArray[Any]) -> bool:
        return sample_output.ndim == 1

    def scorer(self, sample_output: NDArray[Any], scoring: Scoring) -> Scorer:
        return ClassScorer(sample_output.size, scoring)

    def decode(self, outputs: NDArray[Any], samples: Sequence[Sample]) -> _Predictions:
        return _Predictions(predictions(outputs), outputs)

    def stats(self, predictions: _Predictions, samples: Sequence[Sample]) -> Stats:
        (classes, scores), targets = predictions, np.array([each.target for each in samples], np.int64)
        stats = {"predicted": classes, "target": targets, "top1": classes == targets}
        if not 0 <= targets.min() <= targets.max() < scores.shape[1] or scores.shape[1] == 1:
            return stats
        stats["top5"] = np.concatenate([_true_ranks(scores[r], targets[r]) for r in row_chunks(scores)]) < 5
        if 1 < len(used := np.unique(targets)) < IMAGENET_CLASSES <= scores.shape[1]:
            best = np.concatenate([scores[rows][:, used].argmax(axis=1) for rows in row_chunks(scores)])
            stats[AMONG_CLASSES] = used[best] == targets
        return stats

    def figures(self, stats: Stats, distinct: NDArray[np.bool_]) -> dict[str, Figure]:
        figures = {
            name: Figure(
                float(right.mean()), wilson_interval(int(right[distinct].sum()), int(distinct.sum()))
            )
            for name in ("top1", "top5")
            if (right := stats.get(name)) is not None
        }
        figures["mean_class_accuracy"] = Figure(mean_class_accuracy(stats["predicted"], stats["target"]))
        if AMONG_CLASSES in stats:
            figures[AMONG_CLASSES] = Figure(float(stats[AMONG_CLASSES].mean()))
        return figures

    def difference(self, reference: Stats, run: Stats, distinct: NDArray[np.bool_]) -> PairedDifference:
        return Top1.of(reference["top1"], run["top1"], distinct)

    def is_near_chance(self, value: float, sample_shape: Sequence[int]) -> bool:
        return is_near_chance(value, max(2, sample_shape[-1]))

    def closeness(self, pair: OutputPair, findings: Findings) -> Closeness | None:
        """Measure the probability that moves to other classes, since a count of few changes is too coarse."""
        if pair.reference.shape[1] == 1 or pair.reference.dtype.kind != "f":
            return super().closeness(pair, findings)
        scores = (np.asarray(each, np.float64) for each in (pair.reference, pair.run[pair.order]))
        ours, theirs = (each if are_probabilities(each) else softmax(each) for each in scores)
        moved = float(np.abs(ours - theirs).sum(axis=1).mean() / 2)
        changed = f"{len(findings.changes):,} of {counted(len(ours), 'prediction')} change"
        return Closeness(moved, _CLOSE_MOVE, f"{moved:.1%} of the probability moves, and {changed}")

    def explain(self, pair: OutputPair) -> Findings:
        return _compare(pair)


TASK = Classification()


@dataclass(frozen=True, kw_only=True)
class Top1(PairedDifference):
    """Two runs' top-1. Only the reference gets the `lost` samples right, and only the run those `gained`.

    The difference and its interval come from `pairs`, in which copies of a sample count once.
    """

    lost: int
    gained: int
    pairs: Pairs

    @classmethod
    def of(
        cls, was_right: NDArray[np.bool_], is_right: NDArray[np.bool_], distinct: NDArray[np.bool_]
    ) -> Self:
        lost, gained = was_right & ~is_right, is_right & ~was_right
        pairs = Pairs(int(distinct.sum()), int(lost[distinct].sum()), int(gained[distinct].sum()))
        return cls(
            kind=_TOP1,
            reference=float(was_right.mean()),
            run=float(is_right.mean()),
            difference=pairs.difference,
            interval=tango_interval(pairs),
            samples=pairs.samples,
            lost=int(lost.sum()),
            gained=int(gained.sum()),
            pairs=pairs,
        )

    @property
    def counts(self) -> dict[str, int]:
        return {"lost": self.lost, "gained": self.gained}

    @property
    def method(self) -> str:
        return (
            "Points are the run's top-1 percentage minus the reference's, with Tango's score interval for "
            "paired proportions. A lost sample is right only in the reference, and a gained one only in the "
            "run."
        )

    @property
    def premise(self) -> str:
        return "the shares lost and gained hold" if self.lost or self.gained else "still none is lost"

    def needed(self, margin: float) -> int | None:
        return samples_to_settle(self.pairs, margin)

    def expected_at(self, samples: int) -> Self:
        lost, gained = (round(count * samples / self.samples) for count in self.pairs[1:])
        pairs = Pairs(samples, lost, min(gained, samples - lost))
        return replace(self, interval=tango_interval(pairs), samples=samples, pairs=pairs)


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
        against_reference=Top1.of(np.ones(len(before), bool), before == after, pair.distinct),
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

    lost, gained = Top1.of(before == labels, after == labels, pair.distinct).counts.values()
    cautions = []
    if len(rows) >= _MANY_CHANGES * len(labels) and gained >= max(_FEWEST_CANCELLED, lost / 2):
        cautions.append(
            f"{len(rows) / len(labels):.1%} of the predictions changed. Top-1 hides that, because "
            f"{gained:,} gained cancel against {lost:,} lost. --min-agreement judges it."
        )
    if (ties := count_ties(pair.run)) >= _MANY_TIES * len(labels) + (own := count_ties(pair.reference)):
        cautions.append(
            f"Classes tie for first place in {counted(ties, 'sample')} of the run, against {own:,} of the "
            "reference, so its top-1 depends on how ties are broken."
        )
    return replace(
        findings,
        class_losses=_class_losses(labels, before == labels, after == labels),
        cautions=cautions,
        sections=partial(_confusion_matrix, labels, before, after),
    )


def _confusion_matrix(
    labels: NDArray[np.int64],
    before: NDArray[np.int64],
    after: NDArray[np.int64],
    title: Callable[[int], str],
) -> list[Table]:
    """Count what the run predicts for each true class, against the reference, if there are only a few."""
    classes = np.unique(labels).tolist()
    if not 1 < len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        return []
    columns = {title(label): (before == label, after == label) for label in classes}
    strays = ~np.isin(before, classes), ~np.isin(after, classes)
    if np.any(strays):
        columns["another class"] = strays
    rows = []
    for label in classes:
        row = {"true class": title(label)}
        for heading, sides in columns.items():
            was, count = (int(predicted[labels == label].sum()) for predicted in sides)
            row[heading] = f"{count:,}" if count == was else f"{count:,} ({count - was:+,})"
        rows.append(row)
    legend = "A column is a class that the run predicts. In brackets is the change from the reference."
    return [Table("Confusion matrix", rows, [legend], text_columns=1)]


def _true_ranks(scores: NDArray[Any], columns: NDArray[np.int64]) -> NDArray[np.int64]:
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
        for n in order[:LISTED_CLASSES]
    ]
