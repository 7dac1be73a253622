"""Builds a pipeline's step with mmaction2 itself."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from binfeed.errors import BinfeedError
from binfeed.openmmlab import library_fault, library_output_hidden, require_mmaction
from binfeed.recipes.video.last_frames import steady_last_frames
from binfeed.text import printable

Results = dict[str, Any]
Step = Callable[[Results], Results]


def library_step(step: Mapping[str, Any]) -> Step:
    require_mmaction("A video pipeline")
    kind = printable(step["type"])
    with library_output_hidden():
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
