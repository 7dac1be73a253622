"""Which sample each of someone's tensors is: exactly, or by its looks where the recipe is not yet known."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import agree, tolerance
from binfeed.core.progress import progress
from binfeed.recipes.recipe import MAX_SIZE, ImageRecipe, Layout
from binfeed.runtime.vendors.tensor_files import LARGEST_INPUT, Row, TensorFile, TensorFiles

_RAW_TYPES = ("float32", "float16", "uint8", "int8", "float64")
_LOOK_ALIKES = 8
_THUMBNAIL_SIDE = 8
_BAND_ROWS = 48
_ODDITY_PENALTY = 2  # for another size than the set's, and for another count


@dataclass(frozen=True)
class Agreement:
    """Their rows against our tensors. `places` has the sample that each row stands in for, and `samples`
    the one that it equals. With `identical`, those are equal to the last bit.
    """

    tensors: TensorFiles
    places: Mapping[Row, int]
    samples: Mapping[Row, int]
    extra: Sequence[Row]
    identical: bool

    @property
    def unexplained(self) -> list[Row]:
        """The rows in a sample's place that equal no sample."""
        return [row for row in self.places if row not in self.samples]


def match_tensors(
    tensors: TensorFiles, batch_set: BatchSet, tensor_of: Callable[[int], NDArray[Any]]
) -> Agreement:
    """Hold each row against the tensor of its own sample, and if that differs, of any other."""
    paired, extra = tensors.paired(batch_set)
    # One number for each tensor, which rounding hardly moves, finds the few that a row may equal.
    weights = (
        np.random.default_rng(0).standard_normal(math.prod(tensors.shape)) / math.prod(tensors.shape) ** 0.5
    )
    marks = np.full(batch_set.sample_count, np.nan)
    samples: dict[Row, int] = {}
    identical, margin = True, 1e-9

    def ours(sample: int) -> NDArray[Any]:
        nonlocal margin
        tensor = tensor_of(sample)
        marks[sample], margin = tensor.ravel() @ weights, max(margin, 4 * tolerance(tensor))
        return tensor

    def accept(row: Row, theirs: NDArray[Any], sample: int) -> bool:
        nonlocal identical
        if agree(theirs, tensor := ours(sample)):
            samples[row], identical = sample, identical and np.array_equal(theirs, tensor)
        return row in samples

    with progress("Comparing", len(paired), "samples") as advance, np.errstate(all="ignore"):
        for sample, row in paired.items():
            accept(row, tensors.read(row), sample)
            advance(1)
        others = [row for row in (*paired.values(), *extra) if row not in samples]
        for sample in range(len(marks)):
            if others and sample not in paired:
                ours(sample)
        taken = np.isin(np.arange(len(marks)), list(samples.values()))
        for row in others:
            gaps = abs(marks - (theirs := tensors.read(row)).ravel() @ weights)
            near = np.flatnonzero(gaps <= margin)
            for sample in near[np.lexsort((taken[near], gaps[near]))][:_LOOK_ALIKES].tolist():
                if accept(row, theirs, sample):
                    taken[sample] = True
                    break
    return Agreement(tensors, {row: sample for sample, row in paired.items()}, samples, extra, identical)


def as_planes(tensor: NDArray[Any], layout: str) -> NDArray[Any]:
    """Give a picture's tensor as [channels, height, width]."""
    return tensor if layout == "nchw" else tensor.transpose(2, 0, 1)


def readings(
    folder: Path, files: Sequence[TensorFile], batch_set: BatchSet, recipe: ImageRecipe
) -> list[TensorFiles]:
    """List the types and shapes that all the files divide into, the likeliest first.

    Those are the set's own, if that gives a tensor for each sample, and then those most like pictures.
    """
    types = [files[0].dtype] if files[0].dtype else map(np.dtype, dict.fromkeys((recipe.dtype, *_RAW_TYPES)))
    layouts: list[Layout] = ["nchw", "nhwc"] if recipe.layout == "nchw" else ["nhwc", "nchw"]
    ranked = []
    for dtype, layout in product(types, layouts):
        for channels, size in dict.fromkeys(_picture_shapes(files, dtype, layout, batch_set, recipe)):
            tensors = TensorFiles(
                folder, files, dtype, (channels, *size) if layout == "nchw" else (*size, channels), layout
            )
            if all(tensors.counts) and max(size) <= MAX_SIZE:
                spare = len(tensors.rows) - batch_set.sample_count
                has_our_size = channels == recipe.channels and recipe.size in (size, size[::-1])
                has_our_count = 0 <= spare < tensors.counts[-1]
                oddities = [has_our_size, has_our_count].count(False)
                rows = tensors.rows[: batch_set.sample_count]
                shown = (as_planes(tensors.read(row), layout) for row in rows[:: max(1, len(rows) // 3)])
                if (roughness := float(np.median(list(map(_roughness, shown))))) < math.inf:
                    is_expected = dtype == recipe.dtype and not oddities
                    ranked.append(((not is_expected, roughness * _ODDITY_PENALTY**oddities), tensors))
    return [tensors for _, tensors in sorted(ranked, key=lambda each: each[0])]


def _picture_shapes(
    files: Sequence[TensorFile],
    dtype: np.dtype[Any],
    layout: Layout,
    batch_set: BatchSet,
    recipe: ImageRecipe,
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield channels and sizes: the set's, any that the first file states, and squares that would fill it."""
    first = files[0]
    yield recipe.channels, recipe.size
    yield recipe.channels, recipe.size[::-1]
    if len(stated := first.shape[-3:]) == 3:
        channels, height, width = stated if layout == "nchw" else (stated[2], *stated[:2])
        if channels in (1, 3):
            yield channels, (height, width)
    values = math.prod(first.shape) if first.dtype else first.size // dtype.itemsize
    for rows, channels in product(
        (1, batch_set.batch_size, -(-batch_set.sample_count // len(files))), (3, 1)
    ):
        if (side := math.isqrt(values // rows // channels)) > 1 and rows * channels * side**2 == values:
            yield channels, (side, side)


def _roughness(planes: NDArray[Any]) -> float:
    """Tell how far neighbouring values lie apart, which is little for a picture that is read rightly."""
    with np.errstate(all="ignore"):
        values = planes[:, max(0, planes.shape[1] - _BAND_ROWS) // 2 :][:, :_BAND_ROWS].astype(np.float64)
        if not (abs(values) < LARGEST_INPUT).all():
            return math.inf
    steps = sum(abs(np.diff(values, axis=axis)).sum() for axis in (1, 2))
    return float(steps / (abs(values - values.mean(axis=(1, 2), keepdims=True)).sum() or 1))


def thumbnail(planes: NDArray[Any]) -> NDArray[np.float32]:
    """Shrink a tensor to a unit vector, whose product with another's is their correlation."""
    green = Image.fromarray(planes[len(planes) // 2].astype(np.float32))
    small = np.array(green.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR), np.float32).ravel()
    small -= small.mean()
    return small / (float(np.linalg.norm(small)) or 1)
