"""Works around a race in decord, which on a busy machine may swap a video's last frames for earlier ones.

decord drops the frames that it skips by their times, in a thread that runs ahead. Where packets have no
times, as in an AVI with B-frames, the last frames match that list too. It then repeats a frame in silence.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HELD_BACK = 4  # frames that a decoder gives only at the end: 1 for MPEG-4, and usually 2 for H.264
_NO_TIME_S = 1e9


def steady_last_frames(path: str, reader: Any, indices: Iterable[int]) -> dict[int, NDArray[np.uint8]]:
    """Those of the frames that `reader` may lose to the race, read with no skipping. For most videos, none.

    Where decord is wrong every time, so is mmaction2, and its bytes stand.
    """
    import decord

    total = len(reader)
    wanted = {index for index in indices if total - _HELD_BACK <= index < total}
    if not wanted or abs(reader.get_frame_timestamp(0)[0]) < _NO_TIME_S:  # frames without a time sort first
        return {}
    with open(path, "rb") as file:
        fresh = decord.VideoReader(file, num_threads=1)
    keys = fresh.get_key_indices()
    starts = {max((key for key in keys if key <= index), default=0) for index in wanted}
    in_order = ((index, fresh.next()) for index in range(total))
    kept = {*starts, *range(total - _HELD_BACK, total)}
    frames = {index: frame.asnumpy() for index, frame in in_order if index in kept}
    has_every_frame = total > 1 and not np.array_equal(frames[total - 1], frames[total - 2])
    seeks_exactly = all(np.array_equal(fresh[start].asnumpy(), frames[start]) for start in starts)
    return {index: frames[index] for index in wanted} if has_every_frame and seeks_exactly else {}
