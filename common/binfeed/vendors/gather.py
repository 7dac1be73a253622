"""Gathers output files into an array on disk for each output, or refuses with every fault at once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import Remarks, progress
from binfeed.core.text import counted, reason_table, some_names
from binfeed.evaluate.accuracy_pass import NpyWriter
from binfeed.evaluate.measure import require_space
from binfeed.evaluate.metrics.task import Scoring
from binfeed.evaluate.outputs import row_chunks
from binfeed.evaluate.scoring import main_first
from binfeed.evaluate.views import Averaging, average_views, plan_averaging
from binfeed.vendors.formats import BadOutputError, Fault, FaultKind
from binfeed.vendors.freshness import doubt_unwritten
from binfeed.vendors.layout import Layout, OutputHints, UnclearLayoutError, find_layout, sample_rows
from binfeed.vendors.matching import FoundOutput, FoundOutputs, Span
from binfeed.vendors.plain import NPY

_VOTING_FILES = 5  # several, so that a damaged one does not decide the layout
_SHOWN_OF_A_KIND = 10


def gather_outputs(
    found: FoundOutputs, scoring: Scoring, path_of: Callable[[int], Path]
) -> dict[str, NDArray[Any]]:
    """Write each output as [samples, ...] to the .npy file of its place, with the main one first.

    Returns them by name, memory-mapped.
    """
    by_name = {
        output.name or "scores": _OutputReader(found, output, scoring.batch_set, scoring.remarks)
        for output in found.outputs
    }
    names = main_first({name: reader.example for name, reader in by_name.items()}, scoring)
    sample_bytes = sum(reader.example.nbytes for reader in by_name.values())
    require_space(path_of(0).parent, sample_bytes * scoring.batch_set.sample_count, fewer="outputs")
    faults, stored = list(found.faults), {}
    with progress("Reading outputs", sum(len(each.files) for each in found.outputs), "files") as advance:
        for place, output in enumerate(names):
            reader = by_name[output]
            with closing(NpyWriter(path_of(place), reader.example, scoring.batch_set.sample_count)) as writer:
                for span, name in reader.output.files:
                    try:
                        for rows in reader.rows(span, name):
                            writer.write(rows)
                    except BadOutputError as error:
                        faults.append(Fault(name, error.kind, error.reason))
                    advance(1)
                if not faults:
                    stored[output] = writer.finish()
    if faults:
        raise _refusal(found.outputs[0].folder, faults)
    is_quantised = by_name[names[0]].layout.dtype.kind != "f"
    doubt_unwritten(list(stored.values()), scoring.batch_set, is_quantised=is_quantised)
    return stored


class _OutputReader:
    """Reads one output's files."""

    def __init__(
        self, found: FoundOutputs, output: FoundOutput, batch_set: BatchSet, remarks: Remarks
    ) -> None:
        self.output = output
        self._batch_set = batch_set
        self._remarks = remarks
        self._hints = hints = OutputHints.of(output, batch_set)
        self.layout = layout = _layout_by_vote(output, hints, found.faults)
        self._averaging: Averaging | None = None
        subject = f"Output {output.name} is" if found.outputs[1:] else "The outputs are"
        if hints.raw and not hints.dtype:
            remarks.note(f"{subject} raw, and read as {layout} a sample, which alone fits.")
        # Text states no type, so its whole numbers are read as floats.
        if output.quantisation and layout.dtype.kind == "f" and (hints.raw or output.file_type is NPY):
            way_out = "Give their --dtype too" if hints.raw and not hints.dtype else "Leave it out"
            raise UsageError(f"--dequantize is for integers. {subject} {layout.dtype}. {way_out}.")
        if not output.quantisation and layout.dtype.kind != "f" and layout.dtype.itemsize <= 2 < layout.size:
            remarks.note(f"{subject} kept as {layout.dtype}. For quantised values, pass --dequantize.")
        stored = np.dtype(np.float32) if layout.views > 1 or output.quantisation else layout.dtype
        self.example = np.broadcast_to(np.zeros((), stored), layout.shape)

    def rows(self, span: Span, name: str) -> Iterator[NDArray[Any]]:
        """Yield one file's samples, some at a time, or raise BadOutputError."""
        samples = sample_rows(self.output.read(name), span, self.layout, self._hints)
        not_finite: list[str] = []
        for rows in row_chunks(samples):
            views = np.asarray(samples[rows], self.layout.dtype)
            if self.output.quantisation:
                views = self.output.quantisation.to_real(views)
            first, flat = span.first + rows.start, views.reshape(len(views), -1)
            not_finite += self._sources(first, ~np.isfinite(flat).all(axis=1))
            if not not_finite:
                yield self._averaged(views)
        if not_finite:
            raise BadOutputError(f"the scores of {some_names(not_finite)}", FaultKind.NOT_FINITE)

    def _sources(self, first: int, chosen: NDArray[Any]) -> list[str]:
        return [self._batch_set.sources[first + row] for row in np.flatnonzero(chosen).tolist()]

    def _averaged(self, views: NDArray[Any]) -> NDArray[Any]:
        if self.layout.views == 1:
            return views
        self._averaging = self._averaging or plan_averaging(views[0], self._batch_set, None, self._remarks)
        return average_views(views, len(views), self._averaging.method)


def _layout_by_vote(output: FoundOutput, hints: OutputHints, unpaired: Sequence[Fault]) -> Layout:
    """Take the layout that most of the first files have. A tie goes to the larger, as files get cut short."""
    votes: Counter[Layout] = Counter()
    faults: list[Fault] = []
    unclear: list[str] = []
    for span, name in output.files:
        # A last batch may or may not be padded, so it votes only when no full one can.
        if votes.total() + len(unclear) >= _VOTING_FILES or (
            (votes or unclear) and span.rows < span.padded_rows
        ):
            break
        try:
            votes[find_layout(output.read(name), str(output.folder / name), span, hints)] += 1
        except UnclearLayoutError as error:
            unclear.append(str(error))
        except BadOutputError as error:
            faults.append(Fault(name, error.kind, error.reason))
    if votes and votes.total() >= len(unclear):
        return max(votes, key=lambda each: (votes[each], each.views * each.size * each.dtype.itemsize))
    faults = [*unpaired, *faults]
    raise BinfeedError("\n".join([*([str(_refusal(output.folder, faults))] if faults else []), *unclear[:1]]))


def _refusal(folder: Path, faults: Sequence[Fault]) -> BinfeedError:
    """Word the faults, some of each kind, so that a thousand missing files cannot hide one NaN."""
    kinds: dict[FaultKind, list[tuple[str, str]]] = {}
    faults = list(dict.fromkeys(faults))  # a file may be read once for each output
    for fault in faults:
        kinds.setdefault(fault.kind, []).append((fault.subject, fault.kind.value + fault.reason))
    tables = "\n".join(reason_table(rows, _SHOWN_OF_A_KIND) for rows in kinds.values())
    return BinfeedError(
        f"The outputs in {folder} cannot be scored, for {counted(len(faults), 'fault')}:\n{tables}\n"
        "Check that --batches is the set that the tool read, and run it again for what is lost or damaged."
    )
