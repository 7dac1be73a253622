"""Names the mistake, if there is one, under which the predictions fit the labels clearly better."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from binfeed.evaluate.causes import Cause
from binfeed.evaluate.scoring import wilson_interval

# The largest probabilities of luck that pass for evidence.
_BETTER_BY_LUCK = 1e-4
_ABOVE_CHANCE_BY_LUCK = 1e-6
_CLASSES_BY_LUCK = 1e-4
# Shares of the way from chance to 100%.
_NEAR_CHANCE = 0.1
_PLAINLY_TRAINED = 0.8


def diagnose(
    predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int, causes: Iterable[Cause]
) -> str | None:
    """A warning for top-1 columns `predicted` of `width` outputs, whose true `columns` may be wrong."""
    right = predicted == columns
    top1 = f"Top-1 is {right.mean():.2%}"
    fixes = [cause for cause in causes if _is_evident(cause, predicted, right, width)]
    if fixes:
        best = max(fixes, key=lambda cause: _top1(cause, predicted))
        return (
            f"{top1}, but {_top1(best, predicted):.2%} if {best.premise}. {best.remedy} "
            "The figures here are for the labels as they are."
        )
    if wilson_interval(int(right.sum()), len(right))[1] < _above(1 / width, _NEAR_CHANCE):
        return (
            f"{top1}, which is near chance ({1 / width:.2%}), and no label offset, order of classes or order "
            "of rows explains it. Check the weights, the labels, and the input's layout and normalisation."
        )
    return None


def _top1(cause: Cause, predicted: NDArray[np.int64]) -> float:
    return float(np.mean((predicted == cause.columns)[cause.known_rows]))


def _is_evident(cause: Cause, predicted: NDArray[np.int64], right: NDArray[np.bool_], width: int) -> bool:
    hits = predicted == cause.columns
    gained, lost = int((hits & ~right).sum()), int((right & ~hits).sum())
    if gained <= lost or _luck(gained, gained + lost, 0.5) > _BETTER_BY_LUCK:
        return False
    # A model that favours one class hits whichever label is moved there, so chance comes from both sides.
    chance = _chance(predicted, cause.columns, width)
    if _luck(int(hits.sum()), len(hits), chance) > _ABOVE_CHANCE_BY_LUCK:
        return False
    plainly_trained = bool(hits.mean() >= _above(chance, _PLAINLY_TRAINED))
    return plainly_trained or _holds_across_classes(predicted, cause.columns, width)


def _holds_across_classes(predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int) -> bool:
    """An untrained model also treats a class's samples alike, so each class is only one piece of evidence."""
    pairs, counts = np.unique(np.stack([columns, predicted]), axis=1, return_counts=True)
    commonest_first = pairs[:, np.argsort(-counts, kind="stable")]
    classes, firsts = np.unique(commonest_first[0], return_index=True)
    usual = commonest_first[1, firsts]
    chance = max(_chance(usual, classes, width), 1 / width)
    return _luck(int((usual == classes).sum()), len(classes), chance) <= _CLASSES_BY_LUCK


def _chance(predicted: NDArray[np.int64], columns: NDArray[np.int64], width: int) -> float:
    """The top-1 to expect if the same predictions were dealt out at random."""
    shares = np.bincount(predicted, minlength=width) / len(predicted)
    return float(shares[columns[(columns >= 0) & (columns < width)]].sum() / len(columns))


def _luck(successes: int, trials: int, chance: float) -> float:
    """The probability of at least that many successes."""
    from scipy.special import bdtrc

    return float(bdtrc(successes - 1, trials, min(chance, 1.0)))


def _above(chance: float, share: float) -> float:
    return chance + share * (1 - chance)
