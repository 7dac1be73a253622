import numpy as np
import pytest
from scipy.special import softmax

from binfeed.core.errors import BinfeedError
from binfeed.recipes.openmmlab.config import import_mmaction_models
from binfeed.runtime.views import average_views, regroup
from binfeed.verdict.tasks.classification import mean_class_accuracy

LOGITS = np.random.default_rng(0).normal(0, 4, (5, 3, 7)).astype(np.float32)


@pytest.mark.parametrize("shape", [(5, 3, 7), (15, 7), (15, 7, 1, 1), (5, 3, 7, 1)])
def test_each_layout_gives_the_same_average(shape):
    output = LOGITS.reshape(shape)
    np.testing.assert_allclose(average_views(output, 5, "prob"), softmax(LOGITS, 2).mean(1), atol=1e-6)
    np.testing.assert_allclose(average_views(output, 5, "score"), LOGITS.mean(1), atol=1e-6)


def test_a_softmax_is_not_applied_twice_and_averaged_scores_stay():
    probabilities = softmax(LOGITS, 2).astype(np.float16)
    np.testing.assert_allclose(average_views(probabilities, 5, "prob"), softmax(LOGITS, 2).mean(1), atol=1e-3)
    np.testing.assert_array_equal(average_views(LOGITS[:, 0], 5, "prob"), LOGITS[:, 0])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_view_that_is_not_finite_shows_in_its_video_alone(value):
    logits = LOGITS.copy()
    logits[2, 1, 4] = value
    assert np.isfinite(average_views(logits, 5, "prob")).all(1).tolist() == [True, True, False, True, True]


def test_frames_are_averaged_as_mmaction2_s_tsn_head_does():
    pytest.importorskip("mmaction")
    import torch

    head = import_mmaction_models().TSNHead(7, 4, init_std=0.5, average_clips="prob").eval()
    head.init_weights()
    features = torch.from_numpy(LOGITS[:, :, :4].reshape(15, 4, 1, 1))
    with torch.no_grad():
        theirs = head.average_clip(head(features, num_segs=3)).numpy().reshape(5, 7)
        frames = head(features, num_segs=1).numpy().astype(np.float64)
    np.testing.assert_allclose(softmax(average_views(frames, 5, "logit"), 1), theirs, atol=1e-4)
    np.testing.assert_allclose(average_views(softmax(frames, 1), 5, "logit"), theirs, atol=1e-4)


def test_refusals():
    with pytest.raises(BinfeedError, match="does not say how to average"):
        average_views(LOGITS, 5, None)
    for output in (LOGITS.reshape(15, 7)[:14], np.zeros((5, 3, 4, 4)), np.zeros(5), np.zeros((0, 7))):
        with pytest.raises(BinfeedError, match="not class scores for 5 videos"):
            average_views(output, 5, "prob")


@pytest.mark.parametrize("size", [1, 3, 4, 20])
def test_regrouping_keeps_every_row_in_order(size):
    groups = [group.tolist() for group in regroup(np.split(np.arange(11), [2, 2, 9]), size)]
    assert groups == [list(range(first, min(first + size, 11))) for first in range(0, 11, size)]


def test_mean_class_accuracy_is_mmaction2_s():
    theirs = pytest.importorskip("mmaction.evaluation.functional").mean_class_accuracy
    random = np.random.default_rng(0)
    for samples in (3, 12, 200):  # with few, some classes are predicted and never labelled
        scores, labels = (
            random.integers(0, 4, (samples, 9)).astype(np.float32),
            random.integers(0, 6, samples),
        )
        assert mean_class_accuracy(scores.argmax(1), labels) == pytest.approx(
            theirs(list(scores), labels.tolist())
        )
