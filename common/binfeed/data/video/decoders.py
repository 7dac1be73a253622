"""The tuned path's decoders. They give the frames that mmaction2's do, but each distinct frame only once."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from binfeed.core.errors import BrokenSampleError
from binfeed.core.text import printable
from binfeed.recipes.openmmlab.seeking import seeks_exactly, steady_last_frames

Frames = Iterator[tuple[list[int], list[NDArray[Any]]]]
"""Each distinct frame's positions in the sampler's list, and its uint8 pictures: RGB, or flow's x and y."""


class Decoder(ABC):
    """An open video. `total` counts its frames as mmaction2 would."""

    total: int
    fps: float | None = None
    size: tuple[int, int] | None = None
    """What mmaction2 takes for the size of every frame, where that is not the size of the first yielded."""

    @abstractmethod
    def frames(self, indices: list[int]) -> Frames: ...


class Decord(Decoder):
    """DecordInit and DecordDecode. It reads in one pass where that is known to give the same frames."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        import decord

        self._path = info["filename"]
        with open(self._path, "rb") as file:
            self._reader = decord.VideoReader(file, num_threads=1)
        self.total, self.fps = len(self._reader), self._reader.get_avg_fps()

    def frames(self, indices: list[int]) -> Frames:
        places = _positions_by_index(indices)
        order = list(places)
        if order != sorted(order) and seeks_exactly(self._path, self.total):
            order.sort()
        steady = steady_last_frames(self._path, self._reader, order)
        has_all = len(steady) == len(order)
        for index in order:
            # Otherwise every request is made, since it may change what a later one gives.
            frame = steady.pop(index) if has_all else steady.pop(index, self._request(index))
            if frame.shape[2] != 3:  # It takes the padding of some narrow frames for more channels.
                raise BrokenSampleError("unreadable", f"decord fails on frames {frame.shape[1]} pixels wide")
            yield places[index], [frame]

    def _request(self, index: int) -> NDArray[Any]:
        try:
            frame: NDArray[Any] = self._reader[index].asnumpy()
        except StopIteration:
            raise BrokenSampleError("unreadable", f"decord finds no frame {index}") from None
        return frame


def decord_1x(info: Mapping[str, Any]) -> Decord:
    """Open a video as 1.x's DecordInit does, which adds .mp4 to a name without an extension."""
    name = info["filename"]
    return Decord({"filename": name if os.path.splitext(name)[1] else f"{name}.mp4"})


class PyAV(Decoder):
    """PyAVInit and PyAVDecode, which decode from the start of the video."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._content = Path(info["filename"]).read_bytes()
        with self._open() as container:
            self.total = container.streams.video[0].frames

    def _open(self) -> Any:
        return av.open(io.BytesIO(self._content))

    def frames(self, indices: list[int]) -> Frames:
        pending = _positions_by_index(indices)
        while pending:
            count = 0
            with self._open() as container:
                container.streams.video[0].codec_context.thread_count = 1
                for frame in container.decode(video=0):
                    self.size = self.size or (frame.width, frame.height)
                    if places := pending.pop(count, None):
                        yield places, [frame.to_rgb().to_ndarray()]
                    if not pending:
                        return
                    count += 1
            if not count:
                raise BrokenSampleError("unreadable", "PyAV finds no frame in it")
            # With fewer frames than the header claims, as behind an edit list, mmaction2 starts over.
            beyond, pending = pending, {}
            for index, places in beyond.items():
                pending.setdefault(index % count, []).extend(places)


class OpenCV(Decoder):
    """OpenCVInit and OpenCVDecode.

    OpenCV seeks by time and can miss, so every request is made, and frames are told apart by content.
    """

    def __init__(self, info: Mapping[str, Any]) -> None:
        import mmcv

        self._reader = mmcv.VideoReader(info["filename"])
        self.total = len(self._reader)

    def frames(self, indices: list[int]) -> Frames:
        distinct: dict[bytes, tuple[list[int], NDArray[Any]]] = {}
        for place, index in enumerate(indices):
            while (frame := self._reader[index]) is None:
                index -= 1
            distinct.setdefault(xxhash.xxh3_128_digest(frame), ([], frame))[0].append(place)
        while distinct:
            places, frame = distinct.pop(next(iter(distinct)))
            yield places, [cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)]


class RawFrames(Decoder):
    """RawFrameDecode, for a folder of images."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._info = info
        self.total = info["total_frames"]

    def frames(self, indices: list[int]) -> Frames:
        template, offset = self._info["filename_tmpl"], self._info.get("offset", 0)
        for index, places in _positions_by_index(indices).items():
            if self._info["modality"] == "Flow":
                names = [template.format(axis, index + offset) for axis in "xy"]
                yield places, [self._picture(name, cv2.IMREAD_GRAYSCALE) for name in names]
            else:
                picture = self._picture(template.format(index + offset), cv2.IMREAD_COLOR)
                yield places, [cv2.cvtColor(picture, cv2.COLOR_BGR2RGB, picture)]

    def _picture(self, name: str, mode: int) -> NDArray[Any]:
        content = np.frombuffer(Path(self._info["frame_dir"], name).read_bytes(), np.uint8)
        picture: NDArray[Any] | None = cv2.imdecode(content, mode) if content.size else None
        if picture is None:
            raise BrokenSampleError("unreadable", f"its frame {printable(name)} is not an image")
        return picture


def _positions_by_index(indices: list[int]) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, index in enumerate(indices):
        places.setdefault(index, []).append(place)
    return places
