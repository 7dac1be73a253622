from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.evaluate.metrics.classification import ClassScorer
from binfeed.evaluate.metrics.metric import Scoring
from binfeed.evaluate.outputs import non_finite_fault, score_vectors
from binfeed.evaluate.run import Result


def scorer(width, labels, classes=0):
    batch_set = SimpleNamespace(labels=labels, class_names=tuple(map(str, range(classes))))
    return ClassScorer(width, Scoring(batch_set, False, Remarks()))


def accuracy(scores, labels):
    blank = Result(batch_size=1, samples=len(labels), throughput=None, latency_ms=None)
    result = scorer(scores.shape[1], labels).with_figures(blank, scores, np.ones(len(labels), bool))
    return result.top1, result.top5


@given(
    st.integers(1, 30),
    st.integers(2, 12),
    st.sampled_from(["float32", "float16", "uint8"]),
    st.integers(0, 99),
)
def test_accuracy_equals_a_stable_sort_even_with_many_ties(rows, width, dtype, seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(0, 3, (rows, width)).astype(dtype), rng.integers(0, width, rows)
    hits = np.argsort(-scores.astype(float), axis=1, kind="stable") == labels[:, None]
    assert accuracy(scores, labels) == (hits[:, 0].mean(), hits[:, :5].any(axis=1).mean())


def test_a_constant_output_is_right_only_for_the_lowest_classes():
    assert accuracy(np.zeros((10, 10)), np.arange(10)) == (0.1, 0.5)


def test_scores_larger_than_a_chunk_keep_their_rows():
    scores = np.zeros((5, 1 << 21), np.float16)
    scores[np.arange(5), [10, 11, 12, 13, 14]] = 1
    assert accuracy(scores, np.array([10, 11, 12, 99, 14]))[0] == 0.8
    scores[3, 7] = np.nan
    assert "1 of 5 samples (d)" in non_finite_fault(scores, "abcde")


@pytest.mark.parametrize("shape", [(4, 10), (4, 10, 1, 1), (4, 1, 10)])
def test_axes_of_one_do_not_hide_a_score_vector(shape):
    assert score_vectors(np.zeros(shape), 4).shape == (4, 10)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 0), (4, 10, 3), (2, 10), ()])
def test_other_outputs_are_not_score_vectors(shape):
    assert score_vectors(np.zeros(shape), 4) is None


@pytest.mark.parametrize(
    ("width", "highest", "classes", "offset"),
    [(1001, 999, 1000, 1), (1001, 5, 0, 1), (1001, 5, 1001, 0), (1001, 1000, 0, 0), (1000, 999, 1000, 0)],
)
def test_only_imagenet_gets_a_background_class(width, highest, classes, offset):
    assert scorer(width, np.array([0, highest]), classes).label_offset == offset


def test_labels_that_count_from_one_are_refused():
    with pytest.raises(BinfeedError, match="only classes 0 to 9"):
        scorer(10, np.array([3, 10]))


@pytest.mark.parametrize(
    ("own", "predicted", "warning", "is_fault"),
    [
        (
            ["Sea lion, seal", "cat"],
            [1, 1, 0],
            "Top-1 is 0.00%, and 100.00% in the model's order. Make",
            True,
        ),
        (["sea lion", "cat"], [0, 0, 1], "Correct that list", False),
        (["cat", "sea lion"], [0, 0, 1], "", False),
        (["kitten", "pup"], [0, 0, 1], "", False),
        (["sea lion", "cat", "dog"], [0, 0, 1], "", False),  # of a head that has been replaced
    ],
)
def test_a_model_s_own_order_of_classes_is_held_against_the_set_s(own, predicted, warning, is_fault):
    batch_set = SimpleNamespace(labels=np.array([0, 0, 1]), class_names=("cat", "sea_lion"), sources="abc")
    scoring = Scoring(batch_set, False, Remarks(), model_classes=own)
    scorer = ClassScorer(2, scoring)
    scorer.review({1: np.eye(2)[predicted]})
    assert [warning in each for each in scoring.remarks.warnings] == [True] * bool(warning)
    assert bool(scorer.label_fault) == is_fault
