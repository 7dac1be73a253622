"""What every path from a video to its tensor hands on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = bytes | bytearray | memoryview | NDArray[np.generic]
"""C-contiguous bytes."""


@dataclass(frozen=True)
class Rendered:
    """One video's tensor, as the model receives it. The first axis of `shape` counts its views.

    `dtype` is float32, unless the pipeline never normalises. `frame_indices` are the sampler's.
    `chunks` are the tensor's bytes in order, and each may be overwritten by the next.
    """

    shape: tuple[int, ...]
    dtype: str
    frame_indices: list[int]
    chunks: Iterable[Buffer]


class Renderer(Protocol):
    def render(self, info: Mapping[str, Any]) -> Rendered:
        """Raises `BrokenSampleError`, and does so before any chunk."""
        ...
