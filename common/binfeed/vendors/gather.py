"""Gathers output files into one array of scores on disk, or refuses with every fault at once."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import Remarks, progress
from binfeed.core.text import counted, reason_table, some_names
from binfeed.evaluate.outputs import row_chunks
from binfeed.evaluate.views import Averaging, average_views, plan_averaging
from binfeed.vendors.formats import BadOutputError, Fault, FaultKind
from binfeed.vendors.layout import Layout, OutputHints, UnclearLayoutError, find_layout, sample_rows
from binfeed.vendors.matching import FoundOutputs, Span

_VOTING_FILES = 5  # several, so that a damaged one does not decide the layout
_SHOWN_OF_A_KIND = 10


def gather_scores(found: FoundOutputs, batch_set: BatchSet, path: Path, remarks: Remarks) -> NDArray[Any]:
    """Write [samples, width] to the .npy file `path`, and return it memory-mapped."""
    hints = OutputHints.of(found, batch_set)
    layout = _layout_by_vote(found, hints)
    if hints.raw and not hints.dtype:
        remarks.note(f"The raw outputs are read as {layout} a sample, which alone fits the set.")
    reader = _ScoreReader(found, batch_set, layout, remarks)
    header = {
        "descr": np.lib.format.dtype_to_descr(np.dtype(np.float32) if layout.views > 1 else layout.dtype),
        "fortran_order": False,
        "shape": (batch_set.sample_count, layout.width),
    }
    faults = list(found.faults)
    with (
        writing(path),
        path.open("wb") as stream,
        progress("Reading outputs", len(found.files), "files") as advance,
    ):
        np.lib.format.write_array_header_1_0(stream, header)
        for span, name in found.files:
            try:
                stream.writelines(scores.tobytes() for scores in reader.scores(span, name))
            except BadOutputError as error:
                faults.append(Fault(name, error.kind, error.reason))
            advance(1)
    if faults:
        raise _refusal(found.folder, faults)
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


class _ScoreReader:
    """Reads files' scores, and keeps the names of blank samples and repeated batches for a warning."""

    def __init__(self, found: FoundOutputs, batch_set: BatchSet, layout: Layout, remarks: Remarks) -> None:
        self.found = found
        self.batch_set = batch_set
        self.layout = layout
        self.remarks = remarks
        self.blank: list[str] = []
        self.repeats: list[str] = []
        self._name_by_digest: dict[bytes, str] = {}
        self._averaging: Averaging | None = None

    def scores(self, span: Span, name: str) -> Iterator[NDArray[Any]]:
        """Yield one file's scores, some rows at a time, or raise BadOutputError."""
        samples = sample_rows(self.found.read(name), span, self.layout, self.found.format.file_type.raw)
        not_finite: list[str] = []
        digest = hashlib.sha256()
        for rows in row_chunks(samples):
            views = np.asarray(samples[rows], self.layout.dtype)
            digest.update(views.tobytes())
            first = span.first + rows.start
            not_finite += self._sources(first, ~np.isfinite(views).all(axis=(1, 2)))
            if not not_finite:
                self.blank += self._sources(first, views.min(axis=(1, 2)) == views.max(axis=(1, 2)))
                yield self._averaged(views)
        if not_finite:
            raise BadOutputError(f"the scores of {some_names(not_finite)}", FaultKind.NOT_FINITE)
        # Single samples may well repeat: datasets hold copies of a photo.
        if span.rows > 1 and (same := self._name_by_digest.setdefault(digest.digest(), name)) != name:
            self.repeats.append(f"{name} as {same}")

    def _sources(self, first: int, chosen: NDArray[Any]) -> list[str]:
        return [self.batch_set.sources[first + row] for row in np.flatnonzero(chosen).tolist()]

    def _averaged(self, views: NDArray[Any]) -> NDArray[Any]:
        if self.layout.views == 1:
            return views
        self._averaging = self._averaging or plan_averaging(views[0], self.batch_set, None, self.remarks)
        return average_views(views, len(views), self._averaging.method)


def _layout_by_vote(found: FoundOutputs, hints: OutputHints) -> Layout:
    """Take the layout that most of the first files have. A tie goes to the larger, as files get cut short."""
    votes: Counter[Layout] = Counter()
    faults: list[Fault] = []
    unclear: list[str] = []
    for span, name in found.files:
        # A last batch may or may not be padded, so it votes only when no full one can.
        if votes.total() + len(unclear) >= _VOTING_FILES or (
            (votes or unclear) and span.rows < span.padded_rows
        ):
            break
        try:
            votes[find_layout(found.read(name), str(found.folder / name), span, hints)] += 1
        except UnclearLayoutError as error:
            unclear.append(str(error))
        except BadOutputError as error:
            faults.append(Fault(name, error.kind, error.reason))
    if votes and votes.total() >= len(unclear):
        return max(votes, key=lambda each: (votes[each], each.views * each.width * each.dtype.itemsize))
    faults = [*found.faults, *faults]
    raise BinfeedError("\n".join([*([str(_refusal(found.folder, faults))] if faults else []), *unclear[:1]]))


def _refusal(folder: Path, faults: Sequence[Fault]) -> BinfeedError:
    """Word the faults, some of each kind, so that a thousand missing files cannot hide one NaN."""
    kinds: dict[FaultKind, list[tuple[str, str]]] = {}
    for fault in faults:
        kinds.setdefault(fault.kind, []).append((fault.subject, fault.kind.value + fault.reason))
    tables = "\n".join(reason_table(rows, _SHOWN_OF_A_KIND) for rows in kinds.values())
    return BinfeedError(
        f"The outputs in {folder} cannot be scored, for {counted(len(faults), 'fault')}:\n{tables}\n"
        "Check that --batches is the set that the tool read, and run it again for what is lost or damaged."
    )
