from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binfeed.core.arrays import non_finite_fault, score_vectors
from binfeed.core.doubts import accepting
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.sample import Sample
from binfeed.verdict.tasks.class_scorer import ClassScorer
from binfeed.verdict.tasks.classification import TASK
from binfeed.verdict.tasks.task import Scoring


def scorer(width, labels, names=(), **facts):
    sources = list(map(str, range(len(labels))))
    batch_set = SimpleNamespace(
        labels=labels,
        targets=np.asarray(labels).tolist(),
        class_names=names,
        sources=sources,
        sample_count=len(labels),
        subset=None,
    )
    return ClassScorer(width, Scoring(batch_set, False, Remarks(), **facts))


def values(scorer, scores):
    if scorer.targets is None:
        return {}
    figures = TASK.figures(
        TASK.score(scores, [Sample("", label) for label in scorer.targets]), np.ones(len(scores), bool)
    )
    return {name: figure.value for name, figure in figures.items()}


def top1(scorer, predicted):
    scores = np.eye(3)[predicted]
    scorer.review({1: scores})
    return values(scorer, scores).get("top1")


def accuracy(scores, labels):
    found = values(scorer(scores.shape[1], labels), scores)
    return found["top1"], found["top5"]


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
    assert scorer(width, np.array([0, highest]), tuple(map(str, range(classes)))).label_offset == offset


def test_labels_that_count_from_one_are_refused():
    with pytest.raises(BinfeedError, match="only classes 0 to 9"):
        scorer(10, np.array([3, 10]))


ANIMALS = ("cat", "sea_lion")


@pytest.mark.parametrize(
    ("own", "predicted", "expected"),
    [
        (["dog", "Sea lion, seal", "cat"], [2, 2, 1], 1),
        (["cat", "sea lion", "dog"], [0, 2, 1], 2 / 3),
        (["pup", "dog", "cat"], [2, 2, 0], None),  # one class has moved, and the other is unknown
        (["kitten", "pup", "dog"], [0, 0, 1], None),  # two classes cannot be those three
        (["sea lion", "cat"], [0, 0, 1], None),  # the names of a head that has been replaced
        ([], [0, 0, 1], None),
    ],
)
def test_a_model_s_own_names_give_the_order_and_other_classes_get_no_top1(own, predicted, expected):
    scored = scorer(3, np.array([0, 0, 1]), ANIMALS, model_classes=own)
    assert (top1(scored, predicted), bool(scored.doubts)) == (expected, expected is None)


def test_names_in_another_language_leave_the_set_s_order():
    scored = scorer(3, np.array([0, 1, 2]), (*ANIMALS, "wolf"), model_classes=["chat", "otarie", "loup"])
    assert top1(scored, [0, 1, 2]) == 1


def test_a_model_s_own_names_that_the_predictions_refute_are_doubted():
    labels = np.arange(90) % 3
    scored = scorer(3, labels, (*ANIMALS, "wolf"), model_classes=["wolf", "sea lion", "cat"])
    assert top1(scored, labels) is None
    assert "own list of classes is out of date" in scored.doubts[0]


def test_calibration_samples_get_no_top1_unless_that_is_accepted():
    given = {"width": 3, "labels": np.array([0, 1, 2]), "calibrated_on": ["1"]}
    assert top1(scorer(**given), [0, 1, 2]) is None
    with accepting(["calibration-overlap"]):
        assert top1(scorer(**given), [0, 1, 2]) == 1


@pytest.mark.parametrize("background", [[], ["background"]])
def test_imagenet_s_classes_of_one_name_keep_their_labels(background):
    names = [f"thing {number}" for number in range(1000)]
    own = [*names[:2], "crane", "crane", "maillot", "maillot, tank suit", *names[6:]]
    names[2:6] = "crane", "crane2", "maillot", "maillot"
    scored = scorer(1000 + len(background), np.arange(1000), tuple(names), model_classes=background + own)
    assert (scored.labels.tolist(), scored.label_offset) == (list(range(1000)), len(background))
    assert scored.no_accuracy_reason is None


@pytest.mark.parametrize(
    ("names", "own"), [(("0", "1"), ()), ((*ANIMALS, "wolf"), ("ants", "bees", "wasps"))]
)
def test_classes_that_differ_in_number_or_name_get_no_top1_near_chance(names, own):
    labels = np.array([0, 1, 0, 1])
    assert top1(scorer(3, labels, names, model_classes=own), [2, 2, 2, 2]) is None
    assert top1(scorer(3, labels, names, model_classes=own), [0, 1, 0, 2]) == 0.75


def test_numbers_that_may_be_a_model_s_names_for_other_places_get_no_top1():
    assert top1(scorer(3, np.arange(3), model_classes=["1", "10", "2"]), [0, 1, 2]) is None
    assert top1(scorer(3, np.arange(3), model_classes=["1", "2", "10"]), [0, 1, 2]) == 1
