"""Works out how a file's values divide into samples, views and classes, and for raw bytes their type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted
from binfeed.evaluate.metrics.classification import IMAGENET_CLASSES
from binfeed.vendors.formats import BadOutputError, Values
from binfeed.vendors.parts import Part

_USUAL_RAW_TYPES = ("float32", "float16")


class UnclearLayoutError(BinfeedError):
    """The file may be whole, and only the user can say how to read it. The message follows "FILE has"."""


class Layout(NamedTuple):
    """A sample has `views` rows of `width` scores."""

    dtype: np.dtype[Any]
    views: int
    width: int

    def __str__(self) -> str:
        return f"{f'{self.views:,} views x ' * (self.views > 1)}{self.width:,} x {self.dtype}"


@dataclass(frozen=True, kw_only=True)
class OutputHints:
    """`set_classes` is 0 where the set lists none. `dtype` and `classes` are the user's word."""

    raw: bool
    dtype: str | None
    classes: int | None
    set_classes: int
    highest_label: int
    most_views: int

    @property
    def widths(self) -> tuple[int, ...]:
        if self.classes:
            return (self.classes,)
        if self.set_classes == IMAGENET_CLASSES:
            return (IMAGENET_CLASSES, IMAGENET_CLASSES + 1)
        return (self.set_classes,) if self.set_classes else ()


def find_layout(values: Values, part: Part, known: OutputHints) -> Layout:
    """The only layout that fits. Raises BadOutputError or UnclearLayoutError where there is no such one."""
    if values.width == 1 or (not known.raw and not values.width and values.array.size == part.rows):
        raise BadOutputError("one value a sample: save the class scores, not the class number")
    if values.width and known.classes not in (None, values.width):
        raise BadOutputError(f"rows of {values.width:,} values, and --classes is {known.classes:,}")
    possible = list(dict.fromkeys(_layouts(values, part, known)))
    if values.width:
        # Where the rows divide in no way, `sample_rows` tells how many are lacking.
        fitting = [each for each in possible if each.width == values.width]
        return fitting[0] if fitting else Layout(_native(values), 1, values.width)
    fitting = [each for each in possible if each.width in known.widths]
    if not fitting and not known.classes and len(possible) == 1 and part.most_rows == 1:
        return possible[0]
    if not known.widths:
        fitting = [each for each in possible if each.width > known.highest_label] or possible
    if len(fitting) == 1:
        return fitting[0]
    held = f"{_amount(values, known.raw)} for {counted(part.rows, 'sample')}"
    if not possible:
        raise BadOutputError(f"short: {held}, which does not divide evenly")
    raise UnclearLayoutError(f"{held}, {_doubt(known, fitting, possible)}")


def sample_rows(values: Values, part: Part, layout: Layout, raw: bool) -> NDArray[Any]:
    """[samples, views, width], without padding. Raises BadOutputError if the file holds anything else."""
    if values.width not in (None, layout.width):
        raise BadOutputError(f"rows of {values.width:,} values, and the other files have {layout.width:,}")
    if not raw and _native(values) != layout.dtype:
        raise BadOutputError(f"{_native(values)}, and the other files are {layout.dtype}")
    a_sample = layout.views * layout.width * (layout.dtype.itemsize if raw else 1)
    rows, rest = divmod(values.array.size, a_sample)
    if rest or not part.rows <= rows <= part.most_rows:
        fault = "too long" if rows >= part.most_rows else "short"
        raise BadOutputError(
            f"{fault}: {_amount(values, raw)}, where {counted(part.rows, 'sample')} of {layout} "
            f"would be {part.rows * a_sample:,}"
        )
    array = values.array.view(layout.dtype.newbyteorder("<")) if raw else values.array
    return array.reshape(rows, layout.views, layout.width)[: part.rows]


def _layouts(values: Values, part: Part, known: OutputHints) -> Iterator[Layout]:
    raw_types = map(np.dtype, [known.dtype] if known.dtype else _USUAL_RAW_TYPES)
    # A clip is a whole number of a video's views.
    view_counts = [views for views in range(1, known.most_views + 1) if known.most_views % views == 0]
    for dtype in raw_types if known.raw else [_native(values)]:
        for rows in (part.most_rows, part.rows):
            for views in view_counts:
                width, rest = divmod(values.array.size, rows * views * (dtype.itemsize if known.raw else 1))
                if width > 1 and not rest:
                    yield Layout(dtype, views, width)


def _doubt(known: OutputHints, fitting: Sequence[Layout], possible: Sequence[Layout]) -> str:
    choices = fitting or possible
    types = len({each.dtype for each in choices})
    flags = []
    if known.raw and not known.dtype and (types > 1 or not fitting):
        flags.append("--dtype with the outputs' type")
    if not known.classes and (types < len(choices) or not fitting):
        flags.append("--classes with the number of classes that the model scores")
    readings = f"so a sample may be {' or '.join(map(str, choices[:4]))}{' and so on' * (len(choices) > 4)}"
    if fitting:
        return f"{readings}. Pass {', and '.join(flags) or '--batches a set with full batches'}."
    way_out = (
        f"If the file is whole, pass {', and '.join(flags)}." if flags else "Check the file and the options."
    )
    return f"{readings}, and not the {known.widths[0]:,} scores expected. {way_out}"


def _amount(values: Values, raw: bool) -> str:
    return counted(values.array.size, "byte" if raw else "value")


def _native(values: Values) -> np.dtype[Any]:
    return values.array.dtype.newbyteorder("=")
