"""Knows where decord's frames of a video depend on the order in which they are asked for.

mmaction2 asks clip by clip, so decord goes back to a key frame for each of several overlapping clips. One
pass forward is several times faster. But decord counts packets to find a frame, and where packets and frames
do not pair up, what it returns depends on the way it came.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

# Containers with an index, and in each the codecs that hold one picture in a packet.
_CODECS = {
    "mov": {"h264", "mpeg4", "vp9", "mjpeg"},
    "matroska": {"h264", "mpeg4", "vp9", "mjpeg"},
    "avi": {"mpeg4", "mjpeg"},
}
_LARGEST_EMPTY_MPEG4_PACKET = 19
_H264_IDR = 5
_HELD_BACK = 4  # frames that a decoder gives only at the end: 1 for MPEG-4, and usually 2 for H.264
_NO_TIME_S = 1e9


@dataclass
class _Packets:
    """What the packets of a file's first video stream say about seeking in it."""

    container: str
    codec: str
    has_b_frames: bool
    is_regular: bool
    """It is the only video stream, and each packet holds one picture that is shown."""
    has_dependent_key: bool = False
    """An H.264 key frame depends on the frames before it, as with intra refresh."""
    times: list[Any] = field(default_factory=list)
    keys: list[bool] = field(default_factory=list)


def seeks_exactly(path: str, frame_count: int) -> bool:
    """Whether the order of requests is known not to matter. `frame_count` is decord's. Decodes nothing."""
    packets = _read_packets(path)
    if not (packets and packets.is_regular and packets.codec in _CODECS[packets.container]):
        return False
    if packets.container == "avi" and packets.has_b_frames:  # AVI stores no times of display
        return False
    pair_up = len(set(packets.times)) == len(packets.times) == frame_count
    return pair_up and not packets.has_dependent_key and _groups_are_closed(packets.times, packets.keys)


def seeking_hazard(path: str) -> str | None:
    """Name what would make decord return wrong frames after a seek, if anything. Decodes nothing."""
    packets = _read_packets(path)
    if not packets or sum(packets.keys) < 2:  # every seek goes to the start
        return None
    if packets.container == "avi":
        return "H.264 or B-frames in an AVI" if packets.codec == "h264" or packets.has_b_frames else None
    is_open = None not in packets.times and not _groups_are_closed(packets.times, packets.keys)
    return "open groups of pictures or intra refresh" if is_open or packets.has_dependent_key else None


def steady_last_frames(path: str, reader: Any, indices: Collection[int]) -> dict[int, NDArray[np.uint8]]:
    """Read again, without skipping, those of a video's last frames that decord may lose to a race.

    decord drops the frames that it skips by their times, in a thread that runs ahead. Where packets have no
    times, as in an AVI with B-frames, the last frames match that list too, and it silently repeats a frame.

    With one key frame, every seek goes to the start, so this pass gives all of `indices` too.

    For most videos the result is empty. It is also empty where decord's seeks miss: mmaction2's frames are
    then wrong too, and may vary from run to run. `seeking_hazard` names such videos.
    """
    import decord

    total = len(reader)
    to_reread = {index for index in indices if total - _HELD_BACK <= index < total}
    if (
        not to_reread or abs(reader.get_frame_timestamp(0)[0]) < _NO_TIME_S
    ):  # frames without a time sort first
        return {}
    with open(path, "rb") as file:
        fresh = decord.VideoReader(file, num_threads=1)
    keys = fresh.get_key_indices()
    starts = {max((key for key in keys if key <= index), default=0) for index in to_reread}
    if keys == [0]:
        to_reread = {index for index in indices if 0 <= index < total}
    in_order = ((index, fresh.next()) for index in range(total))
    kept = {*starts, *to_reread, *range(total - _HELD_BACK, total)}
    frames = {index: frame.asnumpy() for index, frame in in_order if index in kept}
    has_every_frame = total > 1 and not np.array_equal(frames[total - 1], frames[total - 2])
    seeks_exactly = all(np.array_equal(fresh[start].asnumpy(), frames[start]) for start in starts)
    return {index: frames[index] for index in to_reread} if has_every_frame and seeks_exactly else {}


def _read_packets(path: str) -> _Packets | None:
    """Read a video's packets. Gives None if it cannot be read, or its container has no index."""
    try:
        with open(path, "rb") as file, av.open(file, metadata_errors="ignore") as container:
            kind, streams = container.format.name.partition(",")[0], container.streams.video
            if kind not in _CODECS or not streams or (codec := streams[0].codec_context) is None:
                return None
            found = _Packets(kind, codec.name, codec.has_b_frames, is_regular=len(streams) == 1)
            for packet in container.demux(video=0):
                if not packet.size:
                    continue
                is_empty = found.codec == "mpeg4" and packet.size <= _LARGEST_EMPTY_MPEG4_PACKET
                if packet.pts is None or packet.is_discard or packet.is_corrupt or is_empty:
                    found.is_regular = False
                if found.codec == "h264" and packet.is_keyframe:
                    found.has_dependent_key |= not _is_idr(bytes(packet), codec.extradata)
                found.times.append(packet.pts)
                found.keys.append(packet.is_keyframe)
            return found
    except (av.FFmpegError, OSError):
        return None


def _is_idr(packet: bytes, header: bytes | None) -> bool:
    """Whether an H.264 packet holds an IDR picture, from which decoding can start afresh."""
    if not header or len(header) < 5 or header[0] != 1:
        return False
    length_bytes, start = (header[4] & 3) + 1, 0
    while (unit := start + length_bytes) < len(packet):
        if packet[unit] & 31 == _H264_IDR:
            return True
        start = unit + int.from_bytes(packet[start:unit])
    return False


def _groups_are_closed(times: list[int], keys: list[bool]) -> bool:
    """Whether each key frame is shown after all that is stored before it, and before all the rest."""
    latest = list(itertools.accumulate(times, max))
    earliest = list(itertools.accumulate(reversed(times), min))[::-1]
    return keys[0] and all(
        latest[index] == times[index] == earliest[index] for index, is_key in enumerate(keys) if is_key
    )
