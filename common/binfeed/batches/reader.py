"""Reads a finished batch set."""

import errno
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import MANIFEST, METADATA, BatchFile, new_checksum
from binfeed.batches.manifest import (
    REPAIR,
    WRONG_CHECKSUM,
    Manifest,
    content_fault,
    read_geometries,
    read_manifest,
    read_sample_lines,
    size_fault,
)
from binfeed.batches.subset import Subset
from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.sample import Geometry, Sample, Target, class_labels
from binfeed.core.text import counted, reason_table, tensor_type
from binfeed.recipes.recipe import ImageRecipe, Recipe


@dataclass(frozen=True, eq=False)
class Batch:
    """Some consecutive samples of a set, without padding.

    Attributes:
        data: The tensors, [rows, *sample_shape].
        labels: The classes, int64 [rows], or None unless every sample of the set has one.
        sources: Where each sample came from, within its dataset.
    """

    data: NDArray[Any]
    labels: NDArray[np.int64] | None
    sources: tuple[str, ...]


class BatchSet:
    """A finished batch set, from `open_batches`: a sequence with a memory-mapped `Batch` for each file.

    Attributes:
        path: The set's folder.
        sample_count: How many samples it holds, without padding.
        batch_size: The samples in each file. The last may have fewer.
        sample_shape: The shape of one sample's tensor.
        dtype: The type of the tensors.
        layout: The order of a batch's axes, such as "nchw".
        recipe: The steps that made the tensors, as JSON.
        class_names: The name of each label, or none if they are not known.
        skipped: Why each sample that was left out is not in the set, by its source.
        demo: Whether it holds the sample photos, whose accuracy means nothing.
    """

    is_stored = True

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._folder = path.absolute()  # the caller may change its working folder
        self._manifest = manifest
        self._files = manifest.contents.files
        self._settings = settings = manifest.contents.settings
        self._intact: set[int] = set()
        self.contents = manifest.contents
        self.path: Path = path
        self.batch_size: int = settings.batch_size
        self.sample_count: int = sum(file.rows for file in self._files)
        self.sample_shape: tuple[int, ...] = settings.sample_shape
        self.dtype: np.dtype[Any] = np.dtype(settings.dtype)
        self.layout: str = settings.layout
        self.recipe: Mapping[str, Any] = settings.recipe
        self.class_names: tuple[str, ...] = settings.class_names
        self.class_ids: tuple[int, ...] = settings.class_ids
        self.demo: bool = settings.demo
        self.subset: Subset | None = settings.subset
        self.caveats: tuple[Caveat, ...] = settings.caveats
        self.skipped: Mapping[str, str] = {left.source: left.reason for left in manifest.contents.skipped}

    def __repr__(self) -> str:
        tensor = tensor_type(self.dtype, (self.batch_size, *self.sample_shape))
        return f"<BatchSet {self.path}: {counted(self.sample_count, 'sample')}, {len(self):,} x {tensor}>"

    @property
    def identity(self) -> str:
        """A hash of the tensors, sources and labels."""
        return self._manifest.identity

    @cached_property
    def parsed_recipe(self) -> Recipe | None:
        """`recipe` as an object, or None if it is of a kind that this version does not know."""
        return Recipe.from_json(self.recipe)

    @property
    def image_recipe(self) -> ImageRecipe | None:
        """The same, unless a config decided the steps."""
        return self.parsed_recipe if isinstance(self.parsed_recipe, ImageRecipe) else None

    @property
    def picture_size(self) -> tuple[int, int]:
        """The height and width of a sample's tensor."""
        height, width = (1, 1, *self.sample_shape)[
            slice(-3, -1) if self.layout == "nhwc" else slice(-2, None)
        ]
        return height, width

    @property
    def is_video(self) -> bool:
        return self.parsed_recipe is not None and self.parsed_recipe.is_video

    @cached_property
    def samples(self) -> tuple[Sample, ...]:
        """Each sample's source, target and geometry."""
        return tuple(
            Sample(*listed, placed) for listed, placed in zip(self._listed, self._geometries(), strict=True)
        )

    @cached_property
    def _listed(self) -> list[tuple[str, Target | None]]:
        return [record[:2] for record, _ in read_sample_lines(self._folder, self._manifest)]

    def geometry_at(self, row: int) -> Geometry | None:
        """Give one sample's geometry. A stream knows it as soon as that sample has been read."""
        return self.samples[row].geometry

    def sample_at(self, row: int) -> Sample:
        return Sample(*self._listed[row], self.geometry_at(row))

    def _geometries(self) -> list[Geometry | None]:
        return read_geometries(self._folder, self._manifest)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """Where each sample came from, within its dataset."""
        return tuple(source for source, _ in self._listed)

    @cached_property
    def labels(self) -> NDArray[np.int64] | None:
        """Each sample's class, read-only, or None unless every sample has one."""
        if (labels := class_labels(self.targets)) is not None:
            labels.flags.writeable = False  # every batch's labels are cut from these
        return labels

    @cached_property
    def targets(self) -> tuple[Target | None, ...]:
        """What a model should give for each sample: its class, boxes, mask or picture."""
        return tuple(target for _, target in self._listed)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Batch:
        """Map one file's samples into memory, read-only. Its checksum is not checked."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no batch {index} in a set of {counted(len(self), 'file')}")
        index %= len(self)
        return self._batch(self._rows_of(index), first=index * self.batch_size)

    def require_intact(self, rows: Iterable[int]) -> None:
        """Check the files that hold these samples, which indexing does not."""
        for index in {row // self.batch_size for row in rows} - self._intact:
            if fault := content_fault(self._folder, self._settings, self._files[index]):
                raise BinfeedError(f"{self.path / self._files[index].name} is {fault}. {REPAIR}")
            self._intact.add(index)

    def _rows_of(self, index: int) -> NDArray[Any]:
        file = self._files[index]
        shape = (file.rows, *self.sample_shape)
        with self._opened(file) as stream:
            return np.memmap(
                stream,
                self._settings.stored_dtype,
                mode="r",
                shape=shape,
                offset=len(self._settings.header(file)),
            )

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def read(self, batch_size: int | None = None, *, limit: int | None = None) -> Iterator[Batch]:
        """Yield the samples in order, in fresh arrays.

        Args:
            batch_size: The rows in each batch; the last may have fewer. By default the set's own.
            limit: Stop after this many samples.

        Raises:
            BinfeedError: A file is damaged. Its checksum is checked only as its last row is read.
        """
        size = self.batch_size if batch_size is None else batch_size
        if size < 1:
            raise ValueError(f"batch_size must be at least 1, not {size}")
        arrays = self._regrouped(size, limit)
        return (self._batch(data, place * size) for place, data in enumerate(arrays))

    def _regrouped(self, size: int, limit: int | None) -> Iterator[NDArray[Any]]:
        total = self.sample_count if limit is None else min(limit, self.sample_count)
        first = filled = 0
        data = self._empty(min(size, total))
        for file in self._files:
            checksum = new_checksum()
            with self._opened(file) as stream:
                checksum.update(stream.read(len(self._settings.header(file))))
                unread = file.rows
                while unread and len(data):
                    rows = data[filled : filled + unread]
                    checksum.update(rows.data.cast("B")[: stream.readinto(rows.data)])
                    filled += len(rows)
                    unread -= len(rows)
                    if not unread:
                        checksum.update(stream.read())
                        self._require_checksum(file, checksum.hexdigest())
                    if filled == len(data):
                        yield data
                        first, filled = first + filled, 0
                        data = self._empty(min(size, total - first))
            if not len(data):
                return

    @contextmanager
    def _opened(self, file: BatchFile) -> Iterator[BufferedReader]:
        path = self.path / file.name
        # It may have changed since the set was opened.
        if fault := size_fault(self._folder, self._settings, file):
            raise BinfeedError(f"{path} is {fault}. {REPAIR}")
        try:
            with (self._folder / file.name).open("rb") as stream:
                yield stream
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise BinfeedError(
                    f"Cannot read {path}: too many files are open, and each memory-mapped batch holds one. "
                    "Keep fewer batches at a time, or use BatchSet.read, which holds none."
                ) from error
            raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error

    def _empty(self, rows: int) -> NDArray[Any]:
        return np.empty((rows, *self.sample_shape), self._settings.stored_dtype)

    def _require_checksum(self, file: BatchFile, checksum: str) -> None:
        if checksum != file.checksum:
            raise BinfeedError(f"{self.path / file.name} is damaged: {WRONG_CHECKSUM}. {REPAIR}")

    def _batch(self, data: NDArray[Any], first: int) -> Batch:
        rows = slice(first, first + len(data))
        return Batch(data, None if self.labels is None else self.labels[rows].copy(), self.sources[rows])


def is_batch_set(path: Path) -> bool:
    """Whether a set, finished or not, lies at `path`."""
    return (path / METADATA).is_dir()


def require_outside_sets(path: Path, flag: str) -> None:
    """Refuse an output that is a batch set or lies in one. `flag` is the option that chooses the output."""
    real = Path(os.path.realpath(path))
    if holder := next(filter(is_batch_set, (real, *real.parents)), None):
        raise BinfeedError(
            f"{path} lies in the batch set {holder}, where vendor tools would read it as an input. "
            f"Give {flag} a path outside it."
        )


def finished_manifest(folder: Path) -> Manifest:
    """Read the manifest of the set at `folder`, or fail with what lies there instead."""
    if not folder.exists():
        raise BinfeedError(f"{folder} does not exist. Give the folder that a preprocess command wrote.")
    if not is_batch_set(folder):
        raise BinfeedError(
            f"{folder} is not a batch set: it has no {METADATA} folder. Make one with a preprocess command; "
            "when you copy a set, copy that hidden folder too."
        )
    if not (folder / MANIFEST).exists():
        raise BinfeedError(f"{folder} is unfinished. Repeat the command that made it, and it will resume.")
    return read_manifest(folder)


def open_batches(path: str | os.PathLike[str]) -> BatchSet:
    """Open a finished batch set.

    Args:
        path: The folder that a preprocess command wrote.

    Raises:
        BinfeedError: The set is unfinished, or a file is missing or has the wrong size.
    """
    folder = Path(path)
    manifest = finished_manifest(folder)
    settings = manifest.contents.settings
    faults = [
        (file.name, fault)
        for file in manifest.contents.files
        if (fault := size_fault(folder, settings, file))
    ]
    if faults:
        heading = f"{folder} has {counted(len(faults), 'bad file')}:"
        raise BinfeedError(f"{heading}\n{reason_table(faults)}\n{REPAIR}")
    return BatchSet(folder, manifest)
