"""Chooses the frames that a pipeline takes. The usual samplers use numpy: mmaction2 is slow to import."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.recipes.openmmlab.video_config import Generation, random_steps
from binfeed.recipes.openmmlab.video_steps import Results, Step, library_step, seeded

NUMPY_SAMPLERS = ("SampleFrames", "DenseSampleFrames", "UniformSample")
"""The samplers whose test mode is written out here."""
SAMPLERS = (*NUMPY_SAMPLERS, "UntrimmedSampleFrames")

# Indices stay fractions until the end, since mmaction2 wraps them around before it truncates them.
_Indices = NDArray[Any]


def build_sampler(step: Mapping[str, Any], generation: Generation) -> Step:
    """Build a step that chooses frames as this generation of mmaction2 does.

    The step reads total_frames, start_index and perhaps avg_fps. It adds frame_inds, clip_len, frame_interval
    and num_clips. Random draws are seeded by the results' filename or frame_dir.
    """
    sampler = _numpy_sampler(step, generation) or library_step(_as_1x_step(step, generation))
    return repeatable(sampler) if random_steps([step]) else sampler


def repeatable(sampler: Step) -> Step:
    """Wrap a sampler so that its random draws depend only on the video's name."""

    def sample(results: Results) -> Results:
        with seeded(results, "frames"):
            return sampler(results)

    return sample


def _numpy_sampler(step: Mapping[str, Any], generation: Generation) -> Step | None:
    if step["type"] not in NUMPY_SAMPLERS or not step.get("test_mode"):
        return None
    settings = {field.name: step[field.name] for field in fields(_TestModeSampler) if field.name in step}
    if generation == "0.x" and (step["type"] == "UniformSample" or "target_fps" in step):
        raise BinfeedError(f"mmaction2 0.x has no such {step['type']}. Give a 1.x config.")
    try:
        return _TestModeSampler(generation=generation, **settings)
    except (TypeError, ValueError) as error:
        raise BinfeedError(
            f"Cannot build the step {step['type']}: {printable(error)}. Correct it."
        ) from error


def _as_1x_step(step: Mapping[str, Any], generation: Generation) -> Mapping[str, Any]:
    """Translate a sampler's settings for mmaction2 1.x. Outside test mode, both generations draw alike."""
    if generation == "0.x" and step["type"] == "UntrimmedSampleFrames":
        interval = step.get("frame_interval", 16)
        return {"type": step["type"], "clip_len": step.get("clip_len", 1), "clip_interval": interval}
    return step


@dataclass(frozen=True, kw_only=True)
class _TestModeSampler:
    """The test mode of SampleFrames, DenseSampleFrames and UniformSample, with mmaction2's indices."""

    type: str
    generation: Generation
    clip_len: int = 0
    frame_interval: int = 1
    num_clips: int = 1
    twice_sample: bool = False
    temporal_jitter: bool = False
    out_of_bound_opt: str = "loop"
    target_fps: float | None = None
    sample_range: int = 64
    num_sample_positions: int = 10

    def __post_init__(self) -> None:
        for name in ("clip_len", "num_clips", "sample_range", "num_sample_positions"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number above 0")
        if self.out_of_bound_opt not in ("loop", "repeat_last"):
            raise ValueError("out_of_bound_opt must be loop or repeat_last")
        is_spread = (self.type, self.generation) == ("SampleFrames", "1.x") and self.clip_len > 1
        if is_spread and self.twice_sample and self.num_clips == 1:
            raise ValueError("mmaction2 1.x divides by zero for twice_sample with one clip")

    def __call__(self, results: Results) -> Results:
        frames = results["total_frames"]
        is_uniform = self.type == "UniformSample"
        indices = self._uniform(frames) if is_uniform else self._clips(frames, results.get("avg_fps"))
        results["frame_inds"] = (indices.ravel() + results["start_index"]).astype(np.int32)
        results["clip_len"], results["num_clips"] = self.clip_len, self.num_clips
        results["frame_interval"] = None if is_uniform else self.frame_interval
        return results

    def _uniform(self, frames: int) -> _Indices:
        segment = (frames - 1) / self.clip_len
        shifts = (segment / (self.num_clips + 1) * np.arange(1, self.num_clips + 1)).astype(int)
        indices: _Indices = shifts[:, None] + np.round(segment * np.arange(self.clip_len))
        return indices

    def _clips(self, frames: int, fps: float | None) -> _Indices:
        within: _Indices = np.arange(self.clip_len) * self.frame_interval
        if self.type == "DenseSampleFrames":
            starts = self._dense_starts(frames)
        elif self.generation == "0.x":
            starts = self._starts_0x(frames)
        elif self.target_fps:
            span = max(1, self.clip_len * self.frame_interval * (fps / self.target_fps if fps else 1.0))
            starts = self._starts_1x(frames, span)
            within = np.linspace(0, span - 1, self.clip_len).astype(np.int32)
        else:
            starts = self._starts_1x(frames, (self.clip_len - 1) * self.frame_interval + 1)
        indices: _Indices = starts[:, None] + within
        if self.temporal_jitter:
            indices = indices + np.random.randint(self.frame_interval, size=indices.shape)
        if self.out_of_bound_opt == "loop":
            return indices % frames
        inside = indices < frames
        return np.where(inside, indices, np.where(inside, indices, 0).max(axis=1, keepdims=True))

    def _dense_starts(self, frames: int) -> _Indices:
        positions = np.linspace(0, max(0, frames - self.sample_range), self.num_sample_positions, dtype=int)
        clips = np.arange(self.num_clips) * (self.sample_range // self.num_clips)
        starts: _Indices = (positions[:, None] + clips).ravel() % frames
        return starts

    def _starts_0x(self, frames: int) -> _Indices:
        room = frames - self.clip_len * self.frame_interval + 1
        if room <= 0:
            return np.zeros(self.num_clips, int)  # even with twice_sample
        step = room / self.num_clips
        edges = np.arange(self.num_clips) * step
        middles = (edges + step / 2).astype(int)
        return np.concatenate([middles, edges]) if self.twice_sample else middles

    def _starts_1x(self, frames: int, span: float) -> _Indices:
        if self.clip_len == 1:
            step = frames / self.num_clips
            edges = np.arange(self.num_clips) * step
            return np.concatenate([edges + step / 2, edges]) if self.twice_sample else edges + step / 2
        room = max(frames - span, 0)
        if self.num_clips == 1:
            return np.array([room // 2])
        clips, step = np.arange(self.num_clips * (2 if self.twice_sample else 1)), room / (self.num_clips - 1)
        starts: _Indices = clips * np.floor(step) if self.target_fps else np.round(clips * step)
        return starts
