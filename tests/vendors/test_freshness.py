"""Outputs that a device did not make for this set, and ordinary ones that look like them."""

import os
import shutil
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from binfeed.batches.format import IMPORTER
from binfeed.core.doubts import DoubtError
from binfeed.runtime.vendors.freshness import doubt_unwritten
from tests.support.sets import write_arrays

INPUTS = np.arange(10, dtype="f4")[:, None]
SCORES = np.random.default_rng(0).standard_normal((10, 8)).astype("f4")
ONE_HOT = np.eye(8, dtype="f4")[[3] * 10]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BINFEED_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def score(run):
    def call(*flags, scores=SCORES, age_s=0, name="test_{}.npy", size=4, ok=True):
        Path("result").mkdir(exist_ok=True)
        for number, first in enumerate(range(0, len(scores), size)):
            np.save(path := Path("result", name.format(number)), scores[first : first + size])
            os.utime(path, (time.time() - age_s,) * 2)
        return run("score", "result", "--batches", "set", "-o", "run", *flags, ok=ok).stderr

    return call


def with_rows(values, rows, new):
    values = values.copy()
    values[rows] = new
    return values


@pytest.mark.parametrize(
    ("scores", "finding"),
    [
        (with_rows(SCORES, 9, 0), "the same for 1 sample (9)"),
        (with_rows(SCORES, slice(4, 8), SCORES[:4]), "1 batch (test_1.bin as test_0.bin)"),
        (with_rows(SCORES, slice(8, 10), SCORES[4:6]), "1 batch (test_2.bin as test_1.bin)"),
        (with_rows((SCORES * 9).astype("i1"), slice(0, 4), -128), "the same for 4 samples"),
        (np.zeros((10, 2, 3, 3), "f4"), "the same for 10 samples"),
    ],
)
def test_unwritten_outputs_are_a_doubt(score, scores, finding):
    write_arrays(Path("set"), INPUTS)
    assert finding in score(scores=scores, ok=False)
    assert not Path("run").exists()
    assert "Accepted unwritten-outputs" in score("--accept", "unwritten-outputs", scores=scores)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("inputs", "outputs", "is_quantised"),
    [
        pytest.param(INPUTS * 0, [SCORES[[0] * 10]], False, id="copies of a sample"),
        pytest.param(INPUTS, [ONE_HOT], False, id="one-hot"),
        pytest.param(INPUTS, [ONE_HOT.argmax(axis=1)[:, None]], True, id="class numbers"),
        pytest.param(INPUTS, [with_rows(SCORES[:, :2], 5, 0.5)], False, id="a tie of two classes"),
        pytest.param(INPUTS, [with_rows(SCORES, 5, 0)], True, id="no class above the lowest level"),
        pytest.param(INPUTS, [with_rows(SCORES, slice(1, 10), 0).reshape(10, 2, 4)], False, id="no boxes"),
        pytest.param(INPUTS, [SCORES, SCORES[[0] * 10]], False, id="a constant second output"),
    ],
)
def test_ordinary_outputs_are_none(inputs, outputs, is_quantised, size):
    batch_set = write_arrays(Path("set"), inputs, np.arange(10) % 2, batch_size=size)
    assert doubt_unwritten(outputs, batch_set, is_quantised=is_quantised) is None


@pytest.mark.parametrize(
    ("outputs", "size"),
    [
        pytest.param([SCORES * 0, SCORES[:, :3] * 0], 4, id="several outputs"),
        pytest.param([with_rows(SCORES, slice(8), 0).reshape(10, 2, 4)], 8, id="a batch of maps"),
        pytest.param([SCORES[[0] * 10, :2]], 1, id="two scores left in place"),
    ],
)
def test_they_show_in_any_form_of_output(outputs, size):
    batch_set = write_arrays(Path("set"), INPUTS, batch_size=size)
    with pytest.raises(DoubtError, match="--accept unwritten-outputs"):
        doubt_unwritten(outputs, batch_set, is_quantised=False)


def test_an_output_left_in_place_shows_at_batch_size_1_and_without_the_batch_files():
    batch_set = write_arrays(Path("set"), INPUTS, batch_size=1)
    for file in Path("set").glob("*.bin"):
        file.unlink()
    with pytest.raises(DoubtError, match=r"test_7\.bin as test_6\.bin"):
        doubt_unwritten([with_rows(SCORES, 7, SCORES[6])], batch_set, is_quantised=False)


def test_outputs_older_than_the_set_are_a_doubt(score):
    write_arrays(Path("set"), INPUTS)
    assert "3 of 3 output files are older than the set" in score(age_s=60, ok=False)
    assert "Accepted old-outputs" in score("--accept", "old-outputs", age_s=60)


def made_a_minute_ago(folder, monkeypatch):
    class Earlier(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(seconds=61)

    with monkeypatch.context() as patch:
        patch.setattr("binfeed.batches.created.datetime", Earlier)
        write_arrays(Path(folder), INPUTS)


def test_a_set_that_was_copied_later_is_no_newer(score, monkeypatch):
    made_a_minute_ago("first", monkeypatch)
    shutil.copytree("first", "set", copy_function=shutil.copy)
    assert "older" not in score(age_s=30)


@pytest.mark.parametrize("gone", ["set", "cache"])
def test_a_set_that_is_made_again_with_the_same_bytes_is_no_newer(score, monkeypatch, gone):
    made_a_minute_ago("set", monkeypatch)
    shutil.rmtree(gone)
    write_arrays(Path("set"), INPUTS, existing="overwrite")
    assert "older" not in score(age_s=30)


def test_a_set_that_takes_anothers_place_is_new_even_if_it_was_there_before(score, monkeypatch):
    made_a_minute_ago("set", monkeypatch)
    for inputs in (INPUTS + 1, INPUTS):
        write_arrays(Path("set"), inputs, existing="overwrite")
        assert "older than the set" in score(age_s=30, ok=False)


def test_a_set_needs_no_cache(score):
    Path("cache").write_text("in the way")
    write_arrays(Path("set"), INPUTS)
    assert "older than the set" in score(age_s=30, ok=False)


@pytest.mark.parametrize(("made_by", "name", "size"), [(IMPORTER, "test_{}.npy", 4), (None, "{}.npy", 1)])
def test_outputs_that_came_before_their_set_by_nature(score, made_by, name, size):
    write_arrays(Path("set"), INPUTS, made_by=made_by)
    assert "older" not in score(age_s=60, name=name, size=size)
