"""inspect-batches: what a batch set holds, its values' ranges, and a contact sheet of it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import readable_name
from binfeed.batches.format import Contents
from binfeed.batches.manifest import REPAIR, read_manifest
from binfeed.batches.reader import BatchSet, open_batches, require_outside_sets
from binfeed.core.boxes import Objects, draw_boxes
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.progress import progress
from binfeed.core.sample import Mask, Sample, Target, TargetFile
from binfeed.core.target_files import IGNORED, draw_target, read_mask
from binfeed.core.text import counted, printable, tensor_type
from binfeed.recipes.recipe import Recipe
from binfeed.reports import contact_sheet
from binfeed.reports.pictures import channel_names, sample_axes, sample_pictures, spread

MOST_BYTES = 500_000_000

_CHUNK_VALUES = 1 << 19
_IMAGES_DRAWN, _VIDEOS_DRAWN = 32, 8
_BOX_COLOUR, _CROWD_COLOUR = (0, 255, 0), (255, 200, 0)


class Channel(NamedTuple):
    """One channel's statistics. `min` to `std` are of its finite values, and None where there are none."""

    name: str
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    infinite: int


@dataclass(frozen=True)
class ValueRanges:
    """The statistics of a set's values. They are `complete` if every sample was read."""

    samples_read: int
    complete: bool
    channels: list[Channel]


class ClassCount(NamedTuple):
    label: int
    name: str | None
    samples: int


@dataclass(frozen=True)
class Inspection:
    """What inspect-batches found. `classes` are all that the set names or uses; `png` shows the `drawn`.

    `boxes` counts those of each class, in a set that has boxes. `background` counts its samples without any.
    """

    batch_set: BatchSet
    contents: Contents
    recipe: Recipe | None
    classes: list[ClassCount]
    unlabelled: int
    values: ValueRanges
    png: Path | None
    drawn: list[int]
    boxes: Counter[int] | None = None
    background: int = 0

    @property
    def noun(self) -> str:
        return _noun(self.recipe)

    @property
    def total_bytes(self) -> int:
        return sum(map(self.contents.settings.file_bytes, self.contents.files))

    @property
    def padded_rows(self) -> int:
        last = self.contents.files[-1]
        return self.contents.settings.stored_rows(last) - last.rows

    def to_json(self) -> dict[str, Any]:
        settings = self.contents.settings.to_json()
        del settings["class_names"]
        classes = [each._asdict() for each in self.classes]
        if self.boxes is not None:
            classes = [each | {"boxes": self.boxes[each["label"]]} for each in classes]
            settings |= {"boxes": self.boxes.total(), "background": self.background}
        return {
            "path": str(self.batch_set.path),
            "identity": self.batch_set.identity,
            "samples": self.batch_set.sample_count,
            "files": len(self.batch_set),
            "bytes": self.total_bytes,
            "subset": None,
            "caveats": [],
            **settings,
            "padded_rows": self.padded_rows,
            "classes": classes,
            "unlabelled": self.unlabelled,
            "skipped": [sample._asdict() for sample in self.contents.skipped],
            "values": {
                "samples_read": self.values.samples_read,
                "complete": self.values.complete,
                "channels": [channel._asdict() for channel in self.values.channels],
            },
            "png": self.png and {"path": str(self.png), "samples": self.drawn},
        }


def inspect_batches(path: Path, *, png: Path | None = None, everything: bool = False) -> Inspection:
    """Count a set's classes, and measure the ranges of its values.

    Args:
        path: The set.
        png: Where to draw its contact sheet, if anywhere.
        everything: Whether to read every sample of a set above MOST_BYTES.
    """
    batch_set = open_batches(path)
    recipe = batch_set.parsed_recipe
    if png:
        require_outside_sets(png, "--png")
        contact_sheet.require_replaceable(png)
    manifest = read_manifest(path)
    targets = batch_set.targets
    pictures = [[box.label for box in each.boxes] for each in targets if isinstance(each, Objects)]
    counts = Counter(each for each in targets if isinstance(each, int))
    counts.update(label for labels in pictures for label in set(labels))
    counts.update(label for each in targets if isinstance(each, Mask) for label in _classes_in(each))
    classes = [
        ClassCount(label, _class_name(batch_set, label), counts[label])
        for label in sorted({*counts, *range(len(batch_set.class_names))})
    ]
    values = _measure_values(batch_set, everything=everything)
    drawn = _draw_sheet(batch_set, recipe, png) if png else []
    found = Inspection(batch_set, manifest.contents, recipe, classes, targets.count(None), values, png, drawn)
    if not pictures:
        return found
    return replace(found, boxes=Counter(chain.from_iterable(pictures)), background=pictures.count([]))


def _classes_in(mask: Mask) -> list[int]:
    try:
        labels = read_mask(mask)
    except BrokenSampleError as error:
        raise BinfeedError(f"The set is damaged: {error.reason}. {REPAIR}") from error
    return list(map(int, np.flatnonzero(np.bincount(labels[labels != IGNORED]))))


def class_title(batch_set: BatchSet, label: int | None) -> str:
    """Name a class as `0 tench`, or as `class 0` where the set has no other name for it."""
    if label is None:
        return "no label"
    name = _class_name(batch_set, label)
    return f"{label} {printable(readable_name(name))}" if name and name != str(label) else f"class {label}"


