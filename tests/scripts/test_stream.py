"""--stream on bench and validate: the run of a stored set, with no set on disk."""

import json
import os
import shutil
import threading
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import binfeed
from binfeed import BinfeedError
from binfeed.batches import stream
from binfeed.commands import run_samples
from binfeed.commands.preprocess import preprocess, stream_set
from binfeed.commands.sources import open_source
from binfeed.data.images.producer import ImageProducer
from binfeed.runtime.models.onnx import CLASSES_KEY
from binfeed.verdict.run_folder import read_run
from tests.scripts import test_mmaction_models as video
from tests.support.images import class_folders, encoded, picture
from tests.support.models import write_classifier
from tests.support.videos import keep_first_half, write_video

MODEL = ("--model", "m.onnx", "--recipe", "resnet18", "--time-budget", 0)


@pytest.fixture
def photos():
    class_folders(Path("photos"), {"ant": 30, "bee": 25, "cat": 15})
    write_classifier("m.onnx", sample_shape=(3, 224, 224), classes=3)
    return Path("photos")


@pytest.fixture
def decoded(monkeypatch):
    sources, fill = [], ImageProducer.fill
    monkeypatch.setattr(ImageProducer, "fill", lambda *all: sources.append(all[1].source) or fill(*all))
    return sources


def assert_same_runs(first, second):
    first, second = read_run(Path(first)), read_run(Path(second))
    assert first.run.batch_set.identity == second.run.batch_set.identity
    assert first.samples == second.samples
    assert first.outputs.keys() == second.outputs.keys()
    for size in first.outputs:
        np.testing.assert_array_equal(first.outputs[size], second.outputs[size])


def test_every_way_of_reading_gives_the_stored_sets_rows(photos):
    stored = preprocess(open_source(photos), Path("set"), batch_size=4).written.batch_set
    streamed = stream_set(open_source(photos), batch_size=4)
    for size, limit in [(2, 2), (7, 30), (4, None), (9, None), (100, None), (3, 500)]:
        for got, wanted in zip(*(each.read(size, limit=limit) for each in (streamed, stored)), strict=True):
            np.testing.assert_array_equal(got.data, wanted.data)
            assert (got.sources, got.labels.tolist()) == (wanted.sources, wanted.labels.tolist())
            got.data[:] = 0  # as a model may, which no later reader must see
    np.testing.assert_array_equal(streamed[-1].data, stored[-1].data)
    assert streamed.identity == stored.identity


def test_workers_stay_a_few_files_ahead_and_end_with_the_reader(photos, decoded, monkeypatch):
    monkeypatch.setattr(stream, "usable_cores", lambda: 2)
    before = set(threading.enumerate())
    batches = stream_set(open_source(photos), batch_size=1).read()
    next(batches)
    workers = set(threading.enumerate()) - before
    time.sleep(0.3)
    batches.close()
    for worker in workers:
        worker.join(30)
    assert workers
    assert not any(worker.is_alive() for worker in workers)
    assert len(decoded) <= 4


def test_workers_have_started_before_the_first_batch_and_a_limit_leaves_none(photos, decoded):
    streamed = stream_set(open_source(photos), batch_size=1)
    next(streamed.read(1, limit=1))
    next(streamed.read(3, limit=3))
    assert len(decoded) == 3
    batches = streamed.read()
    next(batches)  # which was kept
    assert len(decoded) > 3
    batches.close()


def test_a_side_that_fails_leaves_no_worker_and_no_run(photos, monkeypatch):
    def failing(batch):
        raise ValueError("no")

    monkeypatch.setattr(stream, "usable_cores", lambda: 1)
    class_folders(photos, {"dog": 50})
    before = set(threading.enumerate())
    with pytest.raises(BinfeedError, match="failing failed") as kept:  # as a notebook keeps its traceback
        binfeed.validate(
            photos, lambda batch: batch[:, :, 0, 0], reference=failing, recipe="resnet18", size=8, stream=True
        )
    for worker in set(threading.enumerate()) - before:
        worker.join(30)
        assert not worker.is_alive(), kept
    assert not list(Path().rglob("report.json"))


