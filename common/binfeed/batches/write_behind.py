"""Sends a large set's files to the disk as they are finished, and gives their memory back.

Left alone, the kernel takes fresh pages for every byte and evicts the dataset to find them. Reusing the same
pages costs a fraction of that time, above all in a virtual machine.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FROM_SET_BYTES = 1 << 30
"""A smaller set stays in memory, where the next command will want it."""

_LAG_BYTES = 128 << 20


@contextmanager
def write_behind(set_bytes: int, file_bytes: int) -> Iterator[Callable[[Path], None]]:
    """Yield a function to call with each finished file. It never waits, however slow the disk is."""
    if set_bytes < FROM_SET_BYTES or not hasattr(os, "posix_fadvise"):
        yield lambda _path: None
        return
    finished: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
    ended = threading.Event()

    def serve() -> None:
        on_their_way: deque[Path] = deque()
        while (path := finished.get()) and not ended.is_set():
            release(path)
            on_their_way.append(path)
            if (len(on_their_way) - 1) * file_bytes > _LAG_BYTES:
                release(on_their_way.popleft())

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield finished.put
    finally:
        ended.set()
        finished.put(None)


def release(path: Path) -> None:
    """Starts writing the pages that are not on the disk yet, and frees those that are. Not on macOS."""
    with suppress(OSError, AttributeError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
