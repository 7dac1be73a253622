"""Finds which of a detector's class numbers stands for each of a set's classes."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import ClassNames, coco_ids, loose_name
from binfeed.core.text import counted, some_names
from binfeed.verdict.tasks.statistics import exceeds_chance

Numbers = NDArray[np.int64]

BY_NAME = "by name"
CLASS_MAP = "Make the set again with a --class-map FILE that lists the model's classes"

_COCO_CLASSES = 80
_LEAST_GAIN = 0.05  # of the objects that were found


class Numbering(NamedTuple):
    """The model's number for each label, or -1. `name` is its word for --decoder, or BY_NAME."""

    name: str
    numbers: Numbers
    fault: str | None = None

    def labels_of(self, emitted: Numbers) -> Numbers:
        """Give each number's label. A class that the set lacks gets one after the set's own."""
        labels = {number: label for label, number in enumerate(self.numbers.tolist())}
        known, places = np.unique(emitted, return_inverse=True)
        return np.array([labels.get(each, len(self.numbers) + each) for each in known.tolist()], np.int64)[
            places
        ]


def numberings(names: Sequence[str], ids: Sequence[int], count: int) -> dict[str, Numbers]:
    """List the usual ways to number `count` classes. Classes without `names` may be COCO's."""
    found = {"from-0": np.arange(count), "from-1": np.arange(count) + 1}
    if ids:
        found["ids"] = np.array(ids)
    coco = coco_ids()
    ours = [loose_name(name) for name in names] or list(coco)
    if coco.keys() >= set(ours):
        sparse = np.array([coco[name] for name in ours])
        found |= {
            "coco80": np.searchsorted(list(coco.values()), sparse),
            "coco90": sparse - 1,
            "coco91": sparse,
        }
    return found


def by_names(
    usual: Mapping[str, Numbers], names: Sequence[str], own: Sequence[str], used: Collection[int]
) -> Numbering | None:
    """Follow the model's `own` names for its classes. Gives None if it shares none with the set."""
    classes = ClassNames(tuple(own))
    numbers = np.array([found[0] if len(found := classes.find(name)) == 1 else -1 for name in names])
    if not (is_named := numbers >= 0).any():
        return None
    for word, theirs in usual.items():  # which covers the few that are spelt otherwise, as motorbike
        if 2 * is_named.sum() > len(names) and np.array_equal(theirs[is_named], numbers[is_named]):
            return Numbering(word, theirs)
    unknown = [names[label] for label in sorted(used) if numbers[label] < 0]
    fault = (
        f"The model's own list of classes has no one class for {some_names(unknown)}." if unknown else None
    )
    return Numbering(BY_NAME, numbers, fault)


def by_count(
    usual: Mapping[str, Numbers], names: Sequence[str], used: Collection[int], count: int
) -> Numbering:
    """Number the classes of a model that scores `count`."""
    if count == len(names) or (not names and max(used, default=0) < count):
        return Numbering("from-0", usual["from-0"])
    if names and (word := f"coco{count}") in usual:
        return Numbering(word, usual[word])
    has = (
        f"{counted(len(names), 'class', 'classes')} ({some_names(names)})" if names else f"class {max(used)}"
    )
    return Numbering("from-0", usual["from-0"], f"The set has {has}, and the model scores {count:,}.")


def by_gaps(usual: Mapping[str, Numbers], emitted: Numbers) -> Numbering | None:
    """Recognise COCO's sparse ids: they go beyond 80, and leave out just the ids that COCO does."""
    ids = np.array(list(coco_ids().values()))
    fitting = [word for word, own in (("coco91", ids), ("coco90", ids - 1)) if np.isin(emitted, own).all()]
    if len(fitting) == 1 and fitting[0] in usual and emitted.max(initial=0) > _COCO_CLASSES:
        return Numbering(fitting[0], usual[fitting[0]])
    return None


def better_numbering(
    chosen: Numbering, usual: Mapping[str, Numbers], emitted: Numbers, labels: Numbers
) -> tuple[str | None, str] | None:
    """Find a numbering that gives found objects their right class far more often than the `chosen` one.

    Args:
        emitted: The model's number for each object that it has found, whose own class is in `labels`.

    Returns:
        Its word, or None for an order that has none, and what it would change.
    """
    from scipy.optimize import linear_sum_assignment

    if not len(labels):
        return None
    (ours, rows), (theirs, columns) = (np.unique(each, return_inverse=True) for each in (labels, emitted))
    counts = np.zeros((len(ours), len(theirs)))
    np.add.at(counts, (rows, columns), 1)
    in_best_order = np.zeros(counts.shape, bool)
    in_best_order[linear_sum_assignment(counts, maximize=True)] = True

    was_right = chosen.numbers[labels] == emitted
    trials: dict[str | None, NDArray[np.bool_]] = {
        word: numbers[labels] == emitted for word, numbers in usual.items() if labels.max() < len(numbers)
    }
    best = max(trials, key=lambda word: trials[word].sum())
    # Some order always fits a few objects of each class, so the search for one counts as many tests.
    for word, is_right, tests in (
        (best, trials[best], len(trials)),
        (None, in_best_order[rows, columns], 2 ** len(ours)),
    ):
        gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
        if gained - lost >= _LEAST_GAIN * len(labels) and exceeds_chance(gained, gained + lost, 0.5, tests):
            how = f"numbered {word}" if word else "in another order"
            return word, (
                f"Of {counted(len(labels), 'object')} that the model finds, {was_right.mean():.0%} get their "
                f"own class, and {is_right.mean():.0%} would if its classes are {how}."
            )
    return None
