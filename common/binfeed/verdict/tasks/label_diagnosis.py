"""Names the mistake, if there is one, under which the predictions fit the labels clearly better."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import IMAGENET_CLASSES, imagenet_wnids
from binfeed.core.names import natural_key
from binfeed.core.text import some_names
from binfeed.verdict.tasks.statistics import luck
from binfeed.verdict.tasks.task import Scoring

# The largest probabilities of luck that pass for evidence.
_BETTER_BY_LUCK = 1e-4
_ABOVE_CHANCE_BY_LUCK = 1e-6
_CLASSES_BY_LUCK = 1e-4
# Shares of the way from chance to 100%.
_NEAR_CHANCE = 0.1
_TRAINED = 0.5
_PLAINLY_TRAINED = 0.8
# Real models confuse alike classes, such as laptop and notebook, but not this much more often than not.
_MOVED_GAIN = 3
_PADDING = -(1 << 40)
_AGAIN = "Make the set again with"


class Cause(NamedTuple):
    """A possible mistake. If `premise` holds, `columns` is the true column of each row of the outputs."""

    premise: str
    remedy: str
    columns: NDArray[np.int64]

    @property
    def known_rows(self) -> NDArray[np.bool_]:
        """All but those which would be the outputs for padding."""
        return np.asarray(self.columns != _PADDING)


class Diagnosis(NamedTuple):
    """A mistake that the predictions point to. `finding` gives the top-1 with and without it."""

    premise: str
    finding: str
    remedy: str


def is_near_chance(top1: float, classes: int) -> bool:
    return top1 <= _above(1 / classes, _NEAR_CHANCE)


def usual_causes(
    columns: NDArray[np.int64], offset: int, class_names: Sequence[str], width: int, scoring: Scoring
) -> Iterator[Cause]:
    """List the mistakes to try. Outputs that came in files can also be in the wrong order."""
    batch_set = scoring.batch_set
    yield from label_causes(columns - offset, offset, class_names, width)
    if not scoring.input_files:
        yield from shift_causes(columns, "Look in the label file for a line too many or too few.")
        return
    remedy = "Check which input each output is saved for, and the label file for a line too many or too few."
    yield from shift_causes(columns, remedy, batch_set.batch_size)
    yield from string_order_causes(columns, batch_set.sources, scoring.input_files, batch_set.batch_size)


def label_causes(
    labels: NDArray[np.int64], offset: int, class_names: Sequence[str], width: int
) -> Iterator[Cause]:
    """List the ways to misnumber classes. `offset` is the column that label 0 is taken to have."""
    if offset:
        remedy = f"{_AGAIN} a --class-map FILE that lists the 1,000 classes and then the background."
        if labels.min() > 0:
            remedy += " If instead the labels count from 1, give --label-offset -1."
        yield Cause("the background class is the last output and not the first", remedy, labels)
    else:
        remedy = f"{_AGAIN} --label-offset -1, or 1 less than the offset that it has."
        if labels.min() == 0:
            remedy = "Label 0 then has no output: check that nothing drops the first class as a background."
        yield Cause("every label is 1 too high", remedy, labels - 1)
        remedy = f"{_AGAIN} --label-offset 1, or 1 more than the offset that it has."
        yield Cause("every label is 1 too low", remedy, labels + 1)
    if len(class_names) > labels.max():
        yield from _class_orders(labels, offset, class_names, width)


def _class_orders(
    labels: NDArray[np.int64], offset: int, names: Sequence[str], width: int
) -> Iterator[Cause]:
    def renumbered(order: Sequence[str]) -> NDArray[np.int64]:
        places = {name: place for place, name in enumerate(order)}
        return np.array([places.get(name, -1) for name in names], np.int64)[labels]

    used = [names[label] for label in np.unique(labels).tolist()]
    if set(used) <= set(imagenet_wnids()):
        yield Cause(
            "the model scores ImageNet's classes, while the labels number the folders",
            f"{_AGAIN} no --class-map, which gives WordNet ids their ImageNet indices.",
            renumbered(imagenet_wnids()) + (width == IMAGENET_CLASSES + 1),
        )
        yield Cause(
            "the model numbers these folders from 0, while the labels are ImageNet's indices",
            f"{_AGAIN} --class-map folders.",
            renumbered(sorted(used)) + offset,
        )
    for whose, order in (("torchvision's", sorted(names)), ("timm's", sorted(names, key=natural_key))):
        yield Cause(
            f"the model has its classes in {whose} order of folders ({some_names(order, 4)})",
            f"{_AGAIN} a --class-map FILE that lists them in that order.",
            renumbered(order) + offset,
        )


def shift_causes(columns: NDArray[np.int64], remedy: str, batch_size: int = 1) -> Iterator[Cause]:
    """List the shifts of the rows by one sample, or by one batch."""
    for step, unit in {batch_size: "batch", 1: "sample"}.items():
        for sign, side in ((1, "before"), (-1, "after")):
            premise = f"the rows are shifted by one {unit}, so that each output belongs with the label {side}"
            if step > 1:
                premise += f" by {step:,} rows"
            yield Cause(premise, remedy, np.roll(columns, sign * step))


def string_order_causes(
    columns: NDArray[np.int64], sources: Sequence[str], file_names: Sequence[str], batch_size: int
) -> Iterator[Cause]:
    """List the orders of outputs that were joined or numbered after a sorted listing."""
    padded = np.full(len(file_names) * batch_size, _PADDING)
    padded[: len(columns)] = columns
    joined = padded.reshape(-1, batch_size)[_string_order(file_names)].reshape(-1)
    premise = f"the batch files were taken in plain string order ({some_names(sorted(file_names))})"
    remedy = "Take them in the order of their numbers, or name each output after its batch file."
    yield Cause(premise, remedy, joined[joined != _PADDING])
    yield Cause(premise, remedy, joined[: len(columns)])
    yield Cause(
        "the samples were taken in the plain string order of their paths",
        "Take them in the order of the set's .binfeed/samples.jsonl.",
        columns[_string_order(sources)],
    )


def _string_order(names: Sequence[str]) -> list[int]:
    return sorted(range(len(names)), key=names.__getitem__)


def diagnose(
    predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int, causes: Iterable[Cause]
) -> Diagnosis | None:
    """Find the best of `causes` that is evident, for top-1 columns `predicted` of `width` outputs."""
    right = predicted == columns
    fixes = [cause for cause in causes if _is_evident(cause, predicted, right, width)]
    best = max(fixes, key=lambda cause: _top1(cause, predicted), default=None)
    return best and _diagnosis(best, predicted, right)


def diagnose_order(
    predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int, names: Mapping[int, str]
) -> Diagnosis | None:
    """Find any other order of classes, by the best matching on the confusion matrix. `names` are by column.

    A matching always fits the samples that chose it, so each half of them is judged by the other's. The
    model's columns that no sample has are tried only if they would mend the whole top-1: for a few classes
    alone, they are as likely its real mistakes.
    """
    right, used = predicted == columns, np.unique(columns)
    is_first_half = np.zeros(len(columns), bool)
    is_first_half[np.argsort(columns, kind="stable")[::2]] = True
    for allowed, least_gain in ((np.arange(width), _MOVED_GAIN), (used, 1)):
        fitted = np.isin(predicted, allowed)
        held_out = np.where(
            is_first_half,
            _best_matching(predicted, columns, fitted & ~is_first_half, width)[columns],
            _best_matching(predicted, columns, fitted & is_first_half, width)[columns],
        )
        hits, moved = predicted == held_out, held_out != columns
        if (
            hits.sum() > least_gain * right.sum()
            and _beats_luck(predicted, held_out, right, width)
            and hits[moved].mean() >= _above(_chance(predicted, held_out, width), _TRAINED)
        ):
            places = _best_matching(predicted, columns, fitted, width)
            moves = [f"{names.get(n) or f'class {n}'} is {places[n]}" for n in used if places[n] != n]
            premise = f"the model has its classes in another order ({some_names(moves, 4)})"
            remedy = f"{_AGAIN} a --class-map FILE that lists them in the model's order."
            return _diagnosis(Cause(premise, remedy, places[columns]), predicted, right)
    return None


def _best_matching(
    predicted: NDArray[np.int64], columns: NDArray[np.int64], rows: NDArray[np.bool_], width: int
) -> NDArray[np.int64]:
    """Give each column the one that the model has for its class, judging by `rows`, with none given twice."""
    places = np.arange(width)
    pairs, counts = np.unique(np.stack([columns[rows], predicted[rows]]), axis=1, return_counts=True)
    is_move = pairs[0] != pairs[1]
    staying = _MOVED_GAIN * np.bincount(pairs[0, ~is_move], counts[~is_move], width) + 0.5
    if not (counts > staying[pairs[0]])[is_move].any():
        return places

    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    used = np.unique(columns)
    edges = np.hstack([pairs[:, is_move], [used, used]]).astype(np.int32)
    weights = np.concatenate([counts[is_move], staying[used]])
    edges[0] = np.searchsorted(used, edges[0])
    graph = csr_array((weights, tuple(edges)), shape=(len(used), width))
    places[used] = min_weight_full_bipartite_matching(graph, maximize=True)[1]
    return places


def _diagnosis(cause: Cause, predicted: NDArray[np.int64], right: NDArray[np.bool_]) -> Diagnosis:
    finding = f"Top-1 would be {_top1(cause, predicted):.2%}, and not {right.mean():.2%}, if {cause.premise}."
    return Diagnosis(cause.premise, finding, cause.remedy)


def _top1(cause: Cause, predicted: NDArray[np.int64]) -> float:
    return float(np.mean((predicted == cause.columns)[cause.known_rows]))


def _is_evident(cause: Cause, predicted: NDArray[np.int64], right: NDArray[np.bool_], width: int) -> bool:
    if not _beats_luck(predicted, cause.columns, right, width):
        return False
    plain = _above(_chance(predicted, cause.columns, width), _PLAINLY_TRAINED)
    is_plainly_trained = bool(np.mean(predicted == cause.columns) >= plain)
    return is_plainly_trained or _holds_across_classes(predicted, cause.columns, width)


def _beats_luck(
    predicted: NDArray[np.int64], columns: NDArray[np.int64], right: NDArray[np.bool_], width: int
) -> bool:
    """Whether `columns` fit more predictions than those that are `right` now, and than chance would."""
    hits = predicted == columns
    gained, lost = int((hits & ~right).sum()), int((right & ~hits).sum())
    if gained <= lost or luck(gained, gained + lost, 0.5) > _BETTER_BY_LUCK:
        return False
    # A model that favours one class hits whichever label is moved there, so chance comes from both sides.
    return luck(int(hits.sum()), len(hits), _chance(predicted, columns, width)) <= _ABOVE_CHANCE_BY_LUCK


def _holds_across_classes(predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int) -> bool:
    """Test the cause with one vote a class, since even an untrained model treats a class's samples alike."""
    pairs, counts = np.unique(np.stack([columns, predicted]), axis=1, return_counts=True)
    commonest_first = pairs[:, np.argsort(-counts, kind="stable")]
    classes, firsts = np.unique(commonest_first[0], return_index=True)
    usual = commonest_first[1, firsts]
    chance = max(_chance(usual, classes, width), 1 / width)
    return luck(int((usual == classes).sum()), len(classes), chance) <= _CLASSES_BY_LUCK


def _chance(predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int) -> float:
    """Give the top-1 to expect if the same predictions were dealt out at random."""
    shares = np.bincount(predicted, minlength=width) / len(predicted)
    return float(shares[columns[(columns >= 0) & (columns < width)]].sum() / len(columns))


def _above(chance: float, share: float) -> float:
    return chance + share * (1 - chance)
