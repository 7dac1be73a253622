"""--shard, with real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from binfeed import open_batches
from binfeed.batches import resume
from binfeed.batches.share import Shard, ShareWritten
from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError
from tests.support.cluster import lines, wait_until
from tests.support.images import class_folders
from tests.support.sets import Samples, records, snapshot, write

OUT, PLAIN = Path("set"), Path("plain")
EARLY = 7


def assert_same_as_plain():
    found = snapshot(OUT)
    assert found.pop(".binfeed/shares.lock") == b""
    assert found == snapshot(PLAIN)


def early(number, total, *given, **choices):
    with pytest.raises(ShareWritten) as caught:
        write(OUT, *given or (40,), shard=Shard(number, total), **choices)
    return caught.value


_SHARD = """
import sys
from pathlib import Path
from binfeed.batches.share import Shard, ShareWritten
from tests.support.cluster import Gated
from tests.support.sets import write

try:
    write(Path("set"), 40, Gated(sys.argv[3:]), shard=Shard(*map(int, sys.argv[1:3])), workers=1)
except ShareWritten:
    sys.exit(7)
"""


@pytest.fixture
def start():
    """Starts a shard that waits at the rows `at` for the file `go`."""
    started = []

    def shard(number, total, *at):
        words = [str(number), str(total), *(records(40)[row].source for row in at)]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        started.append(subprocess.Popen([sys.executable, "-c", _SHARD, *words], env=environment))
        return started[-1]

    yield shard
    for process in started:
        process.kill()
        process.wait()


def test_shares_cover_every_file_once():
    for files in range(1, 12):
        for total in range(1, 15):
            assert [index for each in range(total) for index in Shard(each, total).share(files)] == [
                *range(files)
            ]


def test_shards_that_start_and_end_at_once_make_the_plain_set(start):
    shards = [start(number, 5, 8 * number + 7) for number in range(5)]
    wait_until(lambda: len(lines("waiting")) == 5)
    Path("go").touch()
    assert sorted(shard.wait() for shard in shards) == [0, *[EARLY] * 4]
    write(PLAIN, 40)
    assert_same_as_plain()
    assert write(OUT, 40, shard=Shard(2, 5)).files_written == 0


def test_a_shard_holds_only_its_share_and_resumes_after_a_kill(start):
    first = start(0, 2, 9)
    wait_until(lambda: lines("waiting") and lines(next(OUT.glob(".binfeed/receipts-*"), "none"))[1:])
    for rival in (Shard(0, 2), Shard(1, 3), None):
        with pytest.raises(BinfeedError, match="Another run is writing"):
            write(OUT, 40, shard=rival)
    report = early(1, 2)
    assert (report.files_written, report.files_left, report.waiting_for) == (5, 5, [0])
    assert len(list(OUT.rglob("*.part"))) == 1, "the other shard's file in progress was deleted"
    first.kill()
    first.wait()
    assert write(OUT, 40, shard=Shard(0, 2)).files_written == 3
    write(PLAIN, 40)
    assert_same_as_plain()


def test_the_last_shard_reads_no_other_s_files_but_misses_none(monkeypatch):
    early(0, 3), early(1, 3)
    (OUT / "test_0.bin").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(resume, "content_fault", pytest.fail)
        assert early(2, 3).waiting_for == [0]
    assert write(OUT, 40, shard=Shard(0, 3)).files_written == 1


def test_a_plain_run_or_other_shards_finish_what_shards_left():
    early(1, 2)
    assert early(2, 3).files_written == 0
    assert early(0, 50).waiting_for == [4, 9, 14, 19, 24]
    assert write(OUT, 40).files_written == 5
    write(PLAIN, 40)
    assert_same_as_plain()
    (OUT / "test_9.bin").unlink()
    assert early(0, 2).waiting_for == [1]
    write(OUT, 40, shard=Shard(1, 2))
    assert_same_as_plain()


@pytest.mark.parametrize(
    ("count", "choices", "change"),
    [
        (41, {}, "c1/40.jpg  is new"),
        (40, {"versions": {"pillow": "1"}}, 'versions pillow  was null, now "1"'),
    ],
)
def test_a_shard_with_other_inputs_is_refused(count, choices, change):
    early(0, 2)
    before = snapshot(OUT)
    with pytest.raises(BinfeedError, match=change) as caught:
        write(OUT, count, shard=Shard(1, 2), **choices)
    assert "--overwrite" not in str(caught.value)
    assert snapshot(OUT) == before


def test_after_a_broken_sample_the_shards_start_again_with_exclude(start):
    broken = Samples(broken={"c0/3.jpg"})
    with pytest.raises(BinfeedError, match=r"(?s)1 of 20 images for shard 0/2.*--exclude"):
        write(OUT, 40, broken, shard=Shard(0, 2))
    other = start(1, 2, 39)
    wait_until(lambda: lines("waiting"))
    with pytest.raises(BinfeedError, match="made from something else"):
        write(OUT, 40, broken, shard=Shard(0, 2), exclude=broken.broken)
    Path("go").touch()
    assert other.wait() == EARLY
    early(0, 2, 40, broken, exclude=broken.broken)
    write(OUT, 40, broken, shard=Shard(1, 2), exclude=broken.broken)
    write(PLAIN, 40, exclude=broken.broken)
    assert_same_as_plain()


def test_the_space_is_counted_for_what_no_shard_has_written(monkeypatch):
    shape = {"sample_shape": (25_000,)}  # ten files of 400 kB
    real = os.statvfs(".")

    def leave_free(count):
        monkeypatch.setattr(
            os, "statvfs", lambda _: os.statvfs_result((*real[:4], count // real.f_frsize, *real[5:]))
        )

    leave_free(3_000_000)
    with pytest.raises(BinfeedError, match=r"Not enough space.*needs 4\.\d MB"):
        write(OUT, 40, shard=Shard(0, 2), **shape)
    leave_free(4_200_000)
    early(0, 2, **shape)
    leave_free(2_200_000)
    assert write(OUT, 40, shard=Shard(1, 2), **shape).files_written == 5


@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        (["0/2", "--on-error", "skip"], "--exclude"),
        (["0/2", "--overwrite"], "Remove the old set"),
        (["2/2"], "from 0 to N-1"),
        (["/8"], "from 0 to N-1"),
    ],
)
def test_what_cannot_be_sharded_is_wrong_usage(run, words, way_out):
    result = run("preprocess-volo", "-o", OUT, "--shard", *words, ok=False)
    assert (result.exit_code, way_out in result.stderr, OUT.exists()) == (2, True, False)


def test_the_shard_that_finishes_writes_volo_s_labels(run):
    class_folders(Path("photos"), {"cat": 5, "dog": 5})
    words = ["preprocess-volo", "--src", "photos", "--batchsize", 2]
    assert run(*words, "-o", OUT, "--shard", "1/5").stdout == (
        "Shard 1/5 is done: 1 of 5 files in set.\n"
        "The set is unfinished: 4 files to come from shards 0,2-4. The last to end finishes it.\n"
    )
    for number in (0, 4, 2):
        run(*words, "-o", OUT, "--shard", f"{number}/5")
    assert not Path("volo_val_bs2.txt").exists()
    assert "Labels: volo_val_bs2.txt" in run(*words, "-o", OUT, "--shard", "3/5").stdout
    run(*words, "-o", PLAIN, "--label-file", "plain.txt")
    assert lines("volo_val_bs2.txt") == lines("plain.txt")
    assert_same_as_plain()


def test_the_shard_that_finishes_writes_ck_s_lists(run):
    class_folders(Path("photos"), {"cat": 2, "dog": 2})
    words = ["preprocess-images", "photos", "--recipe", "ck-mobilenet", "--format", "ck"]
    run(*words, "-o", OUT, "--shard", "1/2")
    assert not list(OUT.glob("*.txt"))
    run(*words, "-o", OUT, "--shard", "0/2")
    run(*words, "-o", PLAIN)
    assert_same_as_plain()


def test_the_finished_set_has_what_the_shards_accepted_and_left_out():
    caveats = (Caveat("missing-shards", "One archive is absent."),)
    early(1, 2, 42, caveats=caveats, tail="drop")
    write(OUT, 42, shard=Shard(0, 2), caveats=caveats, tail="drop")
    assert (open_batches(OUT).caveats, len(open_batches(OUT).skipped)) == (caveats, 2)
