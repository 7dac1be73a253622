"""Tells whether decord's frames of a video are the same in whatever order they are asked for.

mmaction2 asks clip by clip, so decord goes back to a key frame for each of several overlapping clips. One
pass forward is several times faster. But decord counts packets to find a frame, and where packets and frames
do not pair up, what it returns depends on the way it came.
"""

import itertools
from typing import Any

import av

# Containers with an index, and in each the codecs that hold one picture in a packet.
_CODECS = {
    "mov": {"h264", "mpeg4", "vp9", "mjpeg"},
    "matroska": {"h264", "mpeg4", "vp9", "mjpeg"},
    "avi": {"mpeg4", "mjpeg"},
}
_LARGEST_EMPTY_MPEG4_PACKET = 19
_H264_IDR = 5


def seeks_exactly(path: str, frame_count: int) -> bool:
    """Whether the order of requests is known not to matter. `frame_count` is decord's. Decodes nothing."""
    try:
        with open(path, "rb") as file, av.open(file, metadata_errors="ignore") as container:
            return len(container.streams.video) == 1 and _is_regular(container, frame_count)
    except (av.FFmpegError, OSError):
        return False


def seeking_hazard(path: str) -> str | None:
    """Name what would make decord return wrong frames after a seek, if anything. Decodes nothing."""
    try:
        with open(path, "rb") as file, av.open(file, metadata_errors="ignore") as container:
            return _hazard(container)
    except (av.FFmpegError, OSError):
        return None


def _hazard(container: Any) -> str | None:
    kind = container.format.name.partition(",")[0]
    codec = container.streams.video[0].codec_context
    if codec is None or kind not in _CODECS:
        return None
    times, keys, has_dependent_key = [], [], False
    for packet in container.demux(video=0):
        if packet.size:
            times.append(packet.pts)
            keys.append(packet.is_keyframe)
            has_dependent_key |= _is_dependent_key(packet, codec)
    if sum(keys) < 2:  # every seek goes to the start
        return None
    if kind == "avi":
        return "H.264 or B-frames in an AVI" if codec.name == "h264" or codec.has_b_frames else None
    if has_dependent_key or (None not in times and not _groups_are_closed(times, keys)):
        return "open groups of pictures or intra refresh"
    return None


def _is_regular(container: Any, frame_count: int) -> bool:
    """Whether packets and frames pair up one to one, in closed groups of pictures."""
    kind = container.format.name.partition(",")[0]
    codec = container.streams.video[0].codec_context
    if codec is None or codec.name not in _CODECS.get(kind, ()):
        return False
    if kind == "avi" and codec.has_b_frames:  # AVI stores no times of display
        return False
    times, keys = [], []
    for packet in container.demux(video=0):
        if not packet.size:
            continue
        if packet.pts is None or packet.is_discard or packet.is_corrupt:
            return False
        if codec.name == "mpeg4" and packet.size <= _LARGEST_EMPTY_MPEG4_PACKET:
            return False
        if _is_dependent_key(packet, codec):
            return False
        times.append(packet.pts)
        keys.append(packet.is_keyframe)
    return len(set(times)) == len(times) == frame_count and _groups_are_closed(times, keys)


def _is_dependent_key(packet: Any, codec: Any) -> bool:
    """Whether an H.264 key frame depends on the frames before it, as with intra refresh."""
    return codec.name == "h264" and packet.is_keyframe and not _is_idr(bytes(packet), codec.extradata)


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