def test_two_torch_sides_keep_their_threads_and_put_the_callers_back(photos, monkeypatch):
    torch, seen = pytest.importorskip("torch"), set()

    class Corner(torch.nn.Module):
        def forward(self, batch):
            seen.add(torch.get_num_threads())
            return batch[:, :, 0, 0]

    before = torch.get_num_threads()
    monkeypatch.setattr("binfeed.runtime.backends.session.usable_cores", lambda: before + 1)
    options = {"recipe": "resnet18", "size": 8, "backend": "torch", "device": "cpu", "time_budget": 0}
    binfeed.validate(photos, Corner(), limit=3, stream=True, **options)
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


def test_a_sample_that_decodes_otherwise_in_a_second_pass_is_an_error(photos, monkeypatch):
    streamed = stream_set(open_source(photos))
    list(streamed.read())
    monkeypatch.setattr(ImageProducer, "fill", lambda _self, _record, row: row.fill(0))
    with pytest.raises(BinfeedError, match="gave other bytes when it was read again"):
        list(streamed.read())


@pytest.mark.parametrize("words", [("--batch-size", "5,32"), ("--limit", 9)])
def test_a_streamed_run_is_the_stored_sets_and_its_command_repeats_it(run, photos, words):
    said = run("bench", photos, *MODEL, *words, "--stream", "-o", "streamed")
    assert not Path("out").exists()
    assert "streamed)" in said.stdout
    run("bench", photos, *MODEL, *words, "-o", "stored")
    assert_same_runs("streamed", "stored")
    run(*read_run(Path("streamed")).run.command.split()[1:], "-o", "again")
    assert_same_runs("again", "stored")


def test_compare_makes_the_pictures_again_from_the_dataset(run, photos):
    Path("list.txt").write_text("".join(f"{path.relative_to(photos)} 1\n" for path in photos.glob("*/*")))
    for name, flags in {"stored": (), "streamed": ("--stream",)}.items():
        for side, change in {"a": (), "b": ("--mean", "0.9,0,0.1")}.items():
            run("bench", photos, "--labels", "list.txt", *MODEL, *change, *flags, "-o", f"{name}/{side}")
        run("compare", f"{name}/a", f"{name}/b", "-o", f"{name}/both", ok=False)
    assert Path("streamed/both/changed.png").read_bytes() == Path("stored/both/changed.png").read_bytes()
    shutil.rmtree(photos)
    run("compare", "streamed/a", "streamed/b", "-o", "later", ok=False)
    assert "no longer at photos" in Path("later/report.md").read_text()


def test_a_dataset_is_listed_again_with_the_run_s_doubts_and_its_model_s_classes(run, photos):
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {CLASSES_KEY: '["cat", "bee", "ant"]'})
    onnx.save(model, "m.onnx")
    (photos / "more.tar").write_bytes(bytes(1 << 22))
    run("bench", photos, *MODEL, "--limit", 4, "--stream", "--accept", "unread-archives", "-o", "a")
    assert run_samples.find_set(read_run(Path("a"))).class_names == ("cat", "bee", "ant")


def test_a_dataset_is_found_again_only_while_the_runs_samples_are_unchanged(run, photos, monkeypatch):
    monkeypatch.chdir(photos)
    run("bench", ".", "--model", "../m.onnx", *MODEL[2:], "--limit", 4, "--stream", "-o", "../runs/a")
    stored = read_run(Path("../runs/a").resolve())
    first, second = map(Path, stored.sources[:2])
    opened = []
    monkeypatch.setattr(run_samples, "open_source", lambda *all: opened.append(all) or open_source(*all))
    shutil.copy(first, "ant/new.jpg")
    assert run_samples.find_set(stored)
    shutil.copytree("ant", "aardvark")  # which moves every label
    assert not run_samples.find_set(stored)
    shutil.rmtree("aardvark")
    shutil.copy(first, second)
    assert not run_samples.find_set(stored)
    assert len(opened) == 3  # and no folder above it


