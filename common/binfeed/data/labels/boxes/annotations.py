"""What every reader of boxes gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from binfeed.core.boxes import Box, Objects
from binfeed.core.errors import MISSING
from binfeed.data.labels.dataset import BAD_ENTRY, Fault

NO_PICTURE = Fault(MISSING, "missing")
"""The `objects` of an entry whose reader has looked for its picture in vain."""


class Entry(NamedTuple):
    """One picture's labels. `place` is where they are written, and `name` is the picture's."""

    place: str
    name: str
    objects: Objects | Fault


@dataclass(frozen=True)
class Annotations:
    """The boxes of a dataset. A box's label indexes `class_names` and `class_ids`, where there are any.

    `is_sorted` says that only sorting the names numbers them, and `is_unicode` that their text is sure.
    """

    entries: Sequence[Entry]
    class_names: tuple[str, ...] = ()
    class_ids: tuple[int, ...] = ()
    is_sorted: bool = False
    is_unicode: bool = True


def checked(box: Box, place: str) -> Box | Fault:
    """Give the box, if it has an area. That may be 0, as in a few of COCO's own."""
    if not all(map(math.isfinite, (box.left, box.top, box.width, box.height, box.area or 0))):
        return Fault(BAD_ENTRY, f"{place} has a box whose place or size is not a number")
    if min(box.width, box.height) < 0:
        return Fault(BAD_ENTRY, f"{place} has a box of negative size, {box.width:g} x {box.height:g}")
    return box


def with_boxes(picture: Objects, found: Sequence[Box | Fault]) -> Objects | Fault:
    """Give the picture with these boxes, or the first fault among them."""
    boxes = tuple(each for each in found if isinstance(each, Box))
    return next((each for each in found if isinstance(each, Fault)), picture._replace(boxes=boxes))


def stated_size(height: float | None, width: float | None) -> tuple[int, int] | None:
    """Give a picture's size. Tools write 0 where they do not know it."""
    return (round(height), round(width)) if height and width and 0 < height * width < math.inf else None
