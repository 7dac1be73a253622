"""What a config asks for, if the tuned path covers all of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from binfeed.video import steps
from binfeed.video.config import Generation, VideoConfig
from binfeed.video.samplers import build_sampler
from binfeed.video.tuned import decoders, levels
from binfeed.video.tuned.steps import (
    CROPS,
    Crop,
    NotCoveredError,
    Resize,
    Step,
    Steps,
    anything,
    is_count,
    is_flag,
    one_of,
)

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


Open = Callable[[Mapping[str, Any]], decoders.Decoder]


@dataclass(frozen=True, kw_only=True)
class Plan:
    open: Open
    sampler: Sampler
    resizes: list[Resize]
    crop: Crop | None
    levels: levels.Levels
    stacks_flow: bool
    """1.x resizes flow as one picture of two channels, and 0.x as two pictures."""
    frames_in_row: int
    """How many frames make one element of the tensor's first axis."""
    has_time_axis: bool


def read_plan(config: VideoConfig) -> Plan:
    """Raises `NotCoveredError`."""
    if config.custom_imports:
        raise NotCoveredError("custom_imports, which can replace any step")
    is_legacy = config.generation == "0.x"
    steps = Steps(config.pipeline)
    opening = steps.take_if("DecordInit", "PyAVInit", "OpenCVInit")
    sampler = read_sampler(steps.take(*SAMPLERS), config.generation)
    open_video = _read_decoder(opening, steps, is_legacy)
    modality = config.dataset.get("modality", "RGB")
    if modality not in (("RGB",) if opening else ("RGB", "Flow")):
        raise NotCoveredError(f"the modality {modality}")
    is_flow = modality == "Flow"

    resizes = []
    while step := steps.take_if("Resize"):
        resizes.append(Resize(step))
    crop = Crop.of(step) if (step := steps.take_if(*CROPS)) else None
    if step := steps.take_if("Flip"):
        step.read("flip_ratio", one_of(0), 0.5)
    normalize = steps.take_if("Normalize") if is_legacy else None
    if is_legacy and is_flow and not normalize:
        raise NotCoveredError("flow without Normalize")

    step = steps.take("FormatShape")
    step.read("collapse", one_of(False), False)
    layout = step.read("input_format", one_of("NCTHW", "NCHW", *["NCHW_Flow"] * (is_legacy and is_flow)))
    stacks_time = layout == "NCHW_Flow" or (layout == "NCHW" and is_flow and not is_legacy)
    channels = (2 if is_flow else 3) * (sampler.clip_len if stacks_time else 1)
    _read_packing(steps, is_legacy)

    if normalize is not None:
        tables = levels.from_normalize(normalize, is_flow, channels)
    elif config.preprocessor is not None:
        tables = levels.from_preprocessor(Step(config.preprocessor), layout, channels)
    else:
        tables = levels.unchanged(channels)
    steps.require_all_read()
    return Plan(
        open=open_video,
        sampler=sampler,
        resizes=resizes,
        crop=crop,
        levels=tables,
        stacks_flow=is_flow and not is_legacy,
        frames_in_row=sampler.clip_len if stacks_time or layout == "NCTHW" else 1,
        has_time_axis=layout == "NCTHW",
    )


def _read_decoder(opening: Step | None, steps: Steps, is_legacy: bool) -> Open:
    decoding = steps.take(opening.kind.replace("Init", "Decode") if opening else "RawFrameDecode")
    (opening or decoding).read("io_backend", one_of("disk"), "disk")
    if opening is None:
        decoding.read("decoding_backend", one_of("cv2"), "cv2")
        return decoders.RawFrames
    if opening.kind != "OpenCVInit":
        decoding.read("mode", one_of("accurate"), "accurate")
    # Threads change the speed, and not the frames.
    if opening.kind == "DecordInit":
        opening.read("num_threads", lambda count: count == 0 or is_count(count), 1)
        return decoders.Decord if is_legacy else decoders.decord_1x
    if opening.kind == "PyAVInit":
        decoding.read("multi_thread", is_flag, False)
        return decoders.PyAV
    opening.read("num_threads", anything)  # mmaction2 ignores it
    return decoders.OpenCV


def _read_packing(steps: Steps, is_legacy: bool) -> None:
    if not is_legacy:
        packing = steps.take("PackActionInputs")
        packing.read("collect_keys", one_of(None))
        packing.read("meta_keys", anything)
        packing.read("algorithm_keys", anything)
        return
    while step := steps.take_if("Collect", "ToTensor"):
        step.read("keys", lambda keys: isinstance(keys, list | tuple) and "imgs" in keys)
        if step.kind == "Collect":
            step.read("meta_keys", anything)
            step.read("meta_name", anything)
