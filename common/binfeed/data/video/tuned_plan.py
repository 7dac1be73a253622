"""Reads a config's pipeline into a plan for the tuned path, or names the setting that it does not cover.

Reading is strict: a setting that nothing here reads, or a value not known to give mmaction2's bytes, sends
the whole config to the reference path.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.opencv import OPENCV_FILTERS
from binfeed.data.video import decoders
from binfeed.recipes.openmmlab.samplers import NUMPY_SAMPLERS, build_sampler
from binfeed.recipes.openmmlab.video_config import Generation, VideoConfig
from binfeed.recipes.openmmlab.video_steps import Step

OpenVideo = Callable[[Mapping[str, Any]], decoders.Decoder]
Accepts = Callable[[Any], bool]
Size = tuple[int, int]
"""Width and height."""

_CROPS = ("CenterCrop", "ThreeCrop", "TenCrop")
_LEVELS = np.arange(256, dtype=np.uint8)


class NotCoveredError(Exception):
    """The tuned path cannot promise mmaction2's bytes. The message is a phrase that names the step."""


class StepReader:
    """Reads the settings of one step, and remembers which are still unread."""

    def __init__(self, step: Mapping[str, Any]) -> None:
        self.written = dict(step)
        self._unread = dict(step)
        kind = self._unread.pop("type", None)
        self.kind = kind if isinstance(kind, str) else repr(kind)
        self.read("_scope_", _one_of("mmaction"), "mmaction")  # mmengine marks what a base with `::` gave

    def read(self, name: str, accepts: Accepts, default: Any = None) -> Any:
        """Give a setting's value, if `accepts` takes it. `default` is mmaction2's, and is checked too."""
        value = self._unread.pop(name, default)
        if not accepts(value):
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")
        return value

    def require_all_read(self) -> None:
        for name, value in self._unread.items():
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")


class PipelineReader:
    """Hands out a pipeline's steps in order, each only to a caller that expects its type."""

    def __init__(self, pipeline: Sequence[Mapping[str, Any]]) -> None:
        self._left = [StepReader(step) for step in pipeline]
        self._taken: list[StepReader] = []

    def take_if(self, *kinds: str) -> StepReader | None:
        if not self._left or self._left[0].kind not in kinds:
            return None
        self._taken.append(self._left.pop(0))
        return self._taken[-1]

    def take(self, *kinds: str) -> StepReader:
        if step := self.take_if(*kinds):
            return step
        raise NotCoveredError(self._left[0].kind if self._left else f"a pipeline without {kinds[0]}")

    def require_all_read(self) -> None:
        if self._left:
            raise NotCoveredError(self._left[0].kind)
        for step in self._taken:
            step.require_all_read()


@dataclass(frozen=True)
class FrameSampler:
    """Chooses the indices of the frames to decode."""

    clip_len: int
    sample: Step

    def indices(self, total: int, fps: float | None, start_index: int) -> list[int]:
        video = {"total_frames": total, "avg_fps": fps, "start_index": start_index}
        return list(self.sample(video)["frame_inds"].tolist())


class Resize:
    """mmaction2's Resize step, with its rounding of sizes."""

    def __init__(self, step: StepReader) -> None:
        step.read("lazy", _one_of(False), False)
        self._keeps_ratio = step.read("keep_ratio", _is_flag, True)
        self._scale = step.read("scale", self._is_scale)
        interpolation = step.read("interpolation", _one_of(*OPENCV_FILTERS), "bilinear")
        self._interpolation = getattr(cv2, OPENCV_FILTERS[interpolation])

    def _is_scale(self, scale: object) -> bool:
        if not self._keeps_ratio:
            return _is_pair_of(_is_count, scale)
        if isinstance(scale, float):
            return 0 < scale < math.inf
        return scale != (-1, -1) and _is_pair_of(
            lambda edge: _is_count(edge) or edge in (-1, math.inf), scale
        )

    def size_from(self, size: Size) -> Size:
        if not self._keeps_ratio:
            return self._scale[0], self._scale[1]
        factor = self._scale
        if isinstance(factor, tuple):
            short, long = sorted(math.inf if edge == -1 else edge for edge in factor)
            factor = min(long / max(size), short / min(size))
        return int(size[0] * factor + 0.5), int(size[1] * factor + 0.5)

    def apply(self, picture: NDArray[Any], size: Size) -> NDArray[Any]:
        if picture.shape[1::-1] == size:
            return picture
        resized: NDArray[Any] = cv2.resize(picture, size, interpolation=self._interpolation)
        return resized


class View(NamedTuple):
    """One crop of every frame, perhaps mirrored."""

    rows: slice
    columns: slice
    mirrored: bool = False


