"""Many cores are kept busy by several processes of threads, with the same bytes."""

import gc
import os
from pathlib import Path

import pytest

import binfeed
from binfeed.batches import stream
from binfeed.core.errors import BinfeedError
from binfeed.core.execution import executor
from binfeed.core.execution.pools import run_in_pools
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders
from tests.support.models import write_classifier
from tests.support.sets import snapshot

STEPS = ("--recipe", "resnet50", "--size", 8, "--batch-size", 1)


def test_every_unit_is_done_once_and_in_other_processes():
    done = []
    run_in_pools(lambda unit: (unit, os.getpid()), range(500), workers=20, collect=done.append)
    assert sorted(unit for unit, _ in done) == list(range(500))
    assert os.getpid() not in {pid for _, pid in done}


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [(lambda unit: 1 / unit, ZeroDivisionError, "by zero"), (lambda _: os._exit(0), BinfeedError, "crashed")],
)
def test_a_failure_ends_them_all(work, error, message):
    with pytest.raises(error, match=message):
        run_in_pools(work, range(50), workers=9, collect=lambda _: None)


def test_stored_and_streamed_sets_keep_their_bytes_and_name_a_broken_file(run, monkeypatch):
    class_folders(Path("photos"), {"a": 170, "b": 170})
    write_classifier(Path("model.onnx"))
    run("preprocess-images", "photos", *STEPS, "-o", "few")
    whole = binfeed.bench("photos", "model.onnx", recipe="resnet50", size=8, time_budget=0)
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: (forks.append(1), fork())[1])
    for module in (executor, stream):
        monkeypatch.setattr(module, "usable_cores", lambda: 20)
    run("preprocess-images", "photos", *STEPS, "-o", "many")
    run("bench", "photos", "--model", "model.onnx", *STEPS, "--stream", "--time-budget", 0, "-o", "run")
    assert len(forks) == 6
    assert snapshot(Path("few")) == snapshot(Path("many"))
    assert read_run(Path("run")).run.batch_set.identity == read_run(whole.folder).run.batch_set.identity
    broken = sorted(Path("photos/b").iterdir())[100]
    broken.write_bytes(b"<html>")
    assert broken.name in run("preprocess-images", "photos", *STEPS, "-o", "bad", ok=False).output


def test_a_worker_leaves_the_parents_garbage_alone():
    class Cycle:
        def __del__(self):
            freed.append(os.getpid())

    freed, found = [], []
    gc.collect()
    cycle = Cycle()
    cycle.itself = cycle
    gc.collect()  # into the oldest generation, so that it outlasts the forks
    del cycle
    run_in_pools(lambda _: (gc.collect(), os.getpid() in freed)[1], [0], workers=1, collect=found.append)
    gc.collect()
    assert (found, freed) == ([False], [os.getpid()])
