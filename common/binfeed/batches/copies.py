"""Finds samples with one tensor and one label, which are only one piece of evidence."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError

_GLANCE_VALUES = 1024


def digests(rows: Iterable[NDArray[Any]]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(np.ascontiguousarray(row).data) for row in rows]


def first_copies(tensors: Sequence[object], labels: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """Give, for each sample, the first with the same label and the same digest in `tensors`."""
    keys = tensors if labels is None else zip(tensors, labels.tolist(), strict=True)
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)], np.int64)


def find_copies(batch_set: BatchSet) -> NDArray[np.int64]:
    """Give `first_copies` of a stored set. Where its batch files are gone, no copies are found."""
    try:
        return first_copies(_telling_digests(batch_set), batch_set.labels)
    except BinfeedError:
        return np.arange(batch_set.sample_count)


def has_conflicting_copies(batch_set: BatchSet) -> bool:
    """Whether a stored set has one tensor under two labels."""
    tensors = _telling_digests(batch_set)
    return bool(distinct(first_copies(tensors, batch_set.labels)).sum() > len(set(tensors)))


def _telling_digests(batch_set: BatchSet) -> list[bytes]:
    """Give digests that tell samples apart, reading whole only those whose middles are equal."""
    middle = max(0, (math.prod(batch_set.sample_shape) - _GLANCE_VALUES) // 2)
    tensors = digests(row.reshape(-1)[middle:][:_GLANCE_VALUES] for batch in batch_set for row in batch.data)
    counts = Counter(tensors)
    for row in [row for row, glance in enumerate(tensors) if counts[glance] > 1]:
        file, place = divmod(row, batch_set.batch_size)
        [tensors[row]] = digests([batch_set[file].data[place]])
    return tensors


def distinct(first_copy: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(first_copy == np.arange(len(first_copy)))
