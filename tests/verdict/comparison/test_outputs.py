import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cosine

from binfeed.reports.changed import spreadsheet_text
from binfeed.verdict.comparison.distance import measure_distance
from binfeed.verdict.tasks.task import OutputPair


def output_difference(reference, run, order):
    return measure_distance(OutputPair(range(len(order)), reference, run, order, order >= 0), None)[0]


def test_differences_are_numpy_s_and_scipy_s():
    chance = np.random.default_rng(0)
    reference, run = chance.normal(size=(2, 300, 1000)).astype(np.float32)
    order = chance.permutation(300)
    apart = output_difference(reference, run, order)
    cosines = list(map(cosine, reference.astype(float), run[order].astype(float)))
    errors = np.linalg.norm(reference - run[order], axis=1) / np.linalg.norm(reference, axis=1)
    assert (apart.worst_error, apart.worst_error_source) == (pytest.approx(errors.max()), errors.argmax())
    assert apart.largest == pytest.approx(abs(reference - run[order]).max())
    assert (apart.worst_cosine, apart.mean_cosine) == pytest.approx((max(cosines), np.mean(cosines)))


def test_integers_do_not_wrap_and_zeros_do_not_divide():
    reference, run = np.int8([[127, 0], [0, 0], [0, 0]]), np.int8([[-128, 0], [0, 0], [0, 1]])
    apart = output_difference(reference, run, np.arange(3))
    assert (apart.largest, apart.worst_cosine, apart.mean_cosine) == (255, 2, 1)


def test_memory_does_not_grow_with_the_outputs():
    scores = np.lib.format.open_memmap("scores.npy", "w+", np.float32, (10_000, 1000))
    tracemalloc.start()
    try:
        output_difference(scores, scores, np.arange(len(scores))[::-1])
        assert tracemalloc.get_traced_memory()[1] < scores.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a.jpg", "@a", " =a", "007", "1e5", "3/4", "TRUE"])
def test_what_a_spreadsheet_would_run_or_convert_is_marked_as_text(name):
    assert spreadsheet_text(name) == f"'{name}"


@pytest.mark.parametrize("name", ["n01/1.JPEG", "7.jpg", "a-b=c", "marmot", "may", "MARCH1", "猫.png", ""])
def test_other_names_are_left_alone(name):
    assert spreadsheet_text(name) == name


def test_no_name_starts_another_cell():
    assert spreadsheet_text("a;=1\t=2\r=3") == "a;'=1\\t=2\\r=3"


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_the_error_of_small_channels_is_over_all_samples(axes):
    chance = np.random.default_rng(0)
    reference = chance.random((40, 6, 2000)) * np.array([640, 640, 640, 640, 1, 1])[:, None]
    run, order = reference + chance.normal(0, 0.1, reference.shape), chance.permutation(40)
    expected = np.linalg.norm((run - reference)[:, 4:]) / np.linalg.norm(reference[:, 4:])
    apart = output_difference(reference.transpose(axes), run[order.argsort()].transpose(axes), order)
    assert apart.small_error == pytest.approx(expected)
