"""Checks a folder of raw frames against its entry in the list."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from binfeed.batches.format import new_checksum
from binfeed.errors import BrokenSampleError
from binfeed.execution.watch import restart_clock
from binfeed.recipes.decode import decoded_size
from binfeed.recipes.video.damage import unreadable
from binfeed.text import some_names

_JPEG_END = b"\xff\xd9"
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class FrameFolder:
    """`offset` is None unless the entry is a part of a longer video. Indices do not include it."""

    path: Path
    template: str
    is_flow: bool
    indices: range
    offset: int | None

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Self:
        first = info["start_index"]
        indices = range(first, first + info["total_frames"])
        is_flow = info["modality"] == "Flow"
        return cls(Path(info["frame_dir"]), info["filename_tmpl"], is_flow, indices, info.get("offset"))

    def require_all_frames(self) -> None:
        """Goes by the names alone."""
        try:
            present = set(os.listdir(self.path))
        except OSError as error:
            raise unreadable(self.path, error) from error

        def exists(name: str) -> bool:
            return name in present or os.path.exists(self.path / name)  # a template may lead elsewhere

        count = len(self.indices)
        # Lazily, as a count may be absurd.
        lacking = (name for index in self.indices for name in self._names([index]) if not exists(name))
        if absent := list(islice(lacking, _NAMES_SHOWN + 1)):
            shown = ", ".join(absent[:_NAMES_SHOWN]) + " and more" * (len(absent) > _NAMES_SHOWN)
            raise BrokenSampleError("missing-frames", f"listed with {count:,} frames, but lacks {shown}")
        if self.offset is None and all(map(exists, beyond := self._names([self.indices.stop]))):
            raise BrokenSampleError(
                "wrong-frame-count", f"listed with {count:,} frames, but also has {beyond[0]}"
            )

    def require_whole(self, indices: Iterable[int]) -> None:
        """OpenCV fills the rest of a cut JPEG without an error. One that ends properly is not decoded."""
        for name in self._names(sorted(set(indices))):
            if not (data := self._read(name)).endswith(_JPEG_END):
                _size(name, data)

    def decode_every_frame(self) -> bytes:
        """Returns a digest of the frames' bytes."""
        checksum = new_checksum()
        sizes: dict[tuple[int, int], str] = {}
        for name in self._names(self.indices):
            checksum.update(data := self._read(name))
            sizes.setdefault(_size(name, data), name)
        if len(sizes) > 1:
            shown = [f"{name} is {width} x {height}" for (height, width), name in sizes.items()]
            raise BrokenSampleError("damaged", f"its frames differ in size: {some_names(shown)}")
        return checksum.digest()

    def _names(self, indices: Iterable[int]) -> list[str]:
        axes = [("x",), ("y",)] if self.is_flow else [()]
        return [self.template.format(*axis, index + (self.offset or 0)) for index in indices for axis in axes]

    def _read(self, name: str) -> bytes:
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise _in_frame(name, unreadable(self.path / name, error)) from error
        restart_clock()
        return data


def _size(name: str, data: bytes) -> tuple[int, int]:
    try:
        return decoded_size(data, "ignore")
    except BrokenSampleError as error:
        raise _in_frame(name, error) from error


def _in_frame(name: str, error: BrokenSampleError) -> BrokenSampleError:
    return BrokenSampleError(error.kind, f"{name}: {error.reason}")