@dataclass(frozen=True)
class Crop:
    """mmaction2's CenterCrop, ThreeCrop or TenCrop."""

    kind: str
    size: Size

    @classmethod
    def of(cls, step: StepReader) -> "Crop":
        if step.kind == "CenterCrop":
            step.read("lazy", _one_of(False), False)
        size = step.read("crop_size", lambda size: _is_count(size) or _is_pair_of(_is_count, size))
        return cls(step.kind, size if isinstance(size, tuple) else (size, size))

    def views(self, frame: Size) -> list[View]:
        """List the crops of a frame of this size, in mmaction2's order."""
        width, height = self.size
        spare_x, spare_y = frame[0] - width, frame[1] - height
        if min(spare_x, spare_y) < 0 or (self.kind == "ThreeCrop" and spare_x and spare_y):
            raise BrokenSampleError(
                "unsuitable",
                f"its {frame[0]} x {frame[1]} frames do not fit a {self.kind} of {width} x {height}",
            )
        x, y = spare_x // 2, spare_y // 2
        if self.kind == "CenterCrop":
            corners = [(x, y)]
        elif self.kind == "ThreeCrop":
            corners = [(0, 0), (2 * x, 2 * y), (x, y)]
        else:
            x, y = spare_x // 4, spare_y // 4
            corners = [(0, 0), (4 * x, 0), (0, 4 * y), (4 * x, 4 * y), (2 * x, 2 * y)]
        return [
            View(slice(top, top + height), slice(left, left + width), mirrored)
            for left, top in corners
            for mirrored in ((False, True) if self.kind == "TenCrop" else (False,))
        ]


@dataclass(frozen=True)
class LevelTables:
    """Normalisation as a lookup: `tables` is [the tensor's channels, 256], by mmaction2's own arithmetic."""

    tables: NDArray[Any]
    swaps_red_blue: bool = False


@dataclass(frozen=True, kw_only=True)
class TunedPlan:
    """All that the tuned path needs in order to turn a video into its tensor."""

    open: OpenVideo
    sampler: FrameSampler
    resizes: list[Resize]
    crop: Crop | None
    levels: LevelTables
    stacks_flow: bool
    """1.x resizes flow as one picture of two channels, and 0.x as two pictures."""
    frames_in_row: int
    """How many frames make one element of the tensor's first axis."""
    has_time_axis: bool


def read_plan(config: VideoConfig) -> TunedPlan:
    """Read a whole pipeline and its data preprocessor. Raises NotCoveredError."""
    if config.custom_imports:
        raise NotCoveredError("custom_imports, which can replace any step")
    is_legacy = config.generation == "0.x"
    steps = PipelineReader(config.pipeline)
    opening = steps.take_if("DecordInit", "PyAVInit", "OpenCVInit")
    sampler = _read_sampler(steps.take(*NUMPY_SAMPLERS), config.generation)
    open_video = _read_decoder(opening, steps, is_legacy)
    modality = config.dataset.get("modality", "RGB")
    if modality not in (("RGB",) if opening else ("RGB", "Flow")):
        raise NotCoveredError(f"the modality {modality}")
    is_flow = modality == "Flow"

    resizes = []
    while step := steps.take_if("Resize"):
        resizes.append(Resize(step))
    crop = Crop.of(step) if (step := steps.take_if(*_CROPS)) else None
    if step := steps.take_if("Flip"):
        step.read("flip_ratio", _one_of(0), 0.5)
    normalize = steps.take_if("Normalize") if is_legacy else None
    if is_legacy and is_flow and not normalize:
        raise NotCoveredError("flow without Normalize")

    step = steps.take("FormatShape")
    step.read("collapse", _one_of(False), False)
    layouts = ("NCTHW", "NCHW", "NCHW_Flow") if is_legacy and is_flow else ("NCTHW", "NCHW")
    layout = step.read("input_format", _one_of(*layouts))
    stacks_time = layout == "NCHW_Flow" or (layout == "NCHW" and is_flow and not is_legacy)
    channels = (2 if is_flow else 3) * (sampler.clip_len if stacks_time else 1)
    _read_packing(steps, is_legacy)

    if normalize is not None:
        tables = _tables_of_normalize(normalize, is_flow, channels)
    elif config.preprocessor is not None:
        tables = _tables_of_preprocessor(StepReader(config.preprocessor), layout, channels)
    else:
        tables = _identity_tables(channels)
    steps.require_all_read()
    return TunedPlan(
        open=open_video,
        sampler=sampler,
        resizes=resizes,
        crop=crop,
        levels=tables,
        stacks_flow=is_flow and not is_legacy,
        frames_in_row=sampler.clip_len if stacks_time or layout == "NCTHW" else 1,
        has_time_axis=layout == "NCTHW",
    )


def _read_sampler(step: StepReader, generation: Generation) -> FrameSampler:
    step.read("test_mode", _one_of(True), False)  # the other mode is random
    clip_len = step.read("clip_len", _is_count)
    step.read("num_clips", _is_count, 1)
    if step.kind != "UniformSample":
        step.read("temporal_jitter", _one_of(False), False)
        step.read("frame_interval", _is_count, 1)
        step.read("out_of_bound_opt", _one_of("loop", "repeat_last"), "loop")
    if step.kind == "SampleFrames":
        step.read("keep_tail_frames", _is_flag, False)
        step.read("twice_sample", _is_flag, False)
        step.read("target_fps", lambda fps: fps is None or (type(fps) in (int, float) and 0 < fps < math.inf))
    if step.kind == "DenseSampleFrames":
        step.read("sample_range", _is_count, 64)
        step.read("num_sample_positions", _is_count, 10)
    return FrameSampler(clip_len, build_sampler(step.written, generation))


