"""A model's inputs beside the batch, whose values follow from each picture's geometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Geometry
from binfeed.runtime.models.model import TensorSpec

_MOST_CHANNELS = 4
_LEAST_AXES = {"size": 2, "size-wh": 2, "scale": 1, "mask": 3}  # with the batch's


@dataclass(frozen=True)
class FurtherInput:
    """An input that --input has given a `kind`. `batch_size` is that of the model's main input, if fixed."""

    spec: TensorSpec
    kind: str
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.kind == "mask":
            fits = len(self._long_sides) == 2
        else:
            fits = self._long_sides in ([2], [None]) or (self.kind == "scale" and not self._long_sides)
        if not fits or self.spec.dtype.kind not in "fiub":
            raise self._refusal("has no place for it", "Give it another kind")

    @property
    def name(self) -> str:
        return self.spec.name

    def shape(self, batch_shape: Sequence[int]) -> tuple[int, ...]:
        """Give its shape beside such a batch."""
        if batch_shape[0] > 1 and not self._has_batch_axis:
            raise self._refusal("holds it for one picture", "Pass --batch-size 1")
        usual = iter(_tensor_size(batch_shape) if self.kind == "mask" else [2])
        shape = [batch_shape[0]] if self._has_batch_axis else []
        for side in self._sides:
            length = 1 if side == 1 else next(usual)
            shape.append(side or length)
        return tuple(shape)

    def values(self, geometries: Sequence[Geometry], batch_shape: Sequence[int]) -> NDArray[Any]:
        """Give the input for a batch of these pictures, in the model's own type and shape."""
        shape, tensor_size = self.shape(batch_shape), _tensor_size(batch_shape)
        exact = np.array([self._of_picture(each, tensor_size) for each in geometries]).reshape(shape)
        values = exact.astype(self.spec.dtype)
        if values.dtype.kind != "f" and (values != exact).any():
            raise self._refusal("cannot hold its values", "Give it another kind")
        return values

    @property
    def _has_batch_axis(self) -> bool:
        shape = self.spec.shape
        return len(shape) >= _LEAST_AXES[self.kind] and shape[0] in (None, self.batch_size)

    @property
    def _sides(self) -> tuple[int | None, ...]:
        return self.spec.shape[1:] if self._has_batch_axis else self.spec.shape

    @property
    def _long_sides(self) -> list[int | None]:
        return [side for side in self._sides if side != 1]

    def _of_picture(self, picture: Geometry, tensor_size: Sequence[int]) -> Any:
        if self.kind == "size":
            return picture.height, picture.width
        if self.kind == "size-wh":
            return picture.width, picture.height
        if self.kind == "mask":
            rows = _covered(picture.top, picture.box_height, tensor_size[0], self._long_sides[0])
            columns = _covered(picture.left, picture.box_width, tensor_size[1], self._long_sides[1])
            return np.outer(rows, columns)
        down, across = picture.box_height / picture.height, picture.box_width / picture.width
        if self._long_sides:
            return down, across
        if abs(down - across) > 1 / picture.height + 1 / picture.width:  # more than each side's rounding
            raise self._refusal("holds one value, and a picture is stretched", "Use --crop-mode letterbox")
        return down if picture.height > picture.width else across

    def _refusal(self, cause: str, way_out: str) -> BinfeedError:
        return BinfeedError(
            f"The input {self.name} is to get the {self.kind}, but {self.spec} {cause}. {way_out}."
        )


def _tensor_size(batch_shape: Sequence[int]) -> Sequence[int]:
    """Give the height and width, whether the channels come first or last."""
    return batch_shape[-2:] if batch_shape[-1] > _MOST_CHANNELS else batch_shape[1:3]


def _covered(start: float, length: float, pixels: int, cells: int | None) -> NDArray[np.bool_]:
    """Say which cells of a side have their centre on the picture. A mask may have fewer cells than pixels."""
    cells = cells or pixels
    centres = (np.arange(cells) + 0.5) * pixels / cells
    return (centres >= start) & (centres < start + length)
