from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from binfeed.batches.format import Record
from binfeed.batches.subset import Subset
from binfeed.data.sources.selection import select

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=6)


def dataset(sizes):
    return [Record(f"{label}/{n}", label, 0, 0) for label, size in enumerate(sizes) for n in range(size)]


def counts(sources):
    return Counter(int(source.partition("/")[0]) for source in sources)


@given(SIZES, st.integers(1, 40), st.integers(0, 9))
def test_a_limit_is_met_spreads_and_lies_inside_the_next(sizes, limit, seed):
    chosen = select(dataset(sizes), Subset(limit=limit, seed=seed))
    assert len(chosen) == min(limit, sum(sizes))
    assert len(counts(chosen)) == min(limit, len(sizes))
    assert chosen <= select(reversed(dataset(sizes)), Subset(limit=limit + 1, seed=seed))


@given(SIZES, st.integers(1, 12), st.integers(1, 40))
def test_per_class_is_met_and_a_limit_takes_from_it(sizes, each, limit):
    chosen = select(dataset(sizes), Subset(per_class=each))
    assert counts(chosen) == {label: min(size, each) for label, size in enumerate(sizes)}
    assert chosen <= select(dataset(sizes), Subset(per_class=each + 1))
    assert select(dataset(sizes), Subset(per_class=each, limit=limit)) <= chosen


def test_a_limit_keeps_the_classes_proportions():
    assert counts(select(dataset([600, 300, 100]), Subset(limit=50))) == {0: 30, 1: 15, 2: 5}


def test_a_limit_below_the_number_of_classes_does_not_take_the_first_ones():
    labels = counts(select(dataset([2] * 1000), Subset(limit=100)))
    assert {label // 100 for label in labels} == set(range(10))


def test_the_choice_never_changes_since_stored_sets_depend_on_it():
    chosen = [sorted(select(dataset([50, 50]), Subset(limit=2, seed=seed))) for seed in (0, 1)]
    assert chosen == [["0/18", "1/23"], ["0/0", "1/37"]]


def test_unlabelled_samples_with_undecodable_names():
    records = [Record(f"\udcff{n}", None, 0, 0) for n in range(9)]
    assert len(select(records, Subset(limit=4))) == 4
