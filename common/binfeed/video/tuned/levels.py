"""Normalisation as a table of the 256 levels of each channel, by the reference's own arithmetic."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from binfeed.video.tuned.steps import NotCoveredError, Step, anything, is_flag, one_of

_LEVELS = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True)
class Levels:
    """`tables` is [the tensor's channels, 256]. With `swaps`, red and blue change places first."""

    tables: NDArray[Any]
    swaps: bool = False


def unchanged(channels: int, dtype: type = np.uint8) -> Levels:
    return Levels(np.tile(_LEVELS.astype(dtype), (channels, 1)))


def from_normalize(step: Step, is_flow: bool, channels: int) -> Levels:
    """mmaction2 0.x. `channels` may be those of several frames."""
    colours = 2 if is_flow else 3
    mean, std = (_numbers(step, name, colours) for name in ("mean", "std"))
    swaps = step.read("to_bgr", is_flag, False) and not is_flow
    step.read("adjust_magnitude", one_of(False) if is_flow else is_flag, False)
    if is_flow:
        tables = (_LEVELS.astype(np.float32) - mean[:, None]) / std[:, None]
    else:
        picture = np.repeat(_LEVELS.astype(np.float32), 3).reshape(1, 256, 3)
        cv2.subtract(picture, mean.astype(np.float64)[None], picture)
        cv2.multiply(picture, 1 / std.astype(np.float64)[None], picture)
        tables = picture[0].T
    return Levels(np.ascontiguousarray(np.tile(tables, (channels // colours, 1))), swaps)


def from_preprocessor(step: Step, layout: str, channels: int) -> Levels:
    """mmaction2 1.x. torch and numpy round a subtraction and a division of float32 alike."""
    if step.kind != "ActionDataPreprocessor":
        raise NotCoveredError(step.kind)
    step.read("blending", anything)  # for training only
    swaps = step.read("to_rgb", is_flag if channels == 3 else one_of(False), False)
    to_float = step.read("to_float32", is_flag, True)
    has_mean = step.written.get("mean") is not None
    fitting = one_of("NCTHW", "MIX2d3d") if layout == "NCTHW" else one_of("NCHW")
    step.read("format_shape", fitting if has_mean or swaps else anything, "NCHW")
    if has_mean:
        mean, std = (_numbers(step, name, channels, 1) for name in ("mean", "std"))
        tables = (unchanged(channels, np.float32).tables - mean[:, None]) / std[:, None]
    else:
        step.read("mean", anything)
        step.read("std", anything)
        tables = unchanged(channels, np.float32 if to_float else np.uint8).tables
    step.require_all_read()
    return Levels(tables, swaps)


def _numbers(step: Step, name: str, *counts: int) -> NDArray[np.float32]:
    def accepts(values: object) -> bool:
        return (
            isinstance(values, list | tuple)
            and len(values) in counts
            and all(isinstance(value, int | float) and (value or name == "mean") for value in values)
        )

    return np.array(step.read(name, accepts), np.float32)
