"""Which settings of a sampler are covered."""

import math
from dataclasses import dataclass

from binfeed.datasets.video.config import Generation
from binfeed.recipes.video import steps
from binfeed.recipes.video.samplers import build_sampler
from binfeed.recipes.video.tuned.steps import Step, is_count, is_flag, one_of

SAMPLERS = ("SampleFrames", "DenseSampleFrames", "UniformSample")


@dataclass(frozen=True)
class Sampler:
    clip_len: int
    sample: steps.Step

    def indices(self, total: int, fps: float | None, start_index: int) -> list[int]:
        video = {"total_frames": total, "avg_fps": fps, "start_index": start_index}
        return list(self.sample(video)["frame_inds"].tolist())


def read_sampler(step: Step, generation: Generation) -> Sampler:
    step.read("test_mode", one_of(True), False)  # the other mode is random
    clip_len = step.read("clip_len", is_count)
    step.read("num_clips", is_count, 1)
    if step.kind != "UniformSample":
        step.read("temporal_jitter", one_of(False), False)
        step.read("frame_interval", is_count, 1)
        step.read("out_of_bound_opt", one_of("loop", "repeat_last"), "loop")
    if step.kind == "SampleFrames":
        step.read("keep_tail_frames", is_flag, False)
        step.read("twice_sample", is_flag, False)
        step.read("target_fps", lambda fps: fps is None or (type(fps) in (int, float) and 0 < fps < math.inf))
    if step.kind == "DenseSampleFrames":
        step.read("sample_range", is_count, 64)
        step.read("num_sample_positions", is_count, 10)
    return Sampler(clip_len, build_sampler(step.written, generation))
