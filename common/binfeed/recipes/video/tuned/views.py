"""mmaction2's Resize, and where its crops lie. Sizes are (width, height)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

from binfeed.errors import BrokenSampleError
from binfeed.recipes.video.tuned.steps import Step, is_count, is_flag, is_pair_of, one_of

CROPS = ("CenterCrop", "ThreeCrop", "TenCrop")
Size = tuple[int, int]

_INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}


class Resize:
    def __init__(self, step: Step) -> None:
        step.read("lazy", one_of(False), False)
        self._keeps_ratio = step.read("keep_ratio", is_flag, True)
        self._scale = step.read("scale", self._is_scale)
        self._interpolation = _INTERPOLATIONS[
            step.read("interpolation", one_of(*_INTERPOLATIONS), "bilinear")
        ]

    def _is_scale(self, scale: object) -> bool:
        if not self._keeps_ratio:
            return is_pair_of(is_count, scale)
        if isinstance(scale, float):
            return 0 < scale < math.inf
        return scale != (-1, -1) and is_pair_of(lambda edge: is_count(edge) or edge in (-1, math.inf), scale)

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
    rows: slice
    columns: slice
    mirrored: bool = False


@dataclass(frozen=True)
class Crop:
    kind: str
    size: Size

    @classmethod
    def of(cls, step: Step) -> "Crop":
        if step.kind == "CenterCrop":
            step.read("lazy", one_of(False), False)
        size = step.read("crop_size", lambda size: is_count(size) or is_pair_of(is_count, size))
        return cls(step.kind, size if isinstance(size, tuple) else (size, size))

    def views(self, frame: Size) -> list[View]:
        """In mmaction2's order. Each view holds every frame before the next begins."""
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
