"""Reproduces the pipeline steps of mmaction2 0.24.1, using those of 1.x where they give the same bytes."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.recipes.openmmlab.samplers import SAMPLERS, build_sampler
from binfeed.recipes.openmmlab.video_steps import Results, Step, library_step

_PACKING = {"Collect", "ToTensor", "ToDataContainer"}
_UNCHANGED = {
    "CenterCrop", "ColorJitter", "DecordDecode", "Flip", "Fuse", "MultiScaleCrop", "OpenCVDecode",
    "OpenCVInit", "PyAVDecode", "PyAVInit", "RandomCrop", "RandomRescale", "RandomResizedCrop", "Resize",
    "TenCrop", "ThreeCrop", "Transpose",
}  # fmt: skip


def legacy_step(step: Mapping[str, Any]) -> Step:
    """Build a step that gives 0.x's bytes. Packing steps do nothing, so the tensor stays in `imgs`."""
    kind = step["type"]
    if kind in SAMPLERS:
        return build_sampler(step, "0.x")
    if kind in _PACKING:
        return lambda results: results
    if kind == "Normalize":
        return _normalize(step)
    if kind == "FormatShape":
        return _format_shape(step)
    if kind == "DecordInit":
        return _open_with_decord(step.get("num_threads", 1))
    built = library_step(step)
    if kind == "RawFrameDecode":
        return lambda results: _with_flow_in_planes(built(results))
    if kind not in _UNCHANGED and type(built).__module__.startswith(("mmaction.", "mmcv.")):
        raise BinfeedError(
            f"binfeed cannot give the bytes of mmaction2 0.x for the step {printable(kind)}. "
            "Give a 1.x config, whose steps all run."
        )
    return built


def _open_with_decord(threads: int) -> Step:
    """Build 0.x's DecordInit, which unlike 1.x's adds no .mp4 to a name without an extension."""

    def open_video(results: Results) -> Results:
        from decord import VideoReader

        reader = VideoReader(io.BytesIO(Path(results["filename"]).read_bytes()), num_threads=threads)
        return results | {"video_reader": reader, "total_frames": len(reader)}

    return open_video


def _with_flow_in_planes(results: Results) -> Results:
    """Split flow into x and y images, as 0.x holds it until Normalize. Its Flip inverts every other image."""
    if results["modality"] == "Flow":
        results["imgs"] = [frame[..., axis].copy() for frame in results["imgs"] for axis in (0, 1)]
    return results


def _format_shape(step: Mapping[str, Any]) -> Step:
    """Build 0.x's FormatShape, which stacks a clip's frames by the format's name, not by the modality."""
    is_stacked = step.get("input_format") == "NCHW_Flow"
    built = library_step({**step, "input_format": "NCHW"} if is_stacked else step)
    return lambda results: built(results | {"modality": "Flow" if is_stacked else "RGB"})


def _normalize(step: Mapping[str, Any]) -> Step:
    try:
        return _Normalize(**{key: value for key, value in step.items() if key != "type"})
    except TypeError as error:
        raise BinfeedError(f"Cannot build the step Normalize: {printable(error)}. Correct it.") from error


@dataclass(frozen=True)
class _Normalize:
    """0.x's Normalize step, which 1.x replaced with the data preprocessor."""

    mean: Sequence[float]
    std: Sequence[float]
    to_bgr: bool = False
    adjust_magnitude: bool = False

    def __call__(self, results: Results) -> Results:
        from mmcv import imnormalize_

        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        images: NDArray[np.float32] = np.array(results["imgs"], np.float32, order="C")
        if results["modality"] == "Flow":
            images = (np.stack([images[0::2], images[1::2]], axis=-1) - mean) / std
            if self.adjust_magnitude:
                images *= results["scale_factor"]
        else:
            for image in images:
                imnormalize_(image, mean, std, self.to_bgr)
        return results | {"imgs": images}
