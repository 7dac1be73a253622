"""rebatch, against what preprocessing at the new size gives."""

import json
import shutil
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binfeed import open_batches
from binfeed.batches.existing import locked_for_writing
from tests.support.images import class_folders
from tests.support.sets import Samples, snapshot, write, write_arrays

TAILS = st.sampled_from(["pad", "short", "drop"])


def files(folder):
    """All but the plan, which also tells whether the samples were screened."""
    return {name: data for name, data in snapshot(Path(folder)).items() if name != ".binfeed/plan.json"}


@pytest.fixture
def rebatch(run):
    def call(size, *words, source="old", out="new", ok=True):
        return run("rebatch", source, "-o", out, "--batch-size", size, *words, ok=ok)

    return call


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 9), TAILS, TAILS)
def test_any_sizes_and_tails(rebatch, old_size, size, old_tail, tail):
    for folder in ("old", "new", "direct"):
        shutil.rmtree(folder, ignore_errors=True)
    choices = {"producer": Samples(broken={"c1/4.jpg"}), "on_error": "skip", "exclude": {"c2/2.jpg"}}
    old = write(Path("old"), 19, batch_size=old_size, tail=old_tail, **choices).batch_set
    direct = write(Path("direct"), 19, batch_size=size, tail=tail, **choices).batch_set
    result = rebatch(size, "--tail", tail)
    if direct.sample_count <= old.sample_count:
        assert (files("new"), result.stderr) == (files("direct"), "")
    else:
        new = open_batches("new")
        assert "cannot bring any back" in result.stderr
        assert new.sources == old.sources[: new.sample_count]
        assert new.sample_count + len(new.skipped) == 19


def test_a_volo_subset_and_its_label_file_and_a_later_preprocess(run, rebatch):
    class_folders(Path("val"), {"n01440764": 4, "n02102040": 4})
    volo = ["preprocess-volo", "--src", "val", "--limit", 6]
    run(*volo, "--des", "old", "--batchsize", 2)
    run(*volo, "--des", "direct", "--batchsize", 3, "--label-file", "direct.txt")
    assert "Labels: volo_val_bs3.txt" in rebatch(3).stdout
    assert snapshot(Path("new")) == snapshot(Path("direct"))
    assert Path("volo_val_bs3.txt").read_bytes() == Path("direct.txt").read_bytes()
    assert "up to date" in run(*volo, "--des", "new", "--batchsize", 3).stdout

    assert (
        "lies inside old"
        in run("rebatch", "old", "-o", "b", "--batch-size", 3, "--label-file", "old/l", ok=False).stderr
    )

    run(*volo, "--des", "old", "--batchsize", 4, "--overwrite")
    rebatch(3, "--overwrite")
    assert "lost to --tail drop" in run(*volo, "--des", "new", "--batchsize", 3, ok=False).stderr


@pytest.mark.skipif(not find_spec("mmaction"), reason="mmaction2 has no wheels for this machine")
def test_a_video_subset_keeps_its_naming_and_frame_indices(run, rebatch):
    run("sample-videos", "-o", "clips")
    video = ["preprocess-video", "--config", "clips/tsn.py", "--data-root", "clips", "--limit", 3]
    video += ["--ann-file", "clips/list.txt"]
    run(*video, "--bts", 1, "-o", "old")
    for naming in ([], ["--naming", "index"]):
        run(*video, "--bts", 2, "-o", "direct", "--overwrite", *naming)
        assert "3 videos" in rebatch(2, "--overwrite", *naming).stdout
        assert snapshot(Path("new")) == snapshot(Path("direct"))
    assert "frame_indices" in Path("new/.binfeed/samples.jsonl").read_text()


@pytest.mark.parametrize("size", [1, 3, 8])
@pytest.mark.parametrize(("name", "byte"), [("test_1.bin", 0), ("test_2.bin", -1)])
def test_damage_stops_the_copy_and_a_repair_resumes_it(rebatch, size, name, byte):
    write(Path("old"))
    path = Path("old", name)
    sound, damaged = path.read_bytes(), bytearray(path.read_bytes())
    damaged[byte] ^= 1
    path.write_bytes(damaged)
    assert f"{name} is damaged" in rebatch(size, "--workers", 1, ok=False).stderr
    path.write_bytes(sound)
    assert "Resuming" in rebatch(size).stderr
    write(Path("direct"), batch_size=size)
    assert files("new") == files("direct")


def test_a_copy_with_only_what_readers_need(rebatch):
    direct = write(Path("direct"), batch_size=3, exclude={"c0/0.jpg"}).batch_set
    write(Path("old"), exclude={"c0/0.jpg"})
    for name in ("plan.json", "sources.jsonl", "lock"):
        Path("old/.binfeed", name).unlink()
    rebatch(3)
    assert (open_batches("new").identity, open_batches("new").skipped) == (direct.identity, direct.skipped)
    assert "up to date" in rebatch(3).stdout


def test_a_large_sample_is_never_held_whole(rebatch):
    data = np.random.default_rng(0).integers(0, 256, (2, 8_000_001), np.uint8)
    write_arrays(Path("old"), data, batch_size=2)
    rebatch(2, out="warm")
    tracemalloc.start()
    rebatch(1, "--workers", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
    assert Path("new/test_1.bin").read_bytes() == data[1].tobytes()


def test_refusals_change_nothing(run, rebatch):
    write(Path("old"))
    before = snapshot(Path("old"))
    Path("link").symlink_to("old")
    for out in ("old", "link", "old/inner"):
        assert "outside it" in rebatch(2, "--overwrite", out=out, ok=False).stderr
    assert "is for video" in rebatch(2, "--naming", "labels", ok=False).stderr
    assert "does not exist" in rebatch(2, source="absent", ok=False).stderr
    with locked_for_writing(Path("old")):
        assert "Another run is writing" in rebatch(2, ok=False).stderr
    run(
        "preprocess-images",
        class_folders(Path("d"), {"a": 1}),
        "-o",
        "ck",
        "--recipe",
        "volo",
        "--format",
        "ck",
    )
    assert "CK's layout" in rebatch(2, source="ck", ok=False).stderr
    assert snapshot(Path("old")) == before
    assert not Path("new").exists()
    rebatch(2)
    assert "was 2, now 5" in rebatch(5, ok=False).stderr
    assert json.loads(Path("new/.binfeed/manifest.json").read_text())["batch_size"] == 2
