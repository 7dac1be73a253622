import os
import queue
from collections import Counter
from pathlib import Path

import pytest

from binfeed.batches.batch_file import FROM_SET_BYTES, write_behind


@pytest.fixture
def advised(monkeypatch):
    """The first byte of each file that is dropped from the cache."""
    advised = queue.SimpleQueue()
    advise = os.posix_fadvise

    def watched(descriptor, *rest):
        advise(descriptor, *rest)
        advised.put(os.read(descriptor, 1))

    monkeypatch.setattr(os, "posix_fadvise", watched)
    return advised


def test_a_large_file_is_sent_to_the_disk_while_it_grows(advised):
    Path("partial").mkdir()
    Path("partial/0.part").write_text("g")
    with write_behind(FROM_SET_BYTES, FROM_SET_BYTES, Path("partial")):
        assert [advised.get(timeout=30) for _ in range(2)] == [b"g", b"g"]


def test_a_file_is_sent_to_the_disk_and_freed_once_later_ones_have_followed(advised):
    with write_behind(FROM_SET_BYTES, FROM_SET_BYTES, Path("partial")) as release:
        release(Path("deleted meanwhile"))
        for name in "abc":
            Path(name).write_text(name)
            release(Path(name))
        # The first advice starts a file on its way to the disk, and the second frees its pages.
        assert Counter(advised.get(timeout=30) for _ in range(5)) == {b"a": 2, b"b": 2, b"c": 1}


def test_a_small_sets_files_are_sent_to_the_disk_and_not_freed(advised):
    with write_behind(FROM_SET_BYTES - 1, FROM_SET_BYTES // 3, Path("partial")) as release:
        for name in "abc":
            Path(name).write_text(name)
            release(Path(name))
        assert [advised.get(timeout=30) for _ in range(3)] == [b"a", b"b", b"c"]
