"""What the tasks with a value for each pixel share: an output's planes, and scoring them as they come."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.doubts import left_out
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.sample import Geometry, Sample, TargetFile
from binfeed.core.sections import Captioned
from binfeed.core.target_files import draw_target
from binfeed.core.text import printable
from binfeed.verdict.tasks.task import Scorer, Scoring, Stats

DRAWN_SIDE = 224

_WHOLE = 0.995  # of a picture: the rest is rounding

Size = tuple[int, int]


def is_map(sample_output: NDArray[Any]) -> bool:
    long_axes = sample_output.squeeze().ndim
    return long_axes == 2 or long_axes == sample_output.ndim == 3


def planes_of(sample_output: NDArray[Any], size: Size, channels_last: bool) -> NDArray[Any]:
    """Give a map as [channels, height, width].

    Its channels lie as the input's do, unless only the other way gives it the shape of a tensor of `size`.
    """
    first = np.asarray(sample_output).squeeze()
    if first.ndim == 2:
        return first[None]
    last = np.moveaxis(first, -1, 0)
    usual, other = (last, first) if channels_last else (first, last)
    fits = [abs(each.shape[1] * size[1] - each.shape[2] * size[0]) <= max(size) for each in (usual, other)]
    return other if fits == [False, True] else usual


def picture_area(geometry: Geometry | None, size: Size, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Give the rows and columns of a map of `shape` that are no padding. It covers a tensor of `size`."""
    if geometry is None or not all(size):
        return slice(0, shape[0]), slice(0, shape[1])
    spans = (geometry.top, geometry.box_height), (geometry.left, geometry.box_width)
    rows, columns = (
        slice(
            max(0, int(round(start * cells / side, 2))),
            min(cells, int(np.ceil(round((start + length) * cells / side, 2)))),
        )
        for (start, length), side, cells in zip(spans, size, shape, strict=True)
    )
    return rows, columns


class MapScorer(Scorer, ABC):
    """Holds each sample's output against its target's file as it comes, so that the run keeps the stats."""

    target_type: ClassVar[type] = TargetFile

    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        self.size = scoring.batch_set.picture_size
        self._rows: list[Mapping[str, Any]] = []
        self._seen: list[float] = []

    def planes(self, sample_output: NDArray[Any]) -> NDArray[Any]:
        return planes_of(sample_output, self.size, self.scoring.batch_set.layout == "nhwc")

    @abstractmethod
    def measure(self, planes: NDArray[Any], target: Any, geometry: Geometry) -> Mapping[str, Any]:
        """Give one sample's stats."""

    def to_store(self, rows: NDArray[Any], first: int) -> NDArray[Any]:
        batch_set = self.scoring.batch_set
        for row, output in enumerate(rows if self.is_labelled and not self.scoring.untrained else (), first):
            if (geometry := batch_set.geometry_at(row)) is None:
                raise BinfeedError(
                    f"{batch_set.path} does not say where its pictures lie in the tensors, so nothing can be "
                    "held against its labels. Copy its .binfeed folder whole, with geometry.jsonl."
                )
            try:
                self._rows.append(self.measure(self.planes(output), batch_set.targets[row], geometry))
            except BrokenSampleError as error:
                raise BinfeedError(
                    f"{batch_set.sources[row]} cannot be scored: {error.reason}. Check {batch_set.path} with "
                    "verify-dataset."
                ) from error
            down, across = picture_area(geometry, self.size, self.size)
            area = (down.stop - down.start) * (across.stop - across.start)
            self._seen.append(min(1, area / (geometry.box_height * geometry.box_width)))
        return rows

    def pass_stats(self) -> Stats | None:
        rows, self._rows = self._rows, []
        return {name: self.stacked([row[name] for row in rows]) for name in rows[0]} if rows else None

    def stacked(self, values: list[Any]) -> NDArray[Any]:
        return np.array(values)

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        if self._seen and (seen := np.mean(self._seen)) < _WHOLE:
            self.caveats.append(
                left_out(
                    f"The recipe crops {1 - seen:.0%} of the labels' pixels away, and those do not count."
                )
            )


def strip(
    picture: NDArray[np.uint8], sample: Sample, frames: Mapping[str, NDArray[np.uint8]], headline: str
) -> Captioned:
    """Set a tensor's picture and its target beside some RGB `frames`, which cover the tensor too."""
    height, width = picture.shape[:2]
    shown = {"input": picture}
    if isinstance(sample.target, TargetFile) and sample.geometry:
        shown["truth"] = draw_target(sample.target, sample.geometry, (height, width))
    shown |= frames
    down, across = picture_area(sample.geometry, (height, width), (height, width))
    sides = across.stop - across.start, down.stop - down.start
    wide, high = (max(1, round(side * DRAWN_SIDE / max(sides))) for side in sides)
    small = [
        Image.fromarray(each[picture_area(sample.geometry, (height, width), each.shape[:2])]).resize(
            (wide, high), Image.Resampling.BOX
        )
        for each in shown.values()
    ]
    return Captioned(np.array(small, np.uint8), [headline, printable(sample.source), ", ".join(shown)])
