"""Finds the sound pictures that come out blank or clipped as 8-bit RGB, which count as broken samples.

They are never rescaled, since the reference pipeline does not rescale them either.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
from PIL import Image

from binfeed.core.doubts import BLANK_PICTURES, accepted, doubt
from binfeed.core.errors import BrokenSampleError

Inspect = Callable[[Image.Image], None]
"""Is shown a picture before it becomes 8-bit RGB, unless it is grey or RGB already."""

_WHITE_16_BIT = 65_535


def loss_check(*, scales_16_bit: bool = False) -> Inspect | None:
    """Give the check that refuses such pictures, or None, with a caveat, if they are accepted.

    Call it on the command's own thread. The check can be pickled. The caveat names no picture, because it
    is part of a set's plan, which every shard must agree on before any picture is decoded.

    Args:
        scales_16_bit: Whether the decoder scales 16 bits to 8, as OpenCV's does. Pillow's clips them.
    """
    if BLANK_PICTURES not in accepted():
        return partial(_refuse_loss, scales_16_bit=scales_16_bit)
    doubt(BLANK_PICTURES, "Any picture that comes out blank or clipped as 8-bit RGB is kept.", "Convert it")
    return None


def _refuse_loss(image: Image.Image, *, scales_16_bit: bool) -> None:
    if loss := _loss_of(image, scales_16_bit):
        kind, cause = loss
        way_out = f"--accept {BLANK_PICTURES} keeps it"
        raise BrokenSampleError(kind, f"comes out {kind} as 8-bit RGB: {cause} ({way_out})")


def _loss_of(image: Image.Image, scales_16_bit: bool) -> tuple[str, str] | None:
    """Give "blank" or "clipped" and the cause, or None for a picture that keeps its content."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        low, high = float(values.min()), float(values.max())
        if image.mode != "F" and high == _WHITE_16_BIT and np.isin(values, (0, _WHITE_16_BIT)).all():
            return None  # pure black and white stay what they are
        span = f"its values run from {low:g} to {high:g}"
        step = 256 if scales_16_bit and image.mode != "F" else 1
        if low < high < 2 * step or high > low >= 255 * step:
            return "blank", span
        if not 0 <= low <= high < 256 * step:
            return "clipped", span
    elif image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        *colours, alpha = (low < high for low, high in cast(tuple[tuple[int, int], ...], rgba.getextrema()))
        if alpha and not any(colours):
            return "blank", "it is drawn in its alpha channel, which is dropped"
    return None
