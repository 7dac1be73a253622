"""Input tensors that someone else wrote: raw or .npy files, each with a batch or one sample."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.names import natural_key
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names, tensor_type
from binfeed.recipes.recipe import Layout
from binfeed.runtime.vendors.formats import BadOutputError
from binfeed.runtime.vendors.matching import index_samples
from binfeed.runtime.vendors.plain import NPY
from binfeed.runtime.vendors.tensor_turns import UPRIGHT, Turn

SUFFIXES = (".bin", ".raw", ".npy", ".rgb8", ".rgbf32")
LARGEST_INPUT = 1e6
"""Beyond any normalised pixel, so larger values are bytes read as the wrong type."""

_NUMBERED = re.compile(r"(test_)?[0-9]+")


class TensorFile(NamedTuple):
    """A file by its path below the folder. Only a .npy file states a `dtype` and a `shape`."""

    name: str
    size: int
    mtime_ns: int
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()

    def rows(self, dtype: np.dtype[Any], sample_shape: tuple[int, ...]) -> int:
        """Count the file's samples of this type and shape, or give 0 unless it holds just those."""
        if self.dtype is None:
            rows, rest = divmod(self.size, math.prod(sample_shape) * dtype.itemsize)
            return 0 if rest else rows
        # An axis of one value changes no byte, and a flat array states no shape.
        has, expected = ([side for side in shape if side != 1] for shape in (self.shape, sample_shape))
        rows, rest = divmod(math.prod(has), math.prod(expected))
        is_flat = len(has) <= 1 or has[1:] == [math.prod(expected)]
        return rows if self.dtype == dtype and not rest and (is_flat or expected in (has, has[1:])) else 0

    def __str__(self) -> str:
        return counted(self.size, "byte") if self.dtype is None else tensor_type(self.dtype, self.shape)


def list_tensor_files(folder: Path) -> list[TensorFile]:
    """List the files below `folder` in natural order, in which test_2 comes before test_10."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise BinfeedError(f"{folder} {cause}. Give the folder of raw or .npy files.")
    names: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += (os.path.relpath(f"{parent}/{name}", folder) for name in files if not name.startswith("."))
    names.sort(key=natural_key)
    tensors = [name for name in names if name.lower().endswith(SUFFIXES)]
    kinds = list({os.path.splitext(name)[1].lower(): name for name in reversed(tensors)}.values())
    if not tensors:
        raise BinfeedError(
            f"{folder} holds {some_names(names) or 'no files'}, and no tensors. Give a folder of "
            f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} files."
        )
    if len(kinds) > 1:
        raise BinfeedError(
            f"{folder} holds files of several kinds: {some_names(kinds)}. Keep one kind in it."
        )
    if others := sorted({*names} - {*tensors}):
        note(f"Ignored {counted(len(others), 'other file')} in {folder}: {some_names(others)}.")
    return [_described(folder, name) for name in tensors]


def _raise(error: OSError) -> None:
    raise error


def _described(folder: Path, name: str) -> TensorFile:
    status = (folder / name).stat()
    if not name.lower().endswith(NPY.suffix):
        return TensorFile(name, status.st_size, status.st_mtime_ns)
    array = _npy(folder / name)
    return TensorFile(name, status.st_size, status.st_mtime_ns, array.dtype.newbyteorder("="), array.shape)


def _npy(path: Path) -> NDArray[Any]:
    try:
        return NPY.read(path, None).array
    except BadOutputError as error:
        raise BinfeedError(f"{path} cannot be used: {error}. Copy or write it again.") from error


class Row(NamedTuple):
    """Where one sample's tensor lies."""

    file: TensorFile
    number: int


