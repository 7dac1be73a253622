"""The statistics of a verdict: intervals and exact tests, for means and for shares of right answers.

A difference is the run's figure minus the reference's. For shares, it and a margin are fractions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["PASS", "INCONCLUSIVE", "FAIL"]

MOST_PRACTICAL_SAMPLES = 1_000_000
FEWEST_FOR_A_MEAN = 10

_HALVINGS = 64
_ONE_SIDE = 0.025
_risk = ContextVar("risk", default=_ONE_SIDE)


@contextmanager
def spending(share: float) -> Iterator[None]:
    """Let each interval and test take this share of its usual risk, so that 95% holds for several at once."""
    token = _risk.set(_ONE_SIDE * share)
    try:
        yield
    finally:
        _risk.reset(token)


def _z() -> float:
    return NormalDist().inv_cdf(1 - _risk.get())


class Pairs(NamedTuple):
    """Of `samples`, only the reference got `lost` right, and only the run `gained`."""

    samples: int
    lost: int
    gained: int

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / self.samples


@dataclass(frozen=True)
class Agreement:
    """The share of `unit`, such as pixels, that two runs have in common, with its 95% interval."""

    unit: str
    share: float
    interval: tuple[float, float]


def share_agreement(equal: NDArray[np.bool_]) -> Agreement:
    return Agreement("predictions", float(equal.mean()), wilson_interval(int(equal.sum()), len(equal)))


def mean_agreement(shares: NDArray[np.float64]) -> Agreement:
    """Average each sample's share of equal pixels."""
    low, high = mean_interval(shares) or (0.0, 1.0)
    return Agreement("pixels", float(shares.mean()), (max(0.0, low), min(1.0, high)))


def mean_interval(values: NDArray[Any]) -> tuple[float, float] | None:
    """Give Student's 95% interval for a mean, or None for too few values."""
    from scipy.special import stdtrit

    if (count := len(values)) < FEWEST_FOR_A_MEAN:
        return None
    mean, reach = (
        float(values.mean()),
        float(stdtrit(count - 1, 1 - _risk.get()) * values.std(ddof=1)) / math.sqrt(count),
    )
    return mean - reach, mean + reach


def jackknife_error(value: float, without_each: NDArray[Any], tests: int = 1) -> tuple[float, float]:
    """Give a figure's bias and half its 95% interval, from its values without each group of the samples.

    The interval has Bonferroni's correction for `tests`.
    """
    from scipy.special import stdtrit

    others = len(without_each) - 1
    deviation = math.sqrt(others * without_each.var())
    return others * (float(without_each.mean()) - value), float(
        stdtrit(others, 1 - _risk.get() / tests)
    ) * deviation


def unseen_loss(weights: NDArray[Any], missing_alike: float) -> float:
    """Give how much of a figure may be lost on samples of a kind that the set has missed.

    Resampling cannot see that. `weights` are each sample's part of the figure. Where they are equal, this is
    Wilson's bound for no failure. In a mean over classes, one sample may carry a whole rare class, and
    `missing_alike` more like it may be missing.
    """
    return max(
        float(weights.sum()) * wilson_interval(0, len(weights))[1], missing_alike * float(weights.max())
    )


def tango_interval(pairs: Pairs) -> tuple[float, float]:
    """Give the differences that Tango's score test (Statistics in Medicine 17, 1998) keeps at 5%."""
    return _limit(pairs, -1.0), _limit(pairs, 1.0)


def interval_verdict(interval: tuple[float, float], margin: float) -> Verdict:
    """Judge a difference by its interval, where `margin` is the largest drop allowed."""
    low, high = interval
    return "PASS" if low >= -margin else "FAIL" if high < -margin else "INCONCLUSIVE"


def establishes_drop(pairs: Pairs, margin: float, tests: int) -> bool:
    """Whether one of `tests` small groups has dropped by more than `margin`.

    The sign test must show that it has dropped at all, and the binomial test that its net loss is too large.
    The second is exact only where nothing is gained. Tango's test would let a class of 8 be lost whole.
    """
    samples, lost, gained = pairs
    has_dropped = exceeds_chance(lost, lost + gained, 0.5, tests)
    return has_dropped and exceeds_chance(lost - gained, samples, margin, tests)


