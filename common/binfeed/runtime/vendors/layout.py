"""Works out how a file's values divide into samples and views, their shape, and for raw bytes their type."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import IMAGENET_CLASSES
from binfeed.batches.reader import BatchSet
from binfeed.core.boxes import Objects
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import TargetFile
from binfeed.core.text import counted
from binfeed.runtime.vendors.formats import BadOutputError, FaultKind, Values
from binfeed.runtime.vendors.matching import FoundOutput, Span

_USUAL_RAW_TYPES = ("float32", "float16")


class UnclearLayoutError(BinfeedError):
    """A file that may be whole fits no layout or several, so the user must say how to read it."""


class Layout(NamedTuple):
    """How an output is stored: a sample has `views` arrays of `shape`. Only scores have several views."""

    dtype: np.dtype[Any]
    views: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of values in one view."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        sides = "".join(f"{side:,} x " for side in self.shape)
        views = f"{self.views:,} views x " if self.views > 1 else ""
        return f"{views}{sides}{self.dtype}"


class OutputHints:
    """What narrows the choice of layout, from the file type, the user's flags and the set."""

    def __init__(self, output: FoundOutput, batch_set: BatchSet) -> None:
        self.raw, self.dtype = output.file_type.raw, output.dtype
        self.shape, self.classes = output.shape, output.classes
        self.highest_label = 0 if batch_set.labels is None else int(batch_set.labels.max())
        self.most_views = batch_set.sample_shape[0] if batch_set.is_video else 1
        has_classes = not any(isinstance(target, Objects | TargetFile) for target in batch_set.targets)
        self._set_classes = len(batch_set.class_names) if has_classes else 0

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of values to expect, if any. An ImageNet model may add a background class."""
        if self.shape:
            return (math.prod(self.shape),)
        if self.classes:
            return (self.classes,)
        if self._set_classes == IMAGENET_CLASSES:
            return (IMAGENET_CLASSES, IMAGENET_CLASSES + 1)
        return (self._set_classes,) if self._set_classes else ()


def find_layout(values: Values, file_name: str, span: Span, hints: OutputHints) -> Layout:
    """Find the one layout that fits a file, or raise BadOutputError or UnclearLayoutError."""
    possible = list(dict.fromkeys(_possible_layouts(values, span, hints)))
    if values.width and not hints.shape:
        return _stated_layout(values, span, hints, possible)
    fitting = [each for each in possible if each.size in hints.sizes]
    is_sure = hints.dtype or not hints.raw or span.padded_rows == 1
    if not (fitting or hints.classes or hints.shape) and len(possible) == 1 and is_sure:
        return possible[0]
    if not hints.sizes:
        fitting = [each for each in possible if each.size > max(hints.highest_label, 1)] or possible
    if len(fitting) == 1:
        return fitting[0]._replace(shape=hints.shape or fitting[0].shape)
    held = f"{_size_in_words(values, hints.raw)} for {counted(span.rows, 'sample')}"
    if not possible:
        raise BadOutputError(f"{held}, which does not divide evenly", FaultKind.SHORT)
    raise UnclearLayoutError(f"{file_name} has {held}, {_choices_and_flags(hints, fitting, possible)}")


def _stated_layout(values: Values, span: Span, hints: OutputHints, possible: Sequence[Layout]) -> Layout:
    """Give the layout of a file that states its shape: rows of scores, or else what follows its rows."""
    assert values.width
    if hints.classes not in (None, values.width):
        raise BadOutputError(f"rows of {values.width:,} values, and --classes is {hints.classes:,}")
    if rows := [each for each in possible if each.size == values.width]:
        return rows[0]
    # Where the rows divide in no way, `sample_rows` tells how many are lacking.
    return Layout(_native_dtype(values), 1, _after_rows(values.array.shape, span) or (values.width,))


def _after_rows(shape: tuple[int, ...], span: Span) -> tuple[int, ...] | None:
    """Give the axes after those that count the span's rows. A file for one sample may have no such axis."""
    for axes, rows in enumerate(accumulate(shape, operator.mul), 1):
        if span.rows <= rows <= span.padded_rows:
            return shape[axes:]
    return shape if span.padded_rows == 1 else None


def sample_rows(values: Values, span: Span, layout: Layout, hints: OutputHints) -> NDArray[Any]:
    """Shape a file's values as [samples, views, *shape] without the padding, or raise BadOutputError."""
    raw = hints.raw
    if values.width and not hints.shape:
        if len(layout.shape) == 1 and values.width != layout.size:
            raise BadOutputError(f"rows of {values.width:,} values, and the other files have {layout.size:,}")
        if len(layout.shape) > 1 and values.array.shape[-len(layout.shape) :] != layout.shape:
            raise BadOutputError(f"the shape {list(values.array.shape)}, and the others' rows are {layout}")
    if not raw and _native_dtype(values) != layout.dtype:
        raise BadOutputError(f"{_native_dtype(values)}, and the other files are {layout.dtype}")
    sample_size = layout.views * layout.size * (layout.dtype.itemsize if raw else 1)
    rows, rest = divmod(values.array.size, sample_size)
    if rest or not span.rows <= rows <= span.padded_rows:
        raise BadOutputError(
            f"{_size_in_words(values, raw)}, where {counted(span.rows, 'sample')} of {layout} "
            f"would be {span.rows * sample_size:,}",
            FaultKind.TOO_LONG if rows >= span.padded_rows else FaultKind.SHORT,
        )
    array = values.array.view(layout.dtype.newbyteorder("<")) if raw else values.array
    return array.reshape(rows, layout.views, *layout.shape)[: span.rows]


def _possible_layouts(values: Values, span: Span, hints: OutputHints) -> Iterator[Layout]:
    """Yield each layout of flat rows into which the values divide evenly, with padding or without."""
    raw_types = map(np.dtype, [hints.dtype] if hints.dtype else _USUAL_RAW_TYPES)
    # A clip is a whole number of a video's views.
    most_views = 1 if hints.shape else hints.most_views
    view_counts = [views for views in range(1, most_views + 1) if most_views % views == 0]
    for dtype in raw_types if hints.raw else [_native_dtype(values)]:
        for rows in (span.padded_rows, span.rows):
            for views in view_counts:
                width, rest = divmod(values.array.size, rows * views * (dtype.itemsize if hints.raw else 1))
                if not rest and (width > 1 or views == 1):
                    yield Layout(dtype, views, (width,))


def _choices_and_flags(hints: OutputHints, fitting: Sequence[Layout], possible: Sequence[Layout]) -> str:
    """Say which layouts are open, and which flags would settle it."""
    choices = fitting or possible
    types = len({each.dtype for each in choices})
    flags = []
    if hints.raw and not hints.dtype and (types > 1 or not fitting):
        flags.append("--dtype with the outputs' type")
    if not (hints.classes or hints.shape) and (types < len(choices) or not fitting):
        flags.append("--classes with the number of classes that the model scores, or --shape")
    readings = f"so a sample may be {' or '.join(map(str, choices[:4]))}"
    if len(choices) > 4:
        readings += " and so on"
    if fitting:
        return f"{readings}. Pass {', and '.join(flags) or '--batches a set with full batches'}."
    way_out = (
        f"If the file is whole, pass {', and '.join(flags)}." if flags else "Check the file and the options."
    )
    return f"{readings}, and not the {hints.sizes[0]:,} values expected. {way_out}"


def _size_in_words(values: Values, raw: bool) -> str:
    return counted(values.array.size, "byte" if raw else "value")


def _native_dtype(values: Values) -> np.dtype[Any]:
    return values.array.dtype.newbyteorder("=")
