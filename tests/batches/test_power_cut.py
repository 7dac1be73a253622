"""The order in which a set reaches the disk."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from binfeed.batches.share import Shard, ShareWritten
from binfeed.core.errors import BinfeedError
from tests.support.sets import Samples, write

OUT = Path("set")
BATCHES = [OUT / f"test_{number}.bin" for number in range(3)]
MANIFEST = OUT / ".binfeed/manifest.json"


@pytest.fixture
def calls(monkeypatch):
    """Each sync by its file's inode, and each rename by its new path."""
    calls = []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), calls.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), calls.append(Path(new))))
    return calls


def inode(path):
    return path.stat().st_ino


def killed_after_two_files():
    class Killed(Samples):
        def fill(self, record, row):
            if len(self.filled) == 8:
                raise KeyboardInterrupt
            super().fill(record, row)

    with pytest.raises(KeyboardInterrupt):
        write(OUT, 10, Killed(), workers=1)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("shards", [[None], [Shard(0, 2), Shard(1, 2)]])
def test_batches_and_their_names_are_on_the_disk_before_the_manifest(calls, shards, resumed):
    if resumed:
        killed_after_two_files()
        calls.clear()  # so that no inode of a deleted draft is taken for a batch's
    for shard in shards:
        with suppress(ShareWritten):
            write(OUT, shard=shard)
    finished = calls.index(MANIFEST)
    last_named = max(calls.index(path) for path in BATCHES if path in calls)
    assert {*map(inode, [*BATCHES, MANIFEST, OUT.parent])} <= {*calls[:finished]}
    assert inode(OUT) in calls[last_named:finished]
    assert inode(MANIFEST.parent) in calls[finished:]


def test_a_repaired_file_is_on_the_disk_before_it_has_its_name(calls):
    write(OUT)
    BATCHES[1].unlink()
    calls.clear()
    write(OUT)
    named = calls.index(BATCHES[1])
    assert inode(BATCHES[1]) in calls[:named]
    assert inode(OUT) in calls[named:]


def test_a_batch_that_the_disk_refuses_leaves_the_set_unfinished(monkeypatch):
    def failing(file, fsync=os.fsync):
        if BATCHES[2].exists() and os.fstat(file).st_ino == inode(BATCHES[2]):
            raise OSError(5, "Input/output error")
        fsync(file)

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(BinfeedError, match=r"Cannot write set/test_2\.bin: Input/output error"):
        write(OUT)
    assert not MANIFEST.exists()
