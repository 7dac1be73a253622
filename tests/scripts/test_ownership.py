"""A command replaces only what the same command put there, and holds its folder while it runs."""

import fcntl
import os
from pathlib import Path

import numpy as np
import pytest

import binfeed
from tests.support.images import class_folders
from tests.support.models import classifier_logits, write_classifier
from tests.support.sets import snapshot, write_arrays

DATA = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)
MODEL = "--model m.onnx --time-budget 0"
VALIDATE = f"validate photos {MODEL} --reference m.onnx --recipe resnet50 --size 8 --max-error 1 -o work"


@pytest.fixture(autouse=True)
def _inputs():
    write_classifier("m.onnx")
    write_arrays(Path("set"), DATA)
    np.save("scores.npy", classifier_logits(DATA))
    class_folders(Path("photos"), {"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("earlier", "kept", "later"),
    [
        (["preprocess-images photos -o work/batches"], "work/batches", VALIDATE),
        ([f"bench set {MODEL} -o work/deployed"], "work/deployed", VALIDATE),
        ([f"bench set {MODEL} -o run", "report run -o work/report.html"], "work", VALIDATE),
        ([f"bench set {MODEL} -o run"], "run", "score scores.npy --batches set -o run"),
        (["score scores.npy --batches set -o run"], "run", f"bench set {MODEL} -o run"),
        (["score scores.npy --batches set -o run"], "run", "score run/outputs/bs4.npy --batches set -o run"),
        ([VALIDATE], "work", "compare work/reference work/deployed --max-error 1 -o work/comparison"),
        ([VALIDATE], "work", "report work/reference -o work/report.html"),
        ([VALIDATE], "work", f"bench set {MODEL} -o work/reference"),
    ],
)
def test_another_command_s_result_or_an_own_input_is_left_alone(run, earlier, kept, later):
    for command in earlier:
        run(*command.split())
    before = snapshot(Path(kept))
    assert run(*later.split(), ok=False).exit_code == 1
    assert snapshot(Path(kept)) == before


def test_no_other_validate_gets_into_a_folder_between_two_steps(run):
    refusals = []

    def reference(batch):
        if not refusals:  # the port's run is finished, and is yet to be compared
            with pytest.raises(binfeed.BinfeedError, match="Another run is writing to work") as refusal:
                binfeed.validate(
                    "set", lambda batch: -classifier_logits(batch), reference="m.onnx", out="work"
                )
            refusals.append(refusal)
        return classifier_logits(batch)

    result = binfeed.validate("set", "m.onnx", reference=reference, max_error=0.01, time_budget=0, out="work")
    assert (result.verdict, len(refusals)) == ("PASS", 1)


@pytest.mark.parametrize(
    "command",
    [
        f"bench set {MODEL} -o work/reference",
        "compare run run -o work",
        "report run -o work/report.html",
        "preprocess-images photos -o work",
        "preprocess-images photos -o work/batches",
    ],
)
def test_no_command_writes_in_a_folder_that_another_holds(run, command):
    run(*f"bench set {MODEL} -o run".split())
    Path("work").mkdir()
    descriptor = os.open("work", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "Another run is writing to work." in run(*command.split(), ok=False).stderr
    os.close(descriptor)
    assert snapshot(Path("work")) == {}


def test_validate_takes_its_own_batches_as_a_source(run):
    run(*VALIDATE.split())
    before = snapshot(Path("work/batches"))
    run(*f"validate work/batches {MODEL} --reference m.onnx --max-error 1 -o work".split())
    assert snapshot(Path("work/batches")) == before