@dataclass(frozen=True)
class TensorFiles:
    """A folder's files, read as samples of one type and shape. Raw files are little-endian.

    `read` undoes `turn`, for which it must know the `layout`.
    """

    folder: Path
    files: Sequence[TensorFile]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    layout: Layout = "nchw"
    turn: Turn = UPRIGHT

    @cached_property
    def counts(self) -> list[int]:
        """Each file's number of rows, which is 0 where it does not fit."""
        return [file.rows(self.dtype, self.shape) for file in self.files]

    @cached_property
    def rows(self) -> list[Row]:
        return [
            Row(file, n) for file, count in zip(self.files, self.counts, strict=True) for n in range(count)
        ]

    @cached_property
    def padding(self) -> int:
        """The number of rows at the end of the last file that are zeros, or repeat an earlier row.

        Repeats are sought where padding is copied from: the first file, and the last two.
        """
        near, seen, count = {self.files[0], *self.files[-2:]}, set[int](), 0
        for row in (row for row in self.rows if row.file in near):
            key = hash((values := self.read(row)).tobytes())
            count = count + 1 if row.number and (key in seen or not values.any()) else 0
            seen.add(key)
        return count

    @property
    def misfits(self) -> list[tuple[str, TensorFile]]:
        """The files that are not whole samples, as rows for `reason_table`."""
        return [(file.name, file) for file, count in zip(self.files, self.counts, strict=True) if not count]

    def title(self, row: Row) -> str:
        """Name a row as `test_0.bin[3]`, or just by its file if that holds one sample."""
        is_alone = self.counts[0] == 1 == row.file.rows(self.dtype, self.shape)
        return row.file.name if is_alone else f"{row.file.name}[{row.number}]"

    def read(self, row: Row) -> NDArray[Any]:
        return self.turn.undo(self.read_as_stored(row), self.layout)

    def read_as_stored(self, row: Row) -> NDArray[Any]:
        path, values = self.folder / row.file.name, math.prod(self.shape)
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) != (row.file.size, row.file.mtime_ns):
            raise BinfeedError(f"{path} changed while binfeed was running. Repeat the command.")
        if row.file.dtype is not None:
            return np.array(_npy(path).reshape(-1, *self.shape)[row.number], self.dtype)
        offset = row.number * values * self.dtype.itemsize
        return np.fromfile(path, self.dtype.newbyteorder("<"), values, offset=offset).reshape(self.shape)

    def paired(self, batch_set: BatchSet) -> tuple[dict[int, Row], list[Row]]:
        """Give the row for each sample of the set that has one, and the rows left over that are no padding.

        Files that are named after the samples are paired by name, and any others in their order.
        """
        count, rows = batch_set.sample_count, self.rows
        if by_name := self._by_name(batch_set):
            used = {*by_name.values()}
            return by_name, [row for row in rows if row not in used]
        extra = rows[count:]
        ends_last_file = bool(extra) and extra[0].number > 0 and extra[0].file == self.files[-1]
        # A lone file shows no batch size, so there only zeros tell padding from more samples or a wider type.
        is_padding = ends_last_file and (
            self.counts[0] == self.counts[-1] if self.files[1:] else not self.read(extra[-1]).any()
        )
        return dict(enumerate(rows[:count])), [] if is_padding else extra

    @cached_property
    def own_names(self) -> list[str]:
        """The names of one-sample files that are no mere numbers, and so tell nothing of their order."""
        if set(self.counts) != {1}:
            return []
        return [file.name for file in self.files if not _NUMBERED.fullmatch(Path(file.name).stem)]

    def pairing_doubt(self, batch_set: BatchSet) -> str | None:
        """Say why `paired` may give samples the wrong rows, if it may."""
        by_name = self._by_name(batch_set)
        if self.own_names and not by_name:
            return (
                f"No sample of {batch_set.path} is named like {some_names(self.own_names)}, so the files can "
                "only be paired in their natural order."
            )
        if by_name and _are_numbers(by_name.values()) and list(by_name.values()) != self.rows:
            return f"The numbers in {self.folder} are taken for the samples' names, but may be their order."
        return None

    def _by_name(self, batch_set: BatchSet) -> dict[int, Row]:
        if set(self.counts) != {1}:
            return {}
        index, found = index_samples(batch_set), dict[int, Row]()
        for row in self.rows:
            stem = os.path.splitext(row.file.name)[0]
            if len(samples := index.positions(stem) or index.positions(os.path.basename(stem))) == 1:
                found.setdefault(samples[0], row)
        if len(found) < batch_set.sample_count and _are_numbers(found.values()):
            return {}
        return dict(sorted(found.items()))


def _are_numbers(rows: Iterable[Row]) -> bool:
    """Whether the rows' files have names that may as well count them."""
    return all(_NUMBERED.fullmatch(os.path.splitext(row.file.name)[0]) for row in rows)
