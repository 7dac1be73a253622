"""Records the samples that a model was calibrated on, and knows them again in a set that measures it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError

CALIBRATION_KEY = "binfeed.calibration"
SAMPLES_KEY = "binfeed.calibration_samples"

MISMATCH = "mismatch"  # the caveat of a set that --allow-mismatch has let through


def fingerprints(batch_set: BatchSet) -> list[str]:
    """Hash each sample's file name and its tensor, so that it can be known again in any other set."""
    samples = (row for batch in batch_set.read(1) for row in batch.data)
    return [f"{_name_hash(name)}:{_hash(row)}" for name, row in zip(batch_set.sources, samples, strict=True)]


def shared_samples(
    calibrated_on: Iterable[str],
    batch_set: BatchSet,
    as_fed: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
) -> list[str]:
    """List the set's samples that have these fingerprints `as_fed`. Only those named alike are read.

    Where the set's batch files are gone, the name must do.
    """
    known = set(calibrated_on)
    names = {each.partition(":")[0] for each in known}
    shared, batch_at = [], lru_cache(1)(batch_set.__getitem__)  # a streamed set decodes it
    for index, source in enumerate(batch_set.sources):
        if (name := _name_hash(source)) in names:
            file, row = divmod(index, batch_set.batch_size)
            with suppress(BinfeedError):
                if f"{name}:{_hash(as_fed(batch_at(file).data[row : row + 1]))}" not in known:
                    continue
            shared.append(source)
    return shared


def _name_hash(source: str) -> str:
    return xxhash.xxh32_hexdigest(ascii(PurePosixPath(source).name).encode())


def _hash(sample: NDArray[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(sample.tobytes())
