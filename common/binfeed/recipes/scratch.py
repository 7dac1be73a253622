"""Memory that a worker reuses from one picture to the next. Fresh pages cost as much as the resize."""

import threading

import numpy as np
from numpy.typing import NDArray

_LARGEST_KEPT_BYTES = 16 << 20


class Scratch(threading.local):
    """One buffer for each thread. A rare huge picture gets its own, which is not kept."""

    def __init__(self) -> None:
        self._kept: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        """`size` bytes, valid until this thread's next call."""
        if size > _LARGEST_KEPT_BYTES:
            return np.empty(size, np.uint8)
        if size > len(self._kept):
            self._kept = np.empty(min(2 * size, _LARGEST_KEPT_BYTES), np.uint8)
        return self._kept[:size]
