import os
import queue
from collections import Counter
from pathlib import Path

from binfeed.batches.batch_file import FROM_SET_BYTES, write_behind


def test_a_file_is_sent_to_the_disk_and_freed_once_later_ones_have_followed(monkeypatch):
    advised = queue.SimpleQueue()
    advise = os.posix_fadvise

    def watched(descriptor, *rest):
        advise(descriptor, *rest)
        advised.put(os.read(descriptor, 1))

    monkeypatch.setattr(os, "posix_fadvise", watched)
    with write_behind(FROM_SET_BYTES, FROM_SET_BYTES) as release:
        release(Path("deleted meanwhile"))
        for name in "abc":
            Path(name).write_text(name)
            release(Path(name))
        # The first advice starts a file on its way to the disk, and the second frees its pages.
        assert Counter(advised.get(timeout=30) for _ in range(5)) == {b"a": 2, b"b": 2, b"c": 1}