def exceeds_chance(successes: int, trials: int, chance: float, tests: int) -> bool:
    """Whether the exact binomial test rules `chance` out, with Bonferroni's correction for `tests`."""
    return successes > trials * chance and luck(successes, trials, chance) <= _risk.get() / tests


def luck(successes: int, trials: int, chance: float) -> float:
    """Give the probability of at least that many successes."""
    from scipy.special import bdtrc

    return float(bdtrc(successes - 1, trials, min(chance, 1.0)))


def samples_to_settle(pairs: Pairs, margin: float) -> int | None:
    """Find the fewest samples that give PASS or FAIL at the same shares lost and gained.

    At fixed shares the score grows with the root of the count, so this is exact. It has no bound as the drop
    nears the margin, and is None beyond MOST_PRACTICAL_SAMPLES more.
    """
    gap_squared = (pairs.difference + margin) ** 2
    spread = _z() ** 2 * _variance(pairs, -margin)
    if spread >= gap_squared * (pairs.samples + MOST_PRACTICAL_SAMPLES):
        return None
    return math.floor(spread / gap_squared) + 1


def _limit(pairs: Pairs, end: float) -> float:
    """Find one end of the interval by bisection, without dividing, since the variance can be 0."""
    kept, rejected, z = pairs.difference, end, _z()
    for _ in range(_HALVINGS):
        middle = (kept + rejected) / 2
        if pairs.samples * (pairs.difference - middle) ** 2 <= z**2 * _variance(pairs, middle):
            kept = middle
        else:
            rejected = middle
    return kept


def _variance(pairs: Pairs, difference: float) -> float:
    """Give one pair's variance, at the likeliest shares lost and gained that are `difference` apart."""
    lost, gained = pairs.lost / pairs.samples, pairs.gained / pairs.samples
    if difference < 0:  # the mirror image, in which nothing cancels under the root
        lost, gained, difference = gained, lost, -difference
    linear = difference * (2 + lost - gained) - lost - gained
    likeliest_lost = (math.sqrt(linear**2 + 8 * lost * difference * (1 - difference)) - linear) / 4
    return 2 * likeliest_lost + difference * (1 - difference)


def wilson_interval(successes: float, count: float) -> tuple[float, float]:
    """Give Wilson's 95% score interval for a proportion."""
    z = _z()
    centre = successes + z**2 / 2
    reach = z * math.sqrt(successes * (count - successes) / count + z**2 / 4)
    low, high = ((centre + sign * reach) / (count + z**2) for sign in (-1, 1))
    return low if successes else 0.0, high if successes < count else 1.0


def clustered_interval(successes: NDArray[Any], trials: NDArray[Any]) -> tuple[float, float]:
    """Give a 95% interval for a proportion whose trials come in clusters, as boxes do in pictures.

    It is Wilson's, for as many independent trials as would vary so much. It never rules out a cluster that
    fails wholly sooner than Wilson's over the clusters would.
    """
    share, total, clusters = successes.sum() / trials.sum(), trials.sum(), len(trials)
    variance = np.square(successes - share * trials).sum() / total**2 * clusters / max(1, clusters - 1)
    count = min(total, share * (1 - share) / variance) if variance else total
    low, high = wilson_interval(share * count, count)
    return min(low, wilson_interval(clusters, clusters)[0]), max(high, wilson_interval(0, clusters)[1])


def lost_in_most(losses: Mapping[int, Sequence[float]], margin: float) -> Iterator[tuple[int, int]]:
    """Find, by the sign test, the classes that lose more than `margin` in most of the samples that have them.

    Args:
        losses: For each class, the share of it that each of those samples has lost.

    Yields:
        A class, and how many of its samples lose so much.
    """
    for label, shares in sorted(losses.items()):
        count = sum(share > margin for share in shares)
        if exceeds_chance(count, len(shares), 0.5, tests=len(losses)):
            yield label, count
