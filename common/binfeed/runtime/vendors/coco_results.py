"""The runner whose outputs are an application's final boxes, in COCO's results JSON."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from binfeed.batches.image_ids import image_ids, plain_id
from binfeed.batches.reader import BatchSet
from binfeed.core.doubts import doubt, gathering_caveats, left_out
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.resources import gc_paused
from binfeed.core.flags import flag_words
from binfeed.core.names import decode_text
from binfeed.core.progress import Remarks
from binfeed.core.text import byte_size, counted, some_names
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.models.model import Model
from binfeed.runtime.runner import Runner
from binfeed.runtime.vendors.files_runner import FileOptions

_LARGEST_FILE = 2_000_000_000
_GLANCE_BYTES = 1 << 16
_MOST_IN_A_PICTURE = 10_000
_FORM = 'a list such as [{"image_id": 1, "category_id": 3, "bbox": [left, top, width, height], "score": 0.9}]'


class _Result(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: float
    bbox: tuple[float, float, float, float]
    score: float


def holds_results(path: Path) -> bool:
    """Whether a file begins as COCO's results do, and unlike trtexec's JSON."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = decode_text(file.read(_GLANCE_BYTES))
    return '"image_id"' in start or '"bbox"' in start or "".join(start.split()) == "[]"


class ResultsRunner(Runner):
    """Gives the boxes in the file `source`, which are in their pictures' pixels, as a detector's outputs."""

    timed_by = "tool"

    def __init__(self, model: Model, source: Path, batch_set: BatchSet, options: FileOptions) -> None:
        if others := flag_words(replace(options, device=None, precision=None)):
            raise UsageError(
                f"{source} holds final boxes, so {others[0]} would have no effect. Leave it out."
            )
        decoder = "boxes:xywh,picture,ids" if batch_set.class_ids else "boxes:xywh,picture"
        super().__init__(replace(model, task="detection", decoder=decoder, class_names=()), Remarks())
        self.source, self._options, self.batch_sizes = source, options, [batch_set.batch_size]
        device, precision = options.device or "an unnamed device", options.precision or "unknown precision"
        self.info = BackendInfo("COCO results", device, "", precision, {})
        ids, places, table = _read(source)
        with gathering_caveats() as caveats:
            rows = np.array(self._rows_of(ids, batch_set), np.int64)[places]
        self.caveats += caveats
        counts = np.bincount(rows[rows >= 0], minlength=batch_set.sample_count)
        if counts.max() > _MOST_IN_A_PICTURE:
            raise BinfeedError(
                f"{source} has {counts.max():,} boxes for {batch_set.sources[counts.argmax()]}, and the "
                f"limit is {_MOST_IN_A_PICTURE:,}. Write the boxes that are left after NMS."
            )
        if empty := [batch_set.sources[row] for row in np.flatnonzero(counts == 0)]:
            self.remarks.note(
                f"{source} has no box for {counted(len(empty), 'picture')}: {some_names(empty)}."
            )
        in_order = table[rows >= 0][np.argsort(rows[rows >= 0], kind="stable")]
        self._pictures = np.split(in_order, counts.cumsum()[:-1])

    def _rows_of(self, ids: list[int | str], batch_set: BatchSet) -> list[int]:
        """Find each id's sample, or -1: all by the set's own ids, or else all by the files' names."""
        names: dict[int | str, int] = {}
        for row, source in enumerate(batch_set.sources):
            for name in set(map(plain_id, (source, PurePosixPath(source).name, PurePosixPath(source).stem))):
                names[name] = -1 if name in names else row
        own = {plain_id(each): row for row, each in enumerate(image_ids(batch_set))}
        by_id, by_name = ([rows.get(plain_id(each), -1) for each in ids] for rows in (own, names))
        is_padded = any(isinstance(each, str) and each != str(plain_id(each)) for each in ids)  # as 000139 is
        found = min((by_name, by_id) if is_padded else (by_id, by_name), key=lambda rows: rows.count(-1))
        both_fit = [row < 0 for row in by_id] == [row < 0 for row in by_name]
        if both_fit and by_id != by_name and not is_padded:
            finding = (
                f"Each image_id in {self.source} is both a picture's id and another's name. They are read "
                "as ids."
            )
            doubt("pairing", finding, "If they are names, write them with their suffixes")
        if unknown := [each for each, row in zip(ids, found, strict=True) if row < 0]:
            lacks = f"{counted(len(unknown), 'picture')} that {batch_set.path} lacks: {some_names(unknown)}"
            if len(unknown) == len(ids) or not (batch_set.subset or batch_set.skipped):
                raise BinfeedError(
                    f"{self.source} has boxes for {lacks}. The set's are {some_names(list(own))}. Give each "
                    "image_id as in the labels, or as the file's name, and give --batches the set of those "
                    "pictures."
                )
            left_out(f"Left out the boxes of {lacks}.")
        return found

    def examples(self, batch_set: BatchSet) -> Arrays:
        return {name: each[0] for name, each in _as_outputs(max(self._pictures, key=len)).items()}

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        yield from map(_as_outputs, self._pictures)

    def flags(self) -> list[str]:
        return flag_words(self._options)


def _as_outputs(table: NDArray[np.float64]) -> Arrays:
    return {"boxes": table[None, :, :4], "scores": table[None, :, 4], "classes": table[None, :, 5]}


@gc_paused()
def _read(path: Path) -> tuple[list[int | str], NDArray[np.int64], NDArray[np.float64]]:
    """Give the pictures' ids, each box's place among those, and [boxes, its bbox score class]."""
    if path.stat().st_size > _LARGEST_FILE:
        raise BinfeedError(
            f"{path} is over the limit of {byte_size(_LARGEST_FILE)}. Keep fewer boxes a picture."
        )
    ids: dict[int | str, int] = {}
    decoder, where = msgspec.json.Decoder(_Result), ""
    try:
        # One entry at a time, as a million objects would take most of a gigabyte.
        entries = msgspec.json.decode(decode_text(path.read_bytes()), type=list[msgspec.Raw])
        places, table = np.empty(len(entries), np.int64), np.empty((len(entries), 6))
        for number, entry in enumerate(entries):
            try:
                result = decoder.decode(entry)
            except msgspec.DecodeError:
                where = f" in entry {number + 1:,}"
                raise
            places[number] = ids.setdefault(result.image_id, len(ids))
            table[number] = *result.bbox, result.score, result.category_id
    except (msgspec.DecodeError, RecursionError) as error:
        cause = str(error).replace("`", "")
        raise BinfeedError(f"{path} is not COCO's results{where}: {cause}. Give {_FORM}.") from error
    if len(odd := np.flatnonzero((table[:, 4] < 0) | (table[:, 4] > 1.05))):
        raise BinfeedError(
            f"Entry {odd[0] + 1:,} of {path} has the score {table[odd[0], 4]:g}. Give scores from 0 to 1."
        )
    return list(ids), places, table