def _read_decoder(opening: StepReader | None, steps: PipelineReader, is_legacy: bool) -> OpenVideo:
    decoding = steps.take(opening.kind.replace("Init", "Decode") if opening else "RawFrameDecode")
    (opening or decoding).read("io_backend", _one_of("disk"), "disk")
    if opening is None:
        decoding.read("decoding_backend", _one_of("cv2"), "cv2")
        return decoders.RawFrames
    if opening.kind != "OpenCVInit":
        decoding.read("mode", _one_of("accurate"), "accurate")
    # Threads change the speed, and not the frames.
    if opening.kind == "DecordInit":
        opening.read("num_threads", lambda count: count == 0 or _is_count(count), 1)
        return decoders.Decord if is_legacy else decoders.decord_1x
    if opening.kind == "PyAVInit":
        decoding.read("multi_thread", _is_flag, False)
        return decoders.PyAV
    opening.read("num_threads", _anything)  # mmaction2 ignores it
    return decoders.OpenCV


def _read_packing(steps: PipelineReader, is_legacy: bool) -> None:
    if not is_legacy:
        packing = steps.take("PackActionInputs")
        packing.read("collect_keys", _one_of(None))
        packing.read("meta_keys", _anything)
        packing.read("algorithm_keys", _anything)
        return
    while step := steps.take_if("Collect", "ToTensor"):
        step.read("keys", lambda keys: isinstance(keys, list | tuple) and "imgs" in keys)
        if step.kind == "Collect":
            step.read("meta_keys", _anything)
            step.read("meta_name", _anything)


def _tables_of_normalize(step: StepReader, is_flow: bool, channels: int) -> LevelTables:
    """Tabulate 0.x's Normalize step. `channels` may be those of several frames."""
    colours = 2 if is_flow else 3
    mean, std = (_read_numbers(step, name, colours) for name in ("mean", "std"))
    swaps_red_blue = step.read("to_bgr", _is_flag, False) and not is_flow
    step.read("adjust_magnitude", _one_of(False) if is_flow else _is_flag, False)
    if is_flow:
        tables = (_LEVELS.astype(np.float32) - mean[:, None]) / std[:, None]
    else:
        picture = np.repeat(_LEVELS.astype(np.float32), 3).reshape(1, 256, 3)
        cv2.subtract(picture, mean.astype(np.float64)[None], picture)
        cv2.multiply(picture, 1 / std.astype(np.float64)[None], picture)
        tables = picture[0].T
    return LevelTables(np.ascontiguousarray(np.tile(tables, (channels // colours, 1))), swaps_red_blue)


def _tables_of_preprocessor(step: StepReader, layout: str, channels: int) -> LevelTables:
    """Tabulate 1.x's data preprocessor. torch and numpy round float32 subtraction and division alike."""
    if step.kind != "ActionDataPreprocessor":
        raise NotCoveredError(step.kind)
    step.read("blending", _anything)  # for training only
    swaps_red_blue = step.read("to_rgb", _is_flag if channels == 3 else _one_of(False), False)
    to_float = step.read("to_float32", _is_flag, True)
    has_mean = step.written.get("mean") is not None
    fitting = _one_of("NCTHW", "MIX2d3d") if layout == "NCTHW" else _one_of("NCHW")
    step.read("format_shape", fitting if has_mean or swaps_red_blue else _anything, "NCHW")
    if has_mean:
        mean, std = (_read_numbers(step, name, channels, 1) for name in ("mean", "std"))
        tables = (_identity_tables(channels, np.float32).tables - mean[:, None]) / std[:, None]
    else:
        step.read("mean", _anything)
        step.read("std", _anything)
        tables = _identity_tables(channels, np.float32 if to_float else np.uint8).tables
    step.require_all_read()
    return LevelTables(tables, swaps_red_blue)


def _identity_tables(channels: int, dtype: type = np.uint8) -> LevelTables:
    return LevelTables(np.tile(_LEVELS.astype(dtype), (channels, 1)))


def _read_numbers(step: StepReader, name: str, *counts: int) -> NDArray[np.float32]:
    def accepts(values: object) -> bool:
        return (
            isinstance(values, list | tuple)
            and len(values) in counts
            and all(isinstance(value, int | float) and (value or name == "mean") for value in values)
        )

    return np.array(step.read(name, accepts), np.float32)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_pair_of(accepts: Accepts, value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(accepts, value))


def _one_of(*choices: object) -> Accepts:
    return lambda value: value in choices


def _anything(_value: object) -> bool:
    return True


def _is_flag(value: object) -> bool:
    return value in (False, True)
