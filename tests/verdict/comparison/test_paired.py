"""Tango's interval and the verdict, against published figures, the definition and simulation."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import xlogy
from scipy.stats import binomtest, norm

from binfeed.verdict.tasks.statistics import Pairs, interval_verdict, samples_to_settle, tango_interval

Z = norm.ppf(0.975)


def verdict(pairs, margin):
    return interval_verdict(tango_interval(pairs), margin)


@st.composite
def tables(draw):
    samples = draw(st.integers(1, 30) | st.integers(1, 2_000_000))
    lost = draw(st.integers(0, samples))
    return Pairs(samples, lost, draw(st.integers(0, samples - lost)))


def test_the_published_example():
    """Cavo et al. (2012) in chapter 8 of Fagerland, Lydersen and Laake, as their R package contingencytables
    gives it: the table is 59, 6, 16, 80."""
    pairs = Pairs(161, lost=16, gained=6)
    assert np.round([pairs.difference, *tango_interval(pairs)], 4).tolist() == [-0.0621, -0.1240, -0.0054]


def test_200_samples_with_none_discordant():
    assert np.round(np.multiply(tango_interval(Pairs(200, 0, 0)), 100), 2).tolist() == [-1.88, 1.88]


@pytest.mark.parametrize("samples", [1, 2, 200, 50_000])
def test_the_extremes_have_closed_forms(samples):
    reach = Z**2 / (samples + Z**2)
    assert tango_interval(Pairs(samples, 0, 0)) == pytest.approx((-reach, reach), rel=1e-9)
    assert tango_interval(Pairs(samples, samples, 0)) == pytest.approx((-1, 2 * reach - 1), rel=1e-9)
    assert tango_interval(Pairs(samples, 0, samples)) == pytest.approx((1 - 2 * reach, 1), rel=1e-9)


def test_with_none_gained_the_largest_drop_is_wilson_s():
    wilson = binomtest(7, 300).proportion_ci(method="wilson")
    assert tango_interval(Pairs(300, 7, 0))[0] == pytest.approx(-wilson.high)


@pytest.mark.parametrize("pairs", [Pairs(21, 7, 1), Pairs(200, 3, 0), Pairs(1000, 20, 31), Pairs(9, 4, 5)])
def test_the_ends_meet_the_definition(pairs):
    """Pearson's statistic, against the likeliest shares that a numerical search finds, is z squared."""
    counts = np.array([pairs.lost, pairs.gained, pairs.samples - pairs.lost - pairs.gained])
    for end in tango_interval(pairs):

        def shares(lost, end=end):
            return np.array([lost, lost + end, 1 - 2 * lost - end])

        best = minimize_scalar(
            lambda lost: -xlogy(counts, shares(lost)).sum(),
            bounds=(max(0, -end), (1 - end) / 2),
            options={"xatol": 1e-12},
        )
        expected = pairs.samples * shares(best.x)
        assert ((counts - expected) ** 2 / expected).sum() == pytest.approx(Z**2, rel=1e-4)


@given(tables())
def test_the_interval_holds_the_estimate_and_mirrors(pairs):
    low, high = tango_interval(pairs)
    assert -1 <= low <= pairs.difference <= high <= 1
    assert low < high
    assert tango_interval(Pairs(pairs.samples, pairs.gained, pairs.lost)) == pytest.approx((-high, -low))


@pytest.mark.parametrize(
    ("samples", "lost", "gained"),
    [(200, 0.01, 0), (200, 0.1, 0.05), (1000, 0.015, 0.005), (1000, 0.04, 0.03), (50_000, 0.012, 0.002)],
)
def test_coverage_and_wrong_verdicts_with_the_true_drop_at_the_margin(samples, lost, gained):
    trials = 20_000
    drawn = np.random.default_rng(7).multinomial(samples, [lost, gained, 1 - lost - gained], trials)
    outcomes = Counter()
    for counts, times in Counter(map(tuple, drawn[:, :2].tolist())).items():
        outcomes[verdict(Pairs(samples, *counts), lost - gained)] += times / trials
    assert 0.94 <= outcomes["INCONCLUSIVE"] <= 0.99  # the interval covers the true drop
    assert outcomes["PASS"] <= 0.03
    assert outcomes["FAIL"] <= 0.03


def test_381_unchanged_samples_pass_at_one_point():
    assert samples_to_settle(Pairs(200, 0, 0), 0.01) == 381
    assert [verdict(Pairs(samples, 0, 0), 0.01) for samples in (380, 381)] == ["INCONCLUSIVE", "PASS"]


@pytest.mark.parametrize(
    ("pairs", "outcome"), [(Pairs(200, 1, 0), "PASS"), (Pairs(200, 9, 8), "PASS"), (Pairs(200, 7, 3), "FAIL")]
)
def test_the_samples_named_settle_it_and_fewer_do_not(pairs, outcome):
    copies = math.ceil(samples_to_settle(pairs, 0.01) / pairs.samples)
    verdicts = [verdict(Pairs(*(count * times for count in pairs)), 0.01) for times in (copies - 1, copies)]
    assert verdicts == ["INCONCLUSIVE", outcome]


@pytest.mark.parametrize(
    ("pairs", "margin"), [(Pairs(200, 2, 0), 0.01), (Pairs(50_000, 901, 400), 0.01), (Pairs(200, 0, 0), 0)]
)
def test_nothing_settles_a_drop_at_the_margin(pairs, margin):
    assert (verdict(pairs, margin), samples_to_settle(pairs, margin)) == ("INCONCLUSIVE", None)
