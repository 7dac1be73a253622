"""The range of each channel's values in a batch set."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.progress import progress
from binfeed.recipes.pictures import channel_names, sample_axes

MOST_BYTES = 500_000_000

_CHUNK_VALUES = 1 << 19


class Channel(NamedTuple):
    """`min`, `max`, `mean` and `std` are of the finite values, and None where there are none."""

    name: str
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    infinite: int


@dataclass(frozen=True)
class Values:
    samples_read: int
    complete: bool
    channels: list[Channel]


def spread(total: int, count: int) -> list[int]:
    """An index from each of `count` equal stretches. A fixed stride could meet one class every time."""
    count = min(count, total)
    chance = random.Random(0)
    edges = [total * place // count for place in range(count + 1)]
    return [start + int(chance.random() * (end - start)) for start, end in pairwise(edges)]


def measure_values(batch_set: BatchSet, *, everything: bool) -> Values:
    """Of a set above MOST_BYTES only that much is read, unless `everything` is asked for."""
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
    return Values(count, count == total, [tally.result() for tally in tallies])


def _rows(batch_set: BatchSet, count: int) -> Iterator[NDArray[Any]]:
    """Reading all of them checks the checksums too."""
    if count == batch_set.sample_count:
        rows = max(1, _CHUNK_VALUES // math.prod(batch_set.sample_shape))
        yield from (batch.data for batch in batch_set.read(rows))
        return
    size = batch_set.batch_size
    for file, indices in groupby(spread(batch_set.sample_count, count), lambda index: index // size):
        data = np.asarray(batch_set[file].data)
        yield from (data[index % size][None] for index in indices)


class _Tally:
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
