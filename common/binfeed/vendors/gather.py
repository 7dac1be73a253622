"""Gathers output files into one array of scores on disk, or refuses with every fault at once."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import Remarks, progress
from binfeed.core.text import counted, reason_table, some_names
from binfeed.evaluate.measure import plan_averaging
from binfeed.evaluate.metrics.classification import row_chunks
from binfeed.evaluate.views import Averaging, average_views
from binfeed.vendors.formats import BadOutputError, read_values
from binfeed.vendors.layout import Layout, OutputHints, UnclearLayoutError, find_layout, sample_rows
from binfeed.vendors.matching import Fault, Matched
from binfeed.vendors.parts import Part

_WITNESSES = 5  # files that vote on the layout, so that a damaged one does not decide it
_SHOWN_OF_A_KIND = 10


def gather_scores(
    matched: Matched,
    batch_set: BatchSet,
    known: OutputHints,
    output_name: str | None,
    path: Path,
    remarks: Remarks,
) -> NDArray[Any]:
    """Write [samples, width] to the .npy file `path`, and return it memory-mapped."""
    layout = _agreed_layout(matched, known, output_name)
    if known.raw and not known.dtype:
        remarks.note(f"The raw outputs are read as {layout} a sample, which alone fits the set.")
    reader = _Reader(batch_set, layout, known.raw, output_name, remarks)
    header = {
        "descr": np.lib.format.dtype_to_descr(np.dtype(np.float32) if layout.views > 1 else layout.dtype),
        "fortran_order": False,
        "shape": (batch_set.sample_count, layout.width),
    }
    faults = list(matched.faults)
    with (
        writing(path),
        path.open("wb") as stream,
        progress("Reading outputs", len(matched.files), "files") as advance,
    ):
        np.lib.format.write_array_header_1_0(stream, header)
        for part, file in matched.files:
            try:
                stream.writelines(scores.tobytes() for scores in reader.scores(part, file))
            except BadOutputError as error:
                faults.append((file.name, str(error)))
            advance(1)
    if faults:
        raise _refusal(matched.folder, faults)
    if blank := reader.blank:
        remarks.warn(
            f"Every class has the same score for {counted(len(blank), 'sample')} ({some_names(blank)}), "
            "as when a device leaves an output unwritten. They count as predicting class 0."
        )
    if repeats := reader.repeats:
        remarks.warn(
            f"The scores of an earlier batch come again in {counted(len(repeats), 'file')} "
            f"({some_names(repeats)}), as when a device leaves its last output in place. "
            "Unless those batches hold the same samples, run them again."
        )
    saved: NDArray[Any] = np.load(path, mmap_mode="r")
    return saved


@dataclass
class _Reader:
    batch_set: BatchSet
    layout: Layout
    raw: bool
    output_name: str | None
    remarks: Remarks

    def __post_init__(self) -> None:
        self.blank: list[str] = []
        self.repeats: list[str] = []
        self._first_files: dict[bytes, str] = {}
        self._averaging: Averaging | None = None

    def scores(self, part: Part, file: Path) -> Iterator[NDArray[Any]]:
        samples = sample_rows(read_values(file, self.output_name), part, self.layout, self.raw)
        not_finite: list[str] = []
        digest = hashlib.sha256()
        for rows in row_chunks(samples):
            views = np.asarray(samples[rows], self.layout.dtype)
            digest.update(views.tobytes())
            first = part.first + rows.start
            not_finite += self._sources(first, ~np.isfinite(views).all(axis=(1, 2)))
            if not not_finite:
                self.blank += self._sources(first, views.min(axis=(1, 2)) == views.max(axis=(1, 2)))
                yield self._averaged(views)
        if not_finite:
            raise BadOutputError(f"NaN or infinite: the scores of {some_names(not_finite)}")
        # Single samples may well repeat: datasets hold copies of a photo.
        if part.rows > 1 and (same := self._first_files.setdefault(digest.digest(), file.name)) != file.name:
            self.repeats.append(f"{file.name} as {same}")

    def _sources(self, first: int, chosen: NDArray[Any]) -> list[str]:
        return [self.batch_set.sources[first + row] for row in np.flatnonzero(chosen).tolist()]

    def _averaged(self, views: NDArray[Any]) -> NDArray[Any]:
        if self.layout.views == 1:
            return views
        self._averaging = self._averaging or plan_averaging(views[0], self.batch_set, None, self.remarks)
        return average_views(views, len(views), self._averaging.method)


def _agreed_layout(matched: Matched, known: OutputHints, output_name: str | None) -> Layout:
    votes: Counter[Layout] = Counter()
    faults: list[Fault] = []
    doubts: list[str] = []
    for part, file in matched.files:
        # A last batch may or may not be padded, so it votes only when no full one can.
        if votes.total() + len(doubts) >= _WITNESSES or ((votes or doubts) and part.rows < part.most_rows):
            break
        try:
            votes[find_layout(read_values(file, output_name), part, known)] += 1
        except UnclearLayoutError as error:
            doubts.append(f"{file} has {error}")
        except BadOutputError as error:
            faults.append((file.name, str(error)))
    if votes and votes.total() >= len(doubts):
        return max(votes, key=lambda each: (votes[each], each.views * each.width * each.dtype.itemsize))
    faults = [*matched.faults, *faults]
    raise BinfeedError("\n".join([*([str(_refusal(matched.folder, faults))] if faults else []), *doubts[:1]]))


def _refusal(folder: Path, faults: Sequence[Fault]) -> BinfeedError:
    """Each kind of fault gets its own lines, so that a thousand missing files cannot hide one NaN."""
    kinds: dict[str, list[Fault]] = {}
    for name, reason in faults:
        kind = reason.partition(":")[0] if reason.startswith(("missing", "extra", "short", "NaN")) else ""
        kinds.setdefault(kind, []).append((name, reason))
    tables = "\n".join(reason_table(rows, _SHOWN_OF_A_KIND) for rows in kinds.values())
    return BinfeedError(
        f"The outputs in {folder} cannot be scored, for {counted(len(faults), 'fault')}:\n{tables}\n"
        "Check that --batches is the set that the tool read, and run it again for what is lost or damaged."
    )
