"""Reads a pipeline's steps strictly, and works out where its Resize and crops lie."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

from binfeed.core.errors import BrokenSampleError

Accepts = Callable[[Any], bool]


class NotCoveredError(Exception):
    """The tuned path cannot promise mmaction2's bytes. The message is a phrase that names the step."""


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


def is_pair_of(accepts: Accepts, value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(accepts, value))


def one_of(*choices: object) -> Accepts:
    return lambda value: value in choices


def anything(_value: object) -> bool:
    return True


is_flag = one_of(False, True)


class Step:
    def __init__(self, step: Mapping[str, Any]) -> None:
        self.written = dict(step)
        self._unread = dict(step)
        kind = self._unread.pop("type", None)
        self.kind = kind if isinstance(kind, str) else repr(kind)
        self.read("_scope_", one_of("mmaction"), "mmaction")  # mmengine marks what a base with `::` gave

    def read(self, name: str, accepts: Accepts, default: Any = None) -> Any:
        """`default` is mmaction2's, and has to be accepted too."""
        value = self._unread.pop(name, default)
        if not accepts(value):
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")
        return value

    def require_all_read(self) -> None:
        for name, value in self._unread.items():
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")


class Steps:
    """A pipeline, consumed from its start."""

    def __init__(self, pipeline: Sequence[Mapping[str, Any]]) -> None:
        self._left = [Step(step) for step in pipeline]
        self._taken: list[Step] = []

    def take_if(self, *kinds: str) -> Step | None:
        if not self._left or self._left[0].kind not in kinds:
            return None
        self._taken.append(self._left.pop(0))
        return self._taken[-1]

    def take(self, *kinds: str) -> Step:
        if step := self.take_if(*kinds):
            return step
        raise NotCoveredError(self._left[0].kind if self._left else f"a pipeline without {kinds[0]}")

    def require_all_read(self) -> None:
        if self._left:
            raise NotCoveredError(self._left[0].kind)
        for step in self._taken:
            step.require_all_read()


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