def test_validate_decodes_each_sample_once_for_both_sides(run, photos, decoded, monkeypatch):
    command = ["validate", photos, *MODEL, "--reference", "m.onnx", "--max-error", 0.01, "--batch-size", 6]
    with monkeypatch.context() as patch:
        patch.setattr("binfeed.commands.verifier.verify", None)
        assert "\nPASS" in run(*command, "--stream", "-o", "streamed").stdout
    assert set(Counter(decoded).values()) == {1}
    assert len(decoded) == 70
    assert sorted(os.listdir("streamed")) == ["comparison", "deployed", "reference", "report.html"]
    run(*command, "-o", "stored")
    for side in ("reference", "deployed"):
        assert_same_runs(f"streamed/{side}", f"stored/{side}")
    run(*read_run(Path("streamed/deployed")).run.command.split()[1:], "-o", "again")
    assert_same_runs("again", "stored/deployed")


def test_a_broken_sample_stops_a_stream_and_validate_lists_them_all(run, photos):
    cut, zeroed = sorted(photos.glob("*/*"))[40::20]
    keep_first_half(cut)
    zeroed.write_bytes(b"")
    assert f"{cut.name} cannot be read" in run("bench", photos, *MODEL, "--stream", ok=False).stderr
    command = ["validate", photos, *MODEL, "--reference", "m.onnx", "--max-error", 0.01, "--stream"]
    assert "Nothing was measured: the data has 2 broken files" in run(*command, ok=False).stderr
    assert os.listdir("out/validate") == ["brokenfiles.log"]
    run(*command, "--on-error", "skip")
    stored = json.loads(Path("out/validate/deployed/report.json").read_text())["batch_set"]
    assert (stored["samples"], stored["skipped"]) == (68, 2)
    for mended in (cut, zeroed):
        mended.unlink()
    run(*command)
    assert not Path("out/validate/brokenfiles.log").exists()


def test_a_sample_that_only_the_recipe_refuses_is_not_sent_back_to_on_error(run, photos):
    next(photos.glob("ant/*")).write_bytes(b"")
    (photos / "ant/0.png").write_bytes(encoded(picture(1, 3000, 0), "PNG"))
    command = ["validate", photos, *MODEL, "--crop-mode", "border", "--reference", "m.onnx", "--stream"]
    said = run(*command, "--on-error", "skip", ok=False).stderr
    assert "0.png cannot be read: too thin" in said
    assert said.endswith("give that set, without --stream.\n")


def test_equal_samples_with_different_labels_are_reported(run, photos):
    shutil.copy(next(photos.glob("ant/*")), photos / "bee/copy.jpg")
    assert "Equal tensors have different labels" in run("bench", photos, *MODEL, "--stream").stdout


def test_a_set_is_not_streamed_and_one_that_cannot_fit_is_told_of_streaming(run, photos, monkeypatch):
    run("preprocess-images", photos, "-o", "set")
    assert "--stream reads a dataset" in run("bench", "set", *MODEL, "--stream", ok=False).stderr
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 9, 9, 9, 0, 0, 0, 0, 255)))
    assert "no batches on disk with --stream" in run("bench", photos, *MODEL, ok=False).stderr


@pytest.mark.skipif(not find_spec("mmaction"), reason="needs mmaction2")
def test_videos_stream_from_worker_processes(run):
    video.trained(video.TSN, video.SMALL_TSN)
    files = [write_video(f"clips/{seed}.mp4", 20 + seed, seed=seed) for seed in range(6)]
    Path("mine.txt").write_text("".join(f"{file.name} 1\n" for file in files))
    command = ["bench", "clips", "--labels", "mine.txt", "--model", video.TSN, "--checkpoint", "epoch_3.pth"]
    command += ["--backend", "torch", "--time-budget", 0, "--cfg-options", *video.SMALL_TSN]
    run(*command, "-o", "stored")
    run(*command, "-o", "streamed", "--stream")
    assert_same_runs("streamed", "stored")
    keep_first_half(files[4])
    assert "4.mp4 cannot be read" in run(*command, "--stream", ok=False).stderr
