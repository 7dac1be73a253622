"""Each class's IoU over a set, their mean, and the classes of which a run has certainly lost much.

Stats are [pictures, classes]: the pixels that are `labelled` so, `predicted` so, and `both`. Only classes
that the masks have count, so that two runs are held to the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.sections import Section, Table
from binfeed.verdict.tasks.figures import FigureKind
from binfeed.verdict.tasks.jackknife import MOST_GROUPS, Jackknife
from binfeed.verdict.tasks.statistics import exceeds_chance, jackknife_error
from binfeed.verdict.tasks.task import LostClass, Stats

MIOU = FigureKind(
    "miou",
    "mIoU",
    article="an",
    legend="mIoU is the mean over the classes that the masks have, at the masks' own size. Its interval is a "
    "jackknife's over the pictures.",
)
_MISSING_ALIKE = 0.5  # fewer than for mAP, since a class's pixels are seldom lost all at once

_COUNTS = ("both", "labelled", "predicted")
_CLASSES_SHOWN = 10

_Floats = NDArray[np.float64]


def _iou(both: NDArray[Any], labelled: NDArray[Any], predicted: NDArray[Any]) -> _Floats:
    return np.where(labelled > 0, both / np.maximum(labelled + predicted - both, 1), np.nan)


def class_ious(stats: Stats) -> _Floats:
    """Give [classes], with NaN for those that no mask has."""
    return _iou(*(stats[name].sum(axis=0) for name in _COUNTS))


def _without_each_group(stats: Stats) -> _Floats:
    """Give [1 + groups, classes]: of all the pictures, then without each group of them."""
    count = len(stats["both"])
    starts = np.unique(np.arange(MOST_GROUPS) * count // MOST_GROUPS)
    groups = (np.add.reduceat(stats[name].astype(np.int64), starts) for name in _COUNTS)
    return np.vstack([class_ious(stats), _iou(*(each.sum(axis=0) - each for each in groups))])


def miou_jackknife(stats: Stats) -> Jackknife | None:
    return Jackknife.of(_without_each_group(stats), stats["labelled"], _MISSING_ALIKE)


def lost_classes(reference: Stats, run: Stats, margin: float) -> list[LostClass]:
    """Find those whose IoU has certainly fallen by more than `margin`, among all that are tested."""
    before, after = class_ious(reference), class_ious(run)
    tests, lost = int(np.count_nonzero(~np.isnan(before))), []
    for label in np.flatnonzero(before - after > margin).tolist():
        sides = [
            np.array([stats[name][:, label] for name in _COUNTS], np.int64) for stats in (reference, run)
        ]
        sides = [each[:, sides[0][1] + sides[0][2] + sides[1][2] > 0] for each in sides]
        own = _iou(*sides[0]) - _iou(*sides[1])  # NaN in a picture whose mask lacks the class
        if not exceeds_chance(int((own > 0).sum()), int((abs(own) > 0).sum()), 0.5, tests):
            continue
        ours, theirs = (_iou(*(each.sum(axis=1, keepdims=True) - each)) for each in sides)
        _, reach = jackknife_error(before[label] - after[label], ours - theirs, tests)
        if before[label] - after[label] - reach > margin:
            lost.append(LostClass(label, f"of IoU, from {before[label]:.1%} to {after[label]:.1%}"))
    return lost


def vanished(reference: Stats, run: Stats, names: Sequence[str]) -> Iterator[str]:
    """Tell of the classes that the run never gets right, where the reference does in several pictures."""
    pictures = np.count_nonzero(reference["both"], axis=0)
    for label in np.flatnonzero((pictures > 2) & ~run["both"].any(axis=0))[:_CLASSES_SHOWN].tolist():
        name = f"{label} {names[label]}" if label < len(names) else label
        yield f"The run has lost class {name}, which the reference finds in {pictures[label]:,} pictures."


def loss_table(reference: Stats, run: Stats, class_title: Callable[[int], str]) -> list[Section]:
    before, after = class_ious(reference), class_ious(run)
    losers = [label for label in np.argsort(after - before).tolist() if before[label] - after[label] >= 5e-5]
    pixels = reference["labelled"].sum(axis=0)
    rows = [
        {
            "class": class_title(label),
            "pictures": f"{np.count_nonzero(reference['labelled'][:, label]):,}",
            "share of the pixels": f"{pixels[label] / pixels.sum():.2%}",
            "IoU in the reference": f"{before[label]:.2%}",
            "IoU in the run": f"{after[label]:.2%}",
        }
        for label in losers[:_CLASSES_SHOWN]
    ]
    return [Table("Classes that lost most", rows, text_columns=1)]
