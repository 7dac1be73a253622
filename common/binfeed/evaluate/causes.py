"""The usual ways in which right predictions meet wrong labels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.datasets.imagenet import imagenet_wnids
from binfeed.datasets.order import natural_key
from binfeed.evaluate.scoring import IMAGENET_CLASSES
from binfeed.text import some_names

_PADDING = -(1 << 40)
_AGAIN = "Make the set again with"


class Cause(NamedTuple):
    """If `premise` holds, `columns` is the true column of each row of the outputs."""

    premise: str
    remedy: str
    columns: NDArray[np.int64]

    @property
    def known_rows(self) -> NDArray[np.bool_]:
        """All but those which would be the outputs for padding."""
        return np.asarray(self.columns != _PADDING)


def label_causes(
    labels: NDArray[np.int64], offset: int, class_names: Sequence[str], width: int
) -> Iterator[Cause]:
    """`offset` is the column that label 0 is taken to have, of `width`."""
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
    """Rows that are one sample out, or one batch."""
    for step, unit in {batch_size: "batch", 1: "sample"}.items():
        for sign, side in ((1, "before"), (-1, "after")):
            premise = f"the rows are shifted by one {unit}, so that each output belongs with the label {side}"
            if step > 1:
                premise += f" by {step:,} rows"
            yield Cause(premise, remedy, np.roll(columns, sign * step))


def string_order_causes(
    columns: NDArray[np.int64], sources: Sequence[str], file_names: Sequence[str], batch_size: int
) -> Iterator[Cause]:
    """Outputs that were joined or numbered in the order of a sorted listing."""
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
