"""A sample as it travels from its dataset to the task that scores it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from binfeed.core.boxes import Objects
from binfeed.core.checked_json import from_json

if TYPE_CHECKING:  # --help loads no NumPy
    import numpy as np
    from numpy.typing import NDArray

CHECKSUM = "[0-9a-f]{32}"


@dataclass(frozen=True)
class TargetFile:
    """A picture that a model should give. `path` is where its bytes lie now, and is never stored."""

    name: str = field(compare=False)
    checksum: str
    path: Path = field(default=Path(), compare=False)


@dataclass(frozen=True)
class Mask(TargetFile):
    """A picture whose values are classes.

    Attributes:
        ignore: The value that does not count.
        offset: What is added to the others. Those that fall below 0 do not count.
        classes: Pairs of a value and its class. If there are any, no other value counts.
    """

    ignore: int | None = None
    offset: int = 0
    classes: tuple[tuple[int, int], ...] = ()


Target: TypeAlias = int | Objects | TargetFile
"""What a model should give for a sample: its class, its boxes, its mask or a picture."""

_FILE_KEYS = {Mask: "mask", TargetFile: "picture"}


class Geometry(NamedTuple):
    """A picture's size as it was decoded, and the box that all of it takes in the tensor's pixels.

    A crop makes the box overhang the tensor, so `top` and `left` may be negative.
    """

    height: int
    width: int
    top: float
    left: float
    box_height: float
    box_width: float

    def to_tensor(self, corners: "NDArray[Any]") -> "NDArray[Any]":
        """Turn corners [..., left top right bottom] in the picture's pixels into the tensor's."""
        moved: NDArray[Any] = corners * self._scales + (self.left, self.top) * 2
        return moved

    def to_picture(self, corners: "NDArray[Any]") -> "NDArray[Any]":
        moved: NDArray[Any] = (corners - (self.left, self.top) * 2) / self._scales
        return moved

    @property
    def _scales(self) -> tuple[float, ...]:
        return (self.box_width / self.width, self.box_height / self.height) * 2


class Sample(NamedTuple):
    """`source` is its path within the dataset. Only an image recipe gives it a geometry."""

    source: str
    target: Target | None
    geometry: Geometry | None = None


def class_labels(targets: Iterable[Target | None]) -> "NDArray[np.int64] | None":
    """Give each sample's class, or None unless every target is one."""
    import numpy as np

    labels = list(targets)
    return np.array(labels, np.int64) if all(isinstance(each, int) for each in labels) else None


def target_keys(target: Target | None) -> dict[str, Any]:
    """Give a target as the keys of a line in samples.jsonl."""
    if isinstance(target, Objects):
        return {"label": None, "objects": target._asdict()}
    if isinstance(target, TargetFile):
        stored = {key: value for key, value in vars(target).items() if key != "path"}
        return {"label": None, _FILE_KEYS[type(target)]: stored}
    return {"label": target}


def pop_target(line: dict[str, Any]) -> Target | None:
    """Take the `target_keys` out of a line, and give their target."""
    label = line.pop("label")
    for kind, key in _FILE_KEYS.items():
        if key in line:
            file = from_json(kind, line.pop(key))
            if not re.fullmatch(CHECKSUM, file.checksum):  # it names a file in the set
                raise ValueError(f"{file.checksum!r:.40} is no checksum")
            return file
    objects: Mapping[str, Any] | None = line.pop("objects", None)
    if objects is None:
        return label if type(label) is int else from_json(type(None), label)
    return from_json(Objects, [objects[name] for name in Objects._fields])
