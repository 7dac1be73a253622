"""The parts of a set that an output file may stand for, and the names that each goes by."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from binfeed.batches.format import Contents, Record
from binfeed.batches.plan import file_namer
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.evaluate.views import is_video_set

_REPLACED_IN_NAMES = re.compile(r"""^[.#]|[\s/\\"']""")  # as in CK's layout
_CK_SUFFIX = re.compile(r"\.rgb(8|f32)$")


class Part(NamedTuple):
    """`rows` samples from number `first` on. With padding, a device may answer with up to `most_rows`."""

    name: str
    first: int
    rows: int
    most_rows: int


@dataclass(frozen=True)
class NameIndex:
    """A set in parts. `by_stem` gives the numbers of the parts that a name fits: one, unless names clash."""

    unit: Literal["batch", "sample"]
    parts: Sequence[Part]
    by_stem: dict[str, list[int]]

    def find(self, stem: str) -> list[int]:
        return self.by_stem.get(stem) or self.by_stem.get(_plain(_CK_SUFFIX.sub("", stem)), [])


def whole_set(batch_set: BatchSet) -> Part:
    return Part("the set", 0, batch_set.sample_count, len(batch_set) * batch_set.batch_size)


def by_batch(batch_set: BatchSet, contents: Contents) -> NameIndex:
    size = batch_set.batch_size
    parts = [Part(file.name, number * size, file.rows, size) for number, file in enumerate(contents.files)]
    names = [[part.name] for part in parts]
    if is_video_set(batch_set) and batch_set.labels is not None:
        records = [Record("", label, 0, 0) for label in batch_set.labels.tolist()]
        with suppress(BinfeedError):  # names that are too long to exist
            for number, part in enumerate(parts):
                names[number].append(
                    file_namer("labels", size)(number, records[part.first : part.first + size])
                )
    return NameIndex("batch", parts, _index(names))


def by_sample(batch_set: BatchSet) -> NameIndex:
    parts = [Part(source, number, 1, 1) for number, source in enumerate(batch_set.sources)]
    names = ([_plain(os.path.basename(source)), _plain(source)] for source in batch_set.sources)
    return NameIndex("sample", parts, _index(names))


def _index(names_by_part: Iterable[Sequence[str]]) -> dict[str, list[int]]:
    """CK keeps a whole name, msame cuts it at the last dot, and ais_bench at the first."""
    exact: dict[str, list[int]] = {}
    cut_early: dict[str, list[int]] = {}
    for number, names in enumerate(names_by_part):
        for stem in {*names, *(os.path.splitext(name)[0] for name in names)}:
            exact.setdefault(stem, []).append(number)
        for stem in {name.partition(".")[0] for name in names}:
            cut_early.setdefault(stem, []).append(number)
    for stem, numbers in cut_early.items():
        exact.setdefault(stem, numbers)
    return exact


def _plain(name: str) -> str:
    return _REPLACED_IN_NAMES.sub("_", name)
