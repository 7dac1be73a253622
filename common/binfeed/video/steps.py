"""Builds a pipeline's step with mmaction2 itself, and works around a race in decord.

decord drops the frames that it skips by their times, in a thread that runs ahead. Where packets have no
times, as in an AVI with B-frames, the last frames match that list too. It then repeats a frame in silence.
"""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import printable
from binfeed.openmmlab.config import library_fault, require_mmaction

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


Results = dict[str, Any]
Step = Callable[[Results], Results]


def library_step(step: Mapping[str, Any]) -> Step:
    require_mmaction("A video pipeline")
    kind = printable(step["type"])
    with library_logs_hidden():
        from mmaction.registry import TRANSFORMS
        from mmengine import DefaultScope

        import_module("mmaction.datasets")
        try:
            if TRANSFORMS.get(step["type"]) is None:
                raise BinfeedError(
                    f"The pipeline has the step {kind}, which mmaction2 1.x does not know. "
                    "Check the spelling, or name the module that registers it in custom_imports."
                )
            # A step that wraps others looks them up in the default scope.
            with DefaultScope.overwrite_default_scope("mmaction"):
                built: Step = TRANSFORMS.build(dict(step))
        except BinfeedError:
            raise
        except Exception as error:
            raise BinfeedError(
                f"Cannot build the step {kind}: {library_fault(error)}. Correct it."
            ) from error
    if backend := step.get("decoding_backend"):
        _require_image_backend(backend)
    return _with_steady_last_frames(built) if step["type"] == "DecordDecode" else built


def _with_steady_last_frames(decode: Any) -> Step:
    def decode_steadily(results: Results) -> Results:
        reader, indices = results["video_reader"], np.ravel(results["frame_inds"]).tolist()
        last = steady_last_frames(results["filename"], reader, indices) if decode.mode == "accurate" else {}
        decoded: Results = decode(results)
        for place, index in enumerate(indices):
            if index in last:
                decoded["imgs"][place] = last[index].copy()
        return decoded

    return decode_steadily


def _require_image_backend(backend: str) -> None:
    """mmaction2 finds out only at the first frame, which would blame a video."""
    import mmcv

    try:
        mmcv.use_backend(backend)
    except Exception as error:
        raise BinfeedError(
            f"The decoding_backend {printable(backend)} cannot be used: {library_fault(error)}. "
            "Install it, or set cv2 in the config."
        ) from error
