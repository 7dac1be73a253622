import numpy as np
import pytest

from binfeed.batches.class_names import coco_ids
from binfeed.verdict.tasks.detection.numbering import (
    Numbering,
    better_numbering,
    by_gaps,
    by_names,
    numberings,
)

COCO = list(coco_ids())


def test_the_models_names_give_the_order():
    names = ["cat", "Dog", "emu"]
    found = by_names(numberings(names, (), 3), names, ["background", "emu", "dog", "cat"], {0, 1, 2})
    assert (found.numbers.tolist(), found.fault) == ([3, 2, 1], None)
    assert found.labels_of(np.array([1, 0, 3])).tolist() == [2, 3, 0]  # background is none of the set's


def test_a_few_other_spellings_change_nothing():
    own = [{"motorcycle": "motorbike", "couch": "sofa"}.get(name, name) for name in COCO]
    found = by_names(numberings(COCO, (), 80), COCO, own, set(range(80)))
    assert (found.numbers.tolist(), found.fault) == (list(range(80)), None)


@pytest.mark.parametrize(("used", "is_fault"), [({0, 1}, False), ({0, 2}, True)])
def test_a_class_that_the_model_lacks(used, is_fault):
    names = ["cat", "dog", "emu"]
    assert bool(by_names(numberings(names, (), 3), names, ["dog", "cat"], used).fault) == is_fault


@pytest.mark.parametrize("emitted", [np.arange(80), np.arange(80) + 1, np.arange(91), [1, 2, 85]])
def test_numbers_that_do_not_prove_cocos_ids(emitted):
    assert by_gaps(numberings(COCO, (), 80), np.array(emitted)) is None


def test_a_weak_model_keeps_its_figures():
    random, usual = np.random.default_rng(0), numberings(COCO, (), 80)
    for count in (20, 200, 5000):
        labels = random.integers(0, 80, count)
        emitted = np.where(random.random(count) < 0.3, labels, random.integers(0, 80, count))
        assert better_numbering(Numbering("from-0", usual["from-0"]), usual, emitted, labels) is None
