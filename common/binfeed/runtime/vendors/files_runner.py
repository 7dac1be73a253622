"""The runner whose outputs are another tool's files."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.doubts import gathering_caveats
from binfeed.core.flags import flag_words, option
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.runtime.backends.session import Arrays, BackendInfo
from binfeed.runtime.backends.timing import Speed
from binfeed.runtime.models.model import Model
from binfeed.runtime.runner import Runner
from binfeed.runtime.vendors.freshness import doubt_unwritten
from binfeed.runtime.vendors.matching import ReadOptions, find_outputs
from binfeed.runtime.vendors.reading import (
    OutputReader,
    as_the_model_states,
    proven_tool,
    read_outputs,
    read_timings,
)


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
            self._found = found = as_the_model_states(
                find_outputs(path, batch_set, options, self.remarks), model
            )
        self.caveats += caveats
        self._timings = timings = read_timings(found, self.remarks, options.times)
        self.source = found.source
        self.batch_sizes = [timings.batch_size if timings else found.batch_size]
        self.timed_by = timings.timed_by if timings else "tool"
        self.took_another_output = bool(options.output_name)
        self.input_files = [file.name for file in batch_set.contents.files]
        device, precision = options.device or "an unnamed device", options.precision or "unknown precision"
        self.info = BackendInfo(proven_tool(found) or found.format.file_type.name, device, "", precision, {})

    def examples(self, batch_set: BatchSet) -> Arrays:
        self._readers = {
            output.name or "scores": OutputReader(self._found, output, batch_set, self.remarks)
            for output in self._found.outputs
        }
        with gathering_caveats() as caveats:
            pairs = zip(self._readers.items(), self._found.outputs, strict=True)
            examples = {name: reader.first_sample(output) for (name, reader), output in pairs}
        self.caveats += caveats
        return examples

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        yield from read_outputs(self._found, self._readers)

    def speed(self, batch_size: int, draft: Draft) -> Speed | None:
        return self._timings.speed if self._timings else None

    def review_pass(self, outputs: Arrays, batch_size: int) -> None:
        is_quantised = self._readers[next(iter(outputs))].layout.dtype.kind != "f"
        with gathering_caveats() as caveats:
            doubt_unwritten(list(outputs.values()), self._batch_set, is_quantised=is_quantised)
        self.caveats += caveats

    def flags(self) -> list[str]:
        return flag_words(self._options)
