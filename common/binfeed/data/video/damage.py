"""Finds damage in a video file, or a folder of frames, that decoders pass over in silence.

They read half an AVI without an error, so each file's packets are first held against its container.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Self

import av
import av.logging

from binfeed.batches.format import Record, new_checksum
from binfeed.core.errors import BrokenSampleError
from binfeed.core.execution.sample_timeout import restart_clock
from binfeed.core.text import some_names
from binfeed.data.images import jpeg
from binfeed.data.images.decode import decoded_size
from binfeed.data.images.file import require_regular, require_unchanged, truncated, unreadable
from binfeed.data.sources.source import Notice
from binfeed.recipes.openmmlab.seeking import seeking_hazard

_STREAMED = 0xFFFFFFFF  # written to a pipe, so never filled in
# Other names are not trusted, as some cameras append data of their own.
_MP4_BOXES = set(b"ftyp moov mdat moof mfra free skip wide uuid sidx styp".split())
_HEADER_BYTES = 16
_BLOCK_BYTES = 1 << 20
_MATROSKA = "matroska,webm"
# FFmpeg opens pictures and text too.
_NOT_VIDEO = ("_pipe", "image2", "tty")
# No packet of these begins with so many zeros, but a lost disk block or an unfinished download does.
_COMPRESSED = {"h264", "hevc", "mpeg4", "vp8", "vp9", "av1", "libdav1d", "mjpeg"}
_ZEROS = bytes(16)
# Intact files claim a little more than they hold: empty frames in an AVI, a long last frame in a WebM.
_SPARE_FRAMES = 3
_SPARE_SHARE = 0.1
_NAMES_SHOWN = 3


def unchanged_video(info: Mapping[str, Any], record: Record) -> Path:
    """Give the path of a record's video, which must still be the file that was listed."""
    path = Path(info["filename"])
    try:
        require_unchanged(path.stat(), record)
    except OSError as error:
        raise unreadable(path, error) from error
    return path


def require_intact_video(path: Path) -> bytes:
    """Check a video's packets against what its container claims, and give a digest of the file's bytes.

    It decodes nothing. Raises BrokenSampleError.
    """
    digest = _read_through(path)
    with _opened(path) as (container, stream, errors):
        # Unlike `stream.frames`, the index allows for an edit list and for an AVI's empty frames.
        indexed = len(stream.index_entries)
        count, ends = _demux(container, stream)
        for _, library, message in errors:
            if library == _MATROSKA:  # it skips what it cannot parse, and only logs that
                raise truncated(path.stat().st_size) if "prematurely" in message else _damaged(message)
        if not count:
            raise BrokenSampleError("no-video", "its video stream has no frames")
        if count < indexed:
            raise BrokenSampleError(
                "missing-frames", f"holds {count:,} of the {indexed:,} frames in its index"
            )
        _require_claimed_length(container, stream, count, ends)
    return digest


def decode_every_frame(path: Path) -> list[Notice]:
    """Decode a whole video, to find damage inside its pictures. Returns what is legal but unexpected."""
    notices: list[Notice] = []
    with _opened(path) as (container, stream, _):
        stream.codec_context.thread_count = 1  # there is a worker on each core
        shown = hidden = 0
        for packet in container.demux(stream):
            hidden += packet.is_discard
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise _damaged(f"frame {shown:,} does not decode cleanly")
                if not shown:
                    notices += _frame_notices(frame)
                shown += 1
                restart_clock()  # a pipeline decodes only a few frames of a long video
    if not shown:
        raise _damaged("no frame can be decoded")
    if hidden:
        reason = f"an edit list hides {hidden:,} of its frames, and decord repeats others in their place"
        notices.append(Notice("edit-list", reason))
    if hazard := seeking_hazard(str(path)):
        reason = f"{hazard}: decord may return wrong frames. Encode it again, as H.264 in an MP4"
        notices.append(Notice("inexact-seeking", reason))
    return notices


@dataclass(frozen=True)
class FrameFolder:
    """A video stored as a folder of numbered images, as RawframeDataset lists it.

    `offset` is None unless the entry is a part of a longer video. Indices do not include it.
    """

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
        """Check, by file names alone, that the folder has exactly the frames that its list claims."""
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
            shown = ", ".join(absent[:_NAMES_SHOWN]) + (" and more" if len(absent) > _NAMES_SHOWN else "")
            raise BrokenSampleError("missing-frames", f"listed with {count:,} frames, but lacks {shown}")
        if self.offset is None and all(map(exists, beyond := self._names([self.indices.stop]))):
            raise BrokenSampleError(
                "wrong-frame-count", f"listed with {count:,} frames, but also has {beyond[0]}"
            )

    def require_whole(self, indices: Iterable[int]) -> None:
        """Refuse a truncated frame among `indices`, which OpenCV would fill in without an error.

        A JPEG that ends properly is not decoded.
        """
        for name in self._names(sorted(set(indices))):
            if not (data := self._read(name)).endswith(jpeg.END):
                _frame_size(name, data)

    def decode_every_frame(self) -> bytes:
        """Check that all frames decode and are of one size, and give a digest of their bytes."""
        checksum = new_checksum()
        sizes: dict[tuple[int, int], str] = {}
        for name in self._names(self.indices):
            checksum.update(data := self._read(name))
            sizes.setdefault(_frame_size(name, data), name)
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


