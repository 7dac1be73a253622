"""Integers that stand for real numbers, as in ONNX, TFLite and RKNN."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import UsageError

_LARGEST_ZERO_POINT = 65_535


@dataclass(frozen=True)
class Quantisation:
    """real = (integer - zero_point) x scale."""

    scale: float
    zero_point: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read SCALE,ZERO_POINT."""
        scale, _, zero_point = text.partition(",")
        try:
            parsed = cls(float(scale), int(zero_point))
        except ValueError:
            parsed = cls(math.nan, 0)
        if not (1e-30 < parsed.scale < 1e30 and abs(parsed.zero_point) <= _LARGEST_ZERO_POINT):
            raise UsageError(f"{text!r} is not a scale above 0 and a whole zero point, such as 0.0187,-14.")
        return parsed

    def __str__(self) -> str:
        return f"{np.float32(self.scale)!s},{self.zero_point}"

    def to_real(self, integers: NDArray[Any]) -> NDArray[np.float32]:
        return (integers.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def to_integers(self, real: NDArray[Any], dtype: str) -> NDArray[Any]:
        """Round halves to even and saturate, as ONNX's QuantizeLinear does."""
        limits = np.iinfo(dtype)
        rounded = np.rint(real.astype(np.float32) / np.float32(self.scale)) + self.zero_point
        return np.asarray(rounded.clip(limits.min, limits.max), dtype)
