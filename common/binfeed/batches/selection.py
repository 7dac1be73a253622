"""Some of a set's samples, in any order, as a set of their own."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import new_checksum
from binfeed.batches.reader import BatchSet
from binfeed.core.sample import Geometry


class Selection(BatchSet):
    """The samples in these `rows` of a stored set, with their labels unless they are `unlabelled`."""

    def __init__(self, whole: BatchSet, rows: Sequence[int], *, unlabelled: bool = False) -> None:
        super().__init__(whole.path, whole._manifest)
        self._whole, self._rows, self.sample_count = whole, rows, len(rows)
        self._listed = [(whole.sources[row], None if unlabelled else whole.targets[row]) for row in rows]

    @property
    def identity(self) -> str:
        return new_checksum(json.dumps([self._whole.identity, list(self._rows)]).encode()).hexdigest()

    def _geometries(self) -> list[Geometry | None]:
        return [self._whole.geometry_at(row) for row in self._rows]

    def first(self, count: int) -> "Selection":
        return Selection(self._whole, self._rows[:count])

    def portion(self, size: int, rows: range) -> Iterator[NDArray[Any]]:
        """Yield the tensors of some consecutive rows, `size` at a time."""
        own = self._rows[rows.start : rows.stop]
        return (self._gathered(own[first : first + size]) for first in range(0, len(own), size))

    def __len__(self) -> int:
        return -(-self.sample_count // self.batch_size)

    def require_intact(self, rows: Iterable[int]) -> None:
        self._whole.require_intact(self._rows[row] for row in rows)

    def _rows_of(self, index: int) -> NDArray[Any]:
        return self._gathered(self._rows[index * self.batch_size :][: self.batch_size])

    def _regrouped(self, size: int, limit: int | None) -> Iterator[NDArray[Any]]:
        return self.portion(size, range(self.sample_count)[:limit])

    def _gathered(self, rows: Sequence[int]) -> NDArray[Any]:
        self._whole.require_intact(rows)
        return np.array([self._whole[row // self.batch_size].data[row % self.batch_size] for row in rows])
