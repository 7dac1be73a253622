"""What the tuned and the reference path share: a pipeline's steps, their seeding, and the rendered tensor."""

import os
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from binfeed.core.errors import BinfeedError
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import printable
from binfeed.recipes.openmmlab.config import library_errors, require_mmaction
from binfeed.recipes.openmmlab.seeking import steady_last_frames

Results = dict[str, Any]
"""What mmaction2 passes from one step of a pipeline to the next."""
Step = Callable[[Results], Results]


@dataclass(frozen=True)
class Rendered:
    """One video's tensor, as the model receives it. The first axis of `shape` counts its views.

    `dtype` is float32, unless the pipeline never normalises. `frame_indices` are the sampler's.
    `chunks` are the tensor's bytes in order, and each may be overwritten by the next.
    """

    shape: tuple[int, ...]
    dtype: str
    frame_indices: list[int]
    chunks: Iterable[memoryview]


class Renderer(Protocol):
    """Runs a pipeline on one video."""

    def render(self, info: Mapping[str, Any]) -> Rendered:
        """Render the video that mmaction2's `info` describes. A BrokenSampleError comes before any chunk."""


def library_step(step: Mapping[str, Any]) -> Step:
    """Build one step of a pipeline with mmaction2 1.x itself."""
    require_mmaction("A video pipeline")
    kind = printable(step["type"])
    with library_logs_hidden():
        from mmaction.registry import TRANSFORMS
        from mmengine import DefaultScope

        import_module("mmaction.datasets")
        with library_errors(f"Cannot build the step {kind}", "Correct it."):
            if TRANSFORMS.get(step["type"]) is None:
                raise BinfeedError(
                    f"The pipeline has the step {kind}, which mmaction2 1.x does not know. "
                    "Check the spelling, or name the module that registers it in custom_imports."
                )
            # A step that wraps others looks them up in the default scope.
            with DefaultScope.overwrite_default_scope("mmaction"):
                built: Step = TRANSFORMS.build(dict(step))
    if backend := step.get("decoding_backend"):
        _require_image_backend(backend)
    return _with_steady_last_frames(built) if step["type"] == "DecordDecode" else built


@contextmanager
def seeded(info: Mapping[str, Any], purpose: str) -> Iterator[None]:
    """Seed the global generators by the video's name alone, so that order, worker and folder do not count."""
    name = os.path.basename(os.path.normpath(info.get("filename") or info.get("frame_dir") or ""))
    seed = zlib.crc32(os.fsencode(f"{purpose}/{name}/{info.get('offset', 0)}"))
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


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
    """Refuse an unusable `decoding_backend` now. mmaction2 would fail at the first frame, blaming a video."""
    import mmcv

    failure = f"The decoding_backend {printable(backend)} cannot be used"
    with library_errors(failure, "Install it, or set cv2 in the config."):
        mmcv.use_backend(backend)