def _frame_size(name: str, data: bytes) -> tuple[int, int]:
    try:
        return decoded_size(data, "ignore")
    except BrokenSampleError as error:
        raise _in_frame(name, error) from error


def _in_frame(name: str, error: BrokenSampleError) -> BrokenSampleError:
    return BrokenSampleError(error.kind, f"{name}: {error.reason}")


def _frame_notices(frame: Any) -> Iterator[Notice]:
    if degrees := getattr(frame, "rotation", 0) % 360:
        yield Notice("rotation", f"rotated by {degrees} degrees: decord and OpenCV turn it, PyAV does not")
    if (bits := frame.format.components[0].bits) > 8:
        yield Notice("high-bit-depth", f"{bits}-bit: decord and PyAV give different pixels")


def _read_through(path: Path) -> bytes:
    """Read the whole file for its digest, and refuse one that is shorter than its headers declare.

    This also brings the file into memory, so that a slow disk does not count as a hang later.
    """
    checksum = new_checksum()
    try:
        require_regular(path.stat())
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
                restart_clock()
            size = file.tell()
            declared = _declared_size(file, size)
    except OSError as error:
        raise unreadable(path, error) from error
    if not size:
        raise BrokenSampleError("truncated", "empty")
    if declared > size:
        raise BrokenSampleError("truncated", f"truncated after {size:,} of at least {declared:,} bytes")
    return checksum.digest()


def _declared_size(file: BinaryIO, size: int) -> int:
    """Find where the last MP4 box or RIFF chunk that begins within `size` bytes ends. 0 for other formats."""
    end = 0
    while end < size:
        file.seek(end)
        if not (length := _part_length(file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0"))):
            break
        end += length
    return end


def _part_length(header: bytes) -> int:
    if header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:8], "little")
        return 0 if length == _STREAMED else 8 + length
    short, name, long = struct.unpack(">I4sQ", header)
    return int(long if short == 1 else short) if name in _MP4_BOXES else 0


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any, list[tuple[int, str, str]]]]:
    """Open a video, and yield its container, its first video stream and the errors that FFmpeg logs."""
    with _logged_errors() as errors:
        try:
            # Absolute, since FFmpeg reads `name:` as a protocol.
            container = av.open(os.path.abspath(path), metadata_errors="ignore")
        except av.FFmpegError as error:
            if any("prematurely" in text or "moov atom" in text for *_, text in errors) and _has_header(path):
                raise truncated(path.stat().st_size) from error
            raise _not_a_video(path) from error
        with container:
            if container.format.name.endswith(_NOT_VIDEO):
                raise _not_a_video(path)
            cover = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover]
            if not streams:
                raise BrokenSampleError("no-video", "has no video stream")
            if streams[0].codec_context is None:
                raise BrokenSampleError("unreadable", "unreadable: its codec is unknown")
            try:
                yield container, streams[0], errors
            except av.FFmpegError as error:
                raise _damaged(error.log[2] if error.log else error.strerror) from error


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)  # two files may have one fault
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


def _demux(container: Any, stream: Any) -> tuple[int, dict[int, int]]:
    """Check each packet. Gives the count of the video's, and where each stream ends in its own time base."""
    is_compressed = stream.codec_context.name in _COMPRESSED
    count = 0
    ends: dict[int, int] = {}
    for packet in container.demux():
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            ends[packet.stream_index] = max(ends.get(packet.stream_index, 0), time + (packet.duration or 0))
        if packet.stream_index != stream.index or (time is None and not packet.size):
            continue
        if packet.is_corrupt:
            raise _damaged(f"frame {count:,} is incomplete")
        if is_compressed and memoryview(packet)[: len(_ZEROS)] == _ZEROS:
            raise _damaged(f"frame {count:,} is overwritten with zeros")
        count += 1
    return count, ends


def _require_claimed_length(container: Any, stream: Any, count: int, ends: dict[int, int]) -> None:
    if container.format.name == "avi" and _falls_short(ends.get(stream.index, count), stream.frames, count):
        raise BrokenSampleError("wrong-frame-count", f"claims {stream.frames:,} frames, and holds {count:,}")
    if container.format.name == _MATROSKA and container.duration and ends:
        end_s = max(float(end * container.streams[index].time_base) for index, end in ends.items())
        if _falls_short(end_s, claimed_s := container.duration / av.time_base, count):
            raise BrokenSampleError("missing-frames", f"claims {claimed_s:.1f} s, and ends at {end_s:.1f} s")


def _falls_short(reached: float, claimed: float, frames: int) -> bool:
    return claimed - reached > max(_SPARE_FRAMES * reached / frames, _SPARE_SHARE * claimed)


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(12)


def _has_header(path: Path) -> bool:
    """Whether the file begins as MP4 or Matroska. FFmpeg's log cannot tell: it also goes by the suffix."""
    return (start := _beginning(path))[4:8] == b"ftyp" or start.startswith(b"\x1a\x45\xdf\xa3")


def _not_a_video(path: Path) -> BrokenSampleError:
    return BrokenSampleError("unreadable", f'not a video (begins "{repr(_beginning(path))[2:-1]}")')


def _damaged(cause: str) -> BrokenSampleError:
    return BrokenSampleError("damaged", f"damaged: {cause.strip().rstrip('.')}")
