"""The objects that are labelled in a picture, and how boxes are drawn on one."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # every script imports this, and --help loads no NumPy
    import numpy as np
    from numpy.typing import NDArray

Colour = tuple[int, int, int]


class Box(NamedTuple):
    """An object's class, and where it lies.

    Attributes:
        area: COCO's own, which is its mask's. Without it, the box's decides whether the object is small.
        crowd: Marks COCO's crowds and VOC's difficult objects. Detections within one count neither way.
    """

    label: int
    left: float
    top: float
    width: float
    height: float
    area: float | None = None
    crowd: bool = False


class Objects(NamedTuple):
    """All that is labelled in one picture. One without boxes is background.

    Attributes:
        size: The picture's height and width, if the labels state them.
        image_id: The picture's id in COCO's JSON.
        normalized: Whether the boxes are shares of the picture's sides, as YOLO's are, and not pixels.
    """

    boxes: tuple[Box, ...]
    size: tuple[int, int] | None = None
    image_id: int | str | None = None
    normalized: bool = False

    def in_pixels(self, height: int, width: int) -> tuple[Box, ...]:
        """Give the boxes in the pixels of a picture of this size."""
        if not self.normalized:
            return self.boxes
        return tuple(
            box._replace(
                left=box.left * width,
                top=box.top * height,
                width=box.width * width,
                height=box.height * height,
            )
            for box in self.boxes
        )


def draw_boxes(
    picture: "NDArray[np.uint8]", boxes: Iterable[tuple[Sequence[float], str, Colour]]
) -> "NDArray[np.uint8]":
    """Give a copy of an RGB picture with outlines on it. A box is its corners, its caption and its colour."""
    import numpy as np
    from PIL import Image, ImageDraw

    image = Image.fromarray(picture)
    pen, thickness = ImageDraw.Draw(image), max(1, round(max(image.size) / 240))
    for corners, caption, colour in boxes:
        left, top, right, bottom = np.clip(corners, 0, np.tile(image.size, 2) - 1).tolist()
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=thickness)
        pen.text((left + 2, top), caption, colour, font_size=10 * thickness, stroke_width=1, stroke_fill=0)
    return np.asarray(image)
