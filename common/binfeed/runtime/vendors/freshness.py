"""Doubts outputs that a device evidently did not make for this set: too old, blank, or left in place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.copies import digests
from binfeed.batches.created import read_created
from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import row_chunks
from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names

_UNWRITTEN = "unwritten-outputs"
_COARSEST_FILE_TIME_S = 2  # FAT's
_TELLING_RUN = 8  # samples
_TELLING_VALUES = 8  # with fewer, as in one-hot scores or empty boxes, other samples may give the same


class Sent(NamedTuple):
    """Samples that went to a device in batches of their own. `inputs` are their tensors' digests."""

    sources: Sequence[str]
    batch_size: int
    inputs: Sequence[bytes]


def doubt_old(files: Mapping[str, Path], batch_set: BatchSet) -> None:
    """Doubt output files, given by their names, that were written before the set was."""
    if not (created := read_created(batch_set.path, batch_set.identity)):
        return
    earliest = created.timestamp() - _COARSEST_FILE_TIME_S
    if old := [name for name, path in files.items() if path.stat().st_mtime < earliest]:
        doubt(
            "old-outputs",
            f"{len(old):,} of {counted(len(files), 'output file')} {'is' if len(old) == 1 else 'are'} older "
            f"than the set ({some_names(old)}), which was made at {created:%Y-%m-%d %H:%M:%S %Z}. "
            "The tool read an earlier set, unless the device's clock is behind.",
            "Run it again, give --batches the set that it read",
        )


def doubt_unwritten(
    outputs: Sequence[NDArray[Any]], batch_set: BatchSet | Sent, *, is_quantised: bool
) -> None:
    """Doubt `outputs`, each [samples, ...], that are blank or repeat those of other inputs."""
    if blank := _blank_samples(outputs, batch_set, is_quantised=is_quantised):
        doubt(
            _UNWRITTEN,
            f"Every value of the output is the same for {counted(len(blank), 'sample')} "
            f"({some_names(blank)}), as when a device leaves it unwritten.",
            "Run those again",
        )
    if repeats := _repeated_batches(outputs, batch_set, is_quantised=is_quantised):
        doubt(
            _UNWRITTEN,
            f"The outputs of other inputs come again for {counted(len(repeats), 'batch', 'batches')} "
            f"({some_names(repeats)}), as when a device leaves its last output in place.",
            "Run those again",
        )


def _blank_samples(
    outputs: Sequence[NDArray[Any]], batch_set: BatchSet | Sent, *, is_quantised: bool
) -> list[str]:
    """Name the samples whose values are all equal in each output, unless a model may well give that."""
    flats = [output.reshape(len(output), -1) for output in outputs]
    if all(flat.shape[1] == 1 for flat in flats):
        return []
    is_blank = np.all([_is_flat(flat) for flat in flats], axis=0)
    is_zero = np.all([flat[:, 0] == 0 for flat in flats], axis=0) & (not is_quantised)
    batches = np.arange(len(is_blank)) // batch_set.batch_size
    blank_rows = np.where(np.bincount(batches, ~is_blank) == 0, np.bincount(batches), 0)[batches]
    if len(outputs) > 1 or outputs[0].ndim > 2:  # a picture may have no boxes, or only background
        is_blank &= (is_zero & (blank_rows >= _TELLING_RUN)) | is_blank.all()
    elif is_quantised or flats[0].shape[1] == 2:  # such scores tie now and then, but hardly for a whole batch
        is_blank &= (blank_rows > 1) | is_zero | is_blank.all()
    return [batch_set.sources[row] for row in np.flatnonzero(is_blank).tolist()]


def _is_flat(rows: NDArray[Any]) -> NDArray[np.bool_]:
    return np.concatenate([rows[chunk].min(axis=1) == rows[chunk].max(axis=1) for chunk in row_chunks(rows)])


def _repeated_batches(
    outputs: Sequence[NDArray[Any]], batch_set: BatchSet | Sent, *, is_quantised: bool
) -> list[str]:
    """Name the batches that have an earlier one's outputs, and not its inputs."""
    size, count = batch_set.batch_size, len(outputs[0])
    lengths = [min(size, count - first) for first in range(0, count, size)]
    names = [f"batch {number}" for number in range(len(lengths))]
    if isinstance(batch_set, BatchSet):
        names = [file.name for file in batch_set.contents.files]

    def values(index: int, rows: int) -> list[NDArray[Any]]:
        return [output[index * size :][:rows] for output in outputs]

    def have_other_inputs(earlier: int, later: int) -> bool:
        rows = lengths[later]
        if isinstance(batch_set, Sent):
            return any(
                batch_set.inputs[earlier * size + row] != batch_set.inputs[later * size + row]
                for row in range(rows)
            )
        if rows == size:
            files = batch_set.contents.files
            return files[earlier].checksum != files[later].checksum
        try:
            return not np.array_equal(batch_set[earlier].data[:rows], batch_set[later].data)
        except BinfeedError:  # the batch files are gone, and nothing else tells
            return False

    first_with: dict[tuple[bytes, ...], int] = {}
    copies: Counter[int] = Counter()
    repeats = []
    for index, rows in enumerate(lengths):
        if index and rows < size:  # a short batch is held against the beginning of the one before
            first_with[tuple(digests(values(index - 1, rows)))] = index - 1
        own = values(index, rows)
        earlier = first_with.setdefault(tuple(digests(own)), index)
        if not have_other_inputs(earlier, index):
            continue
        copies[earlier] += 1
        are_fractions = not is_quantised and any((each % 1).any() for each in own)
        are_many = any(len(np.unique(each)) >= _TELLING_VALUES for each in own)
        if are_many or (are_fractions and copies[earlier] >= max(_TELLING_RUN, len(lengths) // 2)):
            repeats.append(f"{names[index]} as {names[earlier]}")
    return repeats
