"""A sample as it travels from its dataset to the task that scores it."""

from typing import NamedTuple, TypeAlias

Target: TypeAlias = int
"""What a model should give for a sample: its class."""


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


class Sample(NamedTuple):
    """`source` is its path within the dataset. Only an image recipe gives it a geometry."""

    source: str
    target: Target | None
    geometry: Geometry | None = None