def _class_name(batch_set: BatchSet, label: int) -> str | None:
    return batch_set.class_names[label] if 0 <= label < len(batch_set.class_names) else None


def _noun(recipe: Recipe | None) -> str:
    return "video" if recipe and recipe.is_video else "image"


def _draw_sheet(batch_set: BatchSet, recipe: Recipe | None, png: Path) -> list[int]:
    drawn = spread(batch_set.sample_count, _VIDEOS_DRAWN if recipe and recipe.is_video else _IMAGES_DRAWN)
    samples = [batch_set.samples[index] for index in drawn]
    captions = [f"{_target_title(batch_set, each.target)}\n{printable(each.source)}" for each in samples]
    title = (
        f"{batch_set.path}: {len(drawn)} of {counted(batch_set.sample_count, _noun(recipe))}, "
        f"{tensor_type(batch_set.dtype, batch_set.sample_shape)}, recipe {recipe and recipe.name}"
    )
    pairs = zip(sample_pictures(batch_set, drawn), samples, strict=True)
    contact_sheet.draw([_with_labels(batch_set, *pair) for pair in pairs], captions, png, title=title)
    return drawn


def _target_title(batch_set: BatchSet, target: Target | None) -> str:
    if isinstance(target, Objects):
        return counted(len(target.boxes), "box", "boxes")
    return printable(target.name) if isinstance(target, TargetFile) else class_title(batch_set, target)


def _with_labels(batch_set: BatchSet, frames: contact_sheet.Picture, sample: Sample) -> contact_sheet.Picture:
    """Draw a sample's boxes or mask where they lie in its tensor, or its target beside it."""
    objects, geometry = sample.target, sample.geometry
    if isinstance(sample.target, TargetFile) and geometry:
        drawn = draw_target(sample.target, geometry, batch_set.picture_size)
        return (
            frames[0] // 2 + drawn // 2 if isinstance(sample.target, Mask) else np.stack([frames[0], drawn])
        )
    if not (isinstance(objects, Objects) and geometry):
        return frames
    outlines = []
    for label, left, top, width, height, _, crowd in objects.in_pixels(geometry.height, geometry.width):
        corners = geometry.to_tensor(np.array([left, top, left + width, top + height]))
        if (corners[2:] >= 0).all() and (corners[:2] <= frames.shape[2:0:-1]).all():
            name = printable(_class_name(batch_set, label) or label)
            outlines.append((corners.tolist(), name, _CROWD_COLOUR if crowd else _BOX_COLOUR))
    return draw_boxes(frames[0], outlines)


def _measure_values(batch_set: BatchSet, *, everything: bool) -> ValueRanges:
    """Measure each channel. Of a set above MOST_BYTES only that much is read, unless `everything`."""
    shape, total = batch_set.sample_shape, batch_set.sample_count
    affordable = max(1, MOST_BYTES // (math.prod(shape) * batch_set.dtype.itemsize))
    count = total if everything else min(total, affordable)
    axes = sample_axes(batch_set)
    inner = math.prod(shape[axes.index("C") + 1 :] if axes else shape)
    tallies = [_Tally(name) for name in channel_names(batch_set)]
    step = max(1, _CHUNK_VALUES // inner)
    with progress("Reading", count, "samples") as advance:
        for rows in _rows(batch_set, count):
            planes = rows.reshape(-1, len(tallies), inner)
            for first in range(0, len(planes), step):
                for channel, tally in enumerate(tallies):
                    tally.add(planes[first : first + step, channel])
            advance(len(rows))
    return ValueRanges(count, count == total, [tally.result() for tally in tallies])


def _rows(batch_set: BatchSet, count: int) -> Iterator[NDArray[Any]]:
    """Yield `count` rows from all over the set. If that is all of them, the checksums are checked too."""
    if count == batch_set.sample_count:
        rows = max(1, _CHUNK_VALUES // math.prod(batch_set.sample_shape))
        yield from (batch.data for batch in batch_set.read(rows))
        return
    size = batch_set.batch_size
    for file, indices in groupby(spread(batch_set.sample_count, count), lambda index: index // size):
        data = np.asarray(batch_set[file].data)
        yield from (data[index % size][None] for index in indices)


class _Tally:
    """The running sums behind one `Channel`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._low, self._high = math.inf, -math.inf
        self._sum = self._squares = 0.0
        self._finite = self._nan = self._infinite = 0

    def add(self, stored: NDArray[Any]) -> None:
        with np.errstate(invalid="ignore"):
            values = stored.astype(np.float64).ravel()
            total = values.sum()
        if not math.isfinite(total):
            self._nan += int(np.isnan(values).sum())
            self._infinite += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            total = values.sum()
        self._low = float(values.min(initial=self._low))
        self._high = float(values.max(initial=self._high))
        self._sum += float(total)
        self._squares += float(np.einsum("i,i", values, values))
        self._finite += len(values)

    def result(self) -> Channel:
        if not self._finite:
            return Channel(self._name, None, None, None, None, self._nan, self._infinite)
        mean = self._sum / self._finite
        std = math.sqrt(max(0.0, self._squares / self._finite - mean**2))
        return Channel(self._name, self._low, self._high, mean, std, self._nan, self._infinite)
