"""The runner whose outputs are another tool's files. It refuses them with every fault at once."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import row_chunks
from binfeed.core.doubts import gathering_caveats
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.flags import flag_words, option
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.text import counted, reason_table, some_names
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.backends.timing import Speed, summarise
from binfeed.runtime.models.model import Model
from binfeed.runtime.runner import Runner
from binfeed.runtime.vendors.formats import BadOutputError, Fault, FaultKind
from binfeed.runtime.vendors.freshness import doubt_unwritten
from binfeed.runtime.vendors.layout import Layout, OutputHints, UnclearLayoutError, find_layout, sample_rows
from binfeed.runtime.vendors.matching import FoundOutput, FoundOutputs, ReadOptions, Span, find_outputs
from binfeed.runtime.vendors.plain import NPY
from binfeed.runtime.views import Averaging, average_views, plan_averaging, regroup

_VOTING_FILES = 5  # several, so that a damaged one does not decide the layout
_SHOWN_OF_A_KIND = 10
_CHUNK_VALUES = 1 << 17


@dataclass(frozen=True, kw_only=True)
class FileOptions(ReadOptions):
    """How to read a tool's files, and the `device` and `precision` that the report is to name."""

    device: str | None = option("--device", None)
    precision: str | None = option("--precision", None)


class FilesRunner(Runner):
    """A run that was made elsewhere, and left its files at `path`. `source` is the folder that is read."""

    def __init__(self, model: Model, path: Path, batch_set: BatchSet, options: FileOptions) -> None:
        super().__init__(model, Remarks())
        self._batch_set, self._options = batch_set, options
        with gathering_caveats() as caveats:
            self._found = found = find_outputs(path, batch_set, options, self.remarks)
        self.caveats += caveats
        read, folder = found.format.read_timings, found.outputs[0].folder
        self._timings = timings = read(folder, found.batch_size, self.remarks) if read else None
        self.source = found.source
        self.batch_sizes = [timings.batch_size if timings else found.batch_size]
        self.timed_by = "tool, compute only" if timings and not timings.includes_copies else "tool"
        self.took_another_output = bool(options.output_name)
        self.input_files = [file.name for file in batch_set.contents.files]
        device, precision = options.device or "an unnamed device", options.precision or "unknown precision"
        self.info = BackendInfo(found.format.tool, device, "", precision, {})

    def examples(self, batch_set: BatchSet) -> Arrays:
        self._readers = {
            output.name or "scores": _OutputReader(self._found, output, batch_set, self.remarks)
            for output in self._found.outputs
        }
        with gathering_caveats() as caveats:
            examples = {name: reader.first_sample() for name, reader in self._readers.items()}
        self.caveats += caveats
        return examples

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        faults = list(self._found.faults)

        def rows_of(reader: _OutputReader) -> Iterator[NDArray[Any]]:
            for span, file in reader.output.files:
                try:
                    yield from reader.rows(span, file)
                except BadOutputError as error:
                    faults.append(Fault(file, error.kind, error.reason))

        size = max(1, _CHUNK_VALUES // sum(reader.layout.size for reader in self._readers.values()))
        for outputs in zip_longest(*(regroup(rows_of(reader), size) for reader in self._readers.values())):
            if not faults:  # after one, the rest are read only for their own
                yield dict(zip(self._readers, outputs, strict=True))
        if faults:
            raise _refusal(self._found.outputs[0].folder, faults)

    def speed(self, batch_size: int, draft: Draft) -> Speed | None:
        timings = self._timings
        return Speed(timings.throughput, summarise(timings.call_ms / 1000)) if timings else None

    def review(self, outputs: Arrays) -> None:
        is_quantised = self._readers[next(iter(outputs))].layout.dtype.kind != "f"
        with gathering_caveats() as caveats:
            doubt_unwritten(list(outputs.values()), self._batch_set, is_quantised=is_quantised)
        self.caveats += caveats

    def flags(self) -> list[str]:
        return flag_words(self._options)


class _OutputReader:
    """Reads one output's files."""

    def __init__(
        self, found: FoundOutputs, output: FoundOutput, batch_set: BatchSet, remarks: Remarks
    ) -> None:
        self.output = output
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

    def first_sample(self) -> NDArray[Any]:
        try:
            return np.asarray(next(self.rows(*self.output.files[0]))[0])
        except BadOutputError:  # which is reported with the other files' faults
            is_converted = self.layout.views > 1 or self.output.quantisation
            return np.zeros(self.layout.shape, np.float32 if is_converted else self.layout.dtype)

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
        f"The outputs in {folder} cannot be scored, for {counted(len(faults), 'fault')}:\n{tables}\n"
        "Check that --batches is the set that the tool read, and run it again for what is lost or damaged."
    )
