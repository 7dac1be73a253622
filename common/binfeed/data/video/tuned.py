"""The tuned path: the usual pipelines with mmaction2's bytes, in far less time and without importing it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import MISSING, BrokenSampleError, library_fault
from binfeed.core.text import printable
from binfeed.data.video.decoders import Decoder
from binfeed.data.video.tuned_plan import NotCoveredError, Size, TunedPlan, View, read_plan
from binfeed.recipes.openmmlab.video_config import VideoConfig
from binfeed.recipes.openmmlab.video_steps import Rendered, Renderer

_CHUNK_BYTES = 768 << 10  # still in the core's cache when it is checksummed and written

Planes = Sequence[NDArray[Any]]


def tuned_renderer(config: VideoConfig) -> Renderer | str:
    """Build the config's renderer, or name what the path does not cover, such as `Resize with lazy=True`."""
    try:
        return TunedRenderer(read_plan(config))
    except NotCoveredError as error:
        return printable(error)


class TunedRenderer:
    """Keeps a video's distinct frames as resized 8-bit planes, and makes the tensor a chunk at a time."""

    def __init__(self, plan: TunedPlan) -> None:
        self._plan = plan

    def render(self, info: Mapping[str, Any]) -> Rendered:
        plan = self._plan
        cv2.setNumThreads(1)  # the workers fill the cores
        try:
            decoder = plan.open(info)
            if decoder.total < 1:
                raise BrokenSampleError("unreadable", "its decoder counts no frames in it")
            indices = plan.sampler.indices(decoder.total, decoder.fps, info["start_index"])
            frames, size = self._frames(decoder, indices)
        except (BrokenSampleError, ImportError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise BrokenSampleError(MISSING, f"no such file: {error.filename}") from error
        except Exception as error:  # each decoder has errors of its own
            raise BrokenSampleError("unreadable", library_fault(error)) from error
        views = plan.crop.views(size) if plan.crop else [View(slice(None), slice(None))]
        width, height = plan.crop.size if plan.crop else size
        rows, tables = len(views) * len(frames) // plan.frames_in_row, plan.levels.tables
        time_axis = (plan.frames_in_row,) if plan.has_time_axis else ()
        shape = (rows, len(tables), *time_axis, height, width)
        return Rendered(shape, tables.dtype.name, indices, self._chunks(frames, views, (height, width)))

    def _frames(self, decoder: Decoder, indices: list[int]) -> tuple[list[Planes], Size]:
        """Decode and resize a frame for each index, and give their size. Repeats share their planes."""
        frames: list[Planes] = [()] * len(indices)
        sizes: list[Size] = []
        for places, pictures in decoder.frames(indices):
            if not sizes:
                sizes.append(decoder.size or (pictures[0].shape[1], pictures[0].shape[0]))
                for resize in self._plan.resizes:
                    sizes.append(resize.size_from(sizes[-1]))
            if self._plan.stacks_flow:
                pictures = [np.stack(pictures, axis=-1)]
            for resize, size in zip(self._plan.resizes, sizes[1:], strict=True):
                pictures = [resize.apply(picture, size) for picture in pictures]
            if any(picture.shape[1::-1] != sizes[-1] for picture in pictures):
                raise BrokenSampleError(
                    "unsuitable", "its frames differ in size, and the pipeline has no Resize"
                )
            planes = [plane for picture in pictures for plane in cv2.split(picture)]
            for place in places:
                frames[place] = planes[::-1] if self._plan.levels.swaps_red_blue else planes
        return frames, sizes[-1]

    def _chunks(
        self, frames: list[Planes], views: list[View], shape: tuple[int, int]
    ) -> Iterator[memoryview]:
        """Crop and normalise the planes into one reused buffer, yielding it each time that it is full."""
        tables = self._plan.levels.tables
        count = max(1, _CHUNK_BYTES // (shape[0] * shape[1] * tables.itemsize))
        chunk = np.empty((count, *shape), tables.dtype)
        mirror = np.empty(shape, np.uint8)
        filled = 0
        for view, (channel, plane) in itertools.product(views, self._planes_in_order(frames)):
            area = plane[view.rows, view.columns]
            cv2.LUT(cv2.flip(area, 1, mirror) if view.mirrored else area, tables[channel], chunk[filled])
            filled += 1
            if filled == count:
                yield chunk.data.cast("B")
                filled = 0
        if filled:
            yield chunk[:filled].data.cast("B")

    def _planes_in_order(self, frames: list[Planes]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the planes of one view in the tensor's order, each with its channel there."""
        for first in range(0, len(frames), self._plan.frames_in_row):
            row = frames[first : first + self._plan.frames_in_row]
            if self._plan.has_time_axis:
                yield from ((channel, frame[channel]) for channel in range(len(row[0])) for frame in row)
            else:
                yield from enumerate(itertools.chain.from_iterable(row))
