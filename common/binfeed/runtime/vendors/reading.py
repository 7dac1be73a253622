"""Reads the outputs and timings that were found. Files are refused with every fault at once."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import row_chunks
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import Remarks
from binfeed.core.text import counted, reason_table, some_names
from binfeed.runtime.backends.session import Arrays
from binfeed.runtime.models.model import Model
from binfeed.runtime.vendors.formats import BadOutputError, Fault, FaultKind, Timings
from binfeed.runtime.vendors.layout import Layout, OutputHints, UnclearLayoutError, find_layout, sample_rows
from binfeed.runtime.vendors.matching import FoundOutput, FoundOutputs, Span
from binfeed.runtime.vendors.plain import NPY, read_times
from binfeed.runtime.views import Averaging, average_views, plan_averaging, regroup

CHECK_THE_SET = (
    "Check that --batches is the set that the tool read, and run it again for what is lost or damaged."
)

_VOTING_FILES = 5  # several, so that a damaged one does not decide the layout
_SHOWN_OF_A_KIND = 10
_CHUNK_VALUES = 1 << 17


def read_outputs(found: FoundOutputs, readers: Mapping[str, "OutputReader"]) -> Iterator[Arrays]:
    """Yield the samples' rows of each output, by its reader's name."""
    faults = list(found.faults)

    def rows_of(reader: OutputReader, output: FoundOutput) -> Iterator[NDArray[Any]]:
        for span, file in output.files:
            try:
                yield from reader.rows(output, span, file)
            except BadOutputError as error:
                faults.append(Fault(file, error.kind, error.reason))

    size = max(1, _CHUNK_VALUES // sum(reader.layout.size for reader in readers.values()))
    pairs = zip(readers.values(), found.outputs, strict=True)
    for outputs in zip_longest(*(regroup(rows_of(*pair), size) for pair in pairs)):
        if not faults:  # after one, the rest are read only for their own
            yield dict(zip(readers, outputs, strict=True))
    if faults:
        raise _refusal(found.outputs[0].folder, faults)


def read_timings(found: FoundOutputs, remarks: Remarks, times: Path | None = None) -> Timings | None:
    """Read the list `times`, else the tool's own timings, else a list that lies among the outputs."""
    read, folder = found.format.read_timings, found.outputs[0].folder
    if read and not times and (timings := read(folder, found.batch_size, remarks)):
        return timings
    if (times := times or found.times) is None:
        return None
    timings = read_times(times, found.batch_size, remarks)
    spans = [span for span, _ in found.outputs[0].files]
    samples = sum(span.rows for span in spans), len(spans) * found.batch_size
    if len(timings.call_ms) in samples and len(timings.call_ms) > len(spans):
        raise BinfeedError(
            f"{times} has a line for each sample, and a file holds {found.batch_size:,}. Write the "
            "milliseconds for a whole file on each line, or run at batch size 1."
        )
    return timings


def as_the_model_states(found: FoundOutputs, model: Model) -> FoundOutputs:
    """Give a lone output the type, shape and scale that the model's file has, unless they were named."""
    [output, *others], spec = found.outputs, model.only_output
    if others or spec is None or not output.files:
        return found
    dtype = output.dtype
    if output.file_type.raw:
        sides = tuple(filter(None, spec.shape[1:]))
        is_fixed = len(sides) == len(spec.shape) - 1 > 0 and not output.classes
        dtype = dtype or spec.dtype.name
        output = replace(output, dtype=dtype, shape=output.shape or (sides if is_fixed else None))
    elif output.file_type is NPY:
        with suppress(BadOutputError):  # which is reported when it is read
            dtype = output.read(output.files[0][1]).array.dtype.name
    if dtype == spec.dtype.name:
        output = replace(output, quantisation=output.quantisation or spec.quantisation)
    return replace(found, outputs=[output])


def proven_tool(found: FoundOutputs) -> str | None:
    """Name the tool, if its files could be nobody else's."""
    return found.format.tool if found.format.is_proven(found.outputs[0].folder) else None


class OutputReader:
    """Reads one output's files, in the layout that the first of them have."""

    def __init__(
        self, found: FoundOutputs, output: FoundOutput, batch_set: BatchSet, remarks: Remarks
    ) -> None:
        self._batch_set = batch_set
        self._remarks = remarks
        self._hints = hints = OutputHints(output, batch_set)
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

    def first_sample(self, output: FoundOutput) -> NDArray[Any]:
        try:
            return np.asarray(next(self.rows(output, *output.files[0]))[0])
        except BadOutputError:  # which is reported with the other files' faults
            is_converted = self.layout.views > 1 or output.quantisation
            return np.zeros(self.layout.shape, np.float32 if is_converted else self.layout.dtype)

    def rows(self, output: FoundOutput, span: Span, name: str) -> Iterator[NDArray[Any]]:
        """Yield one file's samples, some at a time, or raise BadOutputError."""
        samples = sample_rows(output.read(name), span, self.layout, self._hints)
        not_finite: list[str] = []
        for rows in row_chunks(samples):
            views = np.asarray(samples[rows], self.layout.dtype)
            if output.quantisation:
                views = output.quantisation.to_real(views)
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
            return views[:, 0]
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
        f"The outputs in {folder} cannot be scored, for "
        f"{counted(len(faults), 'fault')}:\n{tables}\n{CHECK_THE_SET}"
    )
