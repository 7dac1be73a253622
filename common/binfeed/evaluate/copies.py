"""Finds samples with one tensor and one label, which are only one piece of evidence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError


def digests(rows: Iterable[NDArray[Any]]) -> list[bytes]:
    return [xxhash.xxh3_128_digest(np.ascontiguousarray(row).data) for row in rows]


def first_copies(tensors: Sequence[object], labels: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """Give, for each sample, the first with the same label and the same digest in `tensors`."""
    keys = tensors if labels is None else zip(tensors, labels.tolist(), strict=True)
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)], np.int64)


def first_copies_by_outputs(batch_set: BatchSet, outputs: NDArray[Any]) -> NDArray[np.int64]:
    """Find the copies in a set by reading only the samples with equal `outputs`, if its files are there."""
    tensors: list[object] = list(range(len(outputs)))
    answers = digests(outputs)
    counts = Counter(answers)
    with suppress(BinfeedError):
        for row in (row for row, answer in enumerate(answers) if counts[answer] > 1):
            file, place = divmod(row, batch_set.batch_size)
            [tensors[row]] = digests([batch_set[file].data[place]])
    return first_copies(tensors, batch_set.labels)


def distinct(first_copy: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(first_copy == np.arange(len(first_copy)))
