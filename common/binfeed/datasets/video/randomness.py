"""Random steps in a pipeline, and the seeds that make them repeatable."""

import os
import random
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

_SAMPLERS = {"SampleFrames", "DenseSampleFrames", "UniformSample", "UniformSampleFrames"}
_AUGMENTATIONS = {"MultiScaleCrop", "ColorJitter", "ImgAug", "Imgaug"}


def random_steps(pipeline: Sequence[Mapping[str, Any]]) -> list[str]:
    """The types of mmaction2's steps that are known to draw. Others are seeded all the same."""
    return [str(step["type"]) for step in pipeline if _is_random(str(step["type"]), step)]


def _is_random(kind: str, step: Mapping[str, Any]) -> bool:
    if kind in _SAMPLERS:
        return bool(step.get("temporal_jitter")) or not step.get("test_mode")
    if kind == "Flip":
        return step.get("flip_ratio") not in (0, 1)
    return kind in _AUGMENTATIONS or kind.startswith("Random")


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
