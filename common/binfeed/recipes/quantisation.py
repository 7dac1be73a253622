"""Integers that stand for real numbers, as in ONNX, TFLite and RKNN."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from binfeed.core.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LARGEST_ZERO_POINT = 65_535
_NOT_A_PAIR = "is not a scale above 0 and a whole zero point, such as 0.0187,-14."


@dataclass(frozen=True)
class Quantisation:
    """real = (integer - zero_point) x scale."""

    scale: float
    zero_point: int

    def __post_init__(self) -> None:
        if not (1e-30 < self.scale < 1e30 and abs(self.zero_point) <= _LARGEST_ZERO_POINT):
            raise UsageError(f"{self.scale:g},{self.zero_point} {_NOT_A_PAIR}")
        import numpy as np  # every script's --help imports this module

        # The shortest form of its float32, so that a model's scale and the printed one are equal.
        object.__setattr__(self, "scale", float(str(np.float32(self.scale))))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read SCALE,ZERO_POINT."""
        scale, _, zero_point = text.partition(",")
        try:
            return cls(float(scale), int(zero_point))
        except ValueError:
            raise UsageError(f"{text!r} {_NOT_A_PAIR}") from None

    def __str__(self) -> str:
        return f"{self.scale},{self.zero_point}"

    def to_real(self, integers: "NDArray[Any]") -> "NDArray[Any]":
        real: NDArray[Any] = (integers.astype("float32") - self.zero_point) * self.scale
        return real

    def to_integers(self, real: "NDArray[Any]", dtype: Any) -> "NDArray[Any]":
        """Round halves to even and saturate, as ONNX's QuantizeLinear does."""
        import numpy as np

        rounded: NDArray[Any] = (real.astype("float32") / self.scale).round() + self.zero_point
        return rounded.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
