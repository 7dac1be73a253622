"""What a vendor's module declares: which files are its own, and how to read their values and timings.

A module has a tuple `FORMATS` of `VendorFormat`, and a line in `table.VENDORS`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.speed import TimedBy
from binfeed.runtime.backends.timing import Speed, summarise


class FaultKind(Enum):
    """The ways in which outputs can be unusable. The value goes before the reason when a fault is shown."""

    MISSING = "missing: "
    EXTRA = "extra: "
    SHORT = "short: "
    TOO_LONG = "too long: "
    NOT_FINITE = "NaN or infinite: "
    OTHER = ""


class Fault(NamedTuple):
    """What is wrong with `subject`, which is an output file, or a batch or sample that has none."""

    subject: str
    kind: FaultKind
    reason: str


class BadOutputError(BinfeedError):
    """One output file cannot be used. `reason` leaves out the file's name, which the caller adds."""

    def __init__(self, reason: str, kind: FaultKind = FaultKind.OTHER) -> None:
        super().__init__(kind.value + reason)
        self.reason = reason
        self.kind = kind


class Values(NamedTuple):
    """A file's numbers, or a raw file's bytes. `width` is the length of a row, where the file states it."""

    array: NDArray[Any]
    width: int | None

    @classmethod
    def shaped(cls, array: NDArray[Any]) -> "Values":
        """Wrap an array whose shape the file states. [rows, 1000, 1, 1] is rows of 1,000."""
        width = next((side for side in reversed(array.shape[1:]) if side != 1), 1)
        return cls(array, width if array.ndim > 1 else None)


class Timings(NamedTuple):
    """A tool's time for each of its calls, of `batch_size` samples."""

    call_ms: NDArray[np.float64]
    batch_size: int
    includes_copies: bool  # to and from the device, as bench's times do
    elapsed_ms: float | None = None  # for all the calls, where they overlap or leave gaps

    @classmethod
    def pooled(cls, parts: Sequence["Timings"]) -> "Timings":
        calls = np.concatenate([each.call_ms for each in parts])
        return parts[0]._replace(call_ms=calls, elapsed_ms=sum(each.busy_ms for each in parts))

    @property
    def busy_ms(self) -> float:
        return self.elapsed_ms or float(self.call_ms.sum())

    @property
    def speed(self) -> Speed:
        return Speed(
            1000 * self.batch_size * len(self.call_ms) / self.busy_ms, summarise(self.call_ms / 1000)
        )

    @property
    def timed_by(self) -> TimedBy:
        return "tool" if self.includes_copies else "tool, compute only"


def milliseconds(times: ArrayLike) -> NDArray[np.float64]:
    """Check a tool's list of durations. Raises ValueError."""
    array = np.array(times, np.float64)
    if not array.size or not (np.isfinite(array) & (array > 0)).all():
        raise ValueError("its times are not a list of milliseconds")
    return array


class OutputFile(NamedTuple):
    """A file that a tool may have written. `name` is its path below the folder of outputs.

    `input` is the name of the batch or sample that it answers, or else the batch's number, from 0.
    `output` is which of the model's outputs it holds, where the tool writes a file for each.
    `dtype` is that of a raw file, where the tool always uses one.
    """

    name: str
    input: str | int
    output: str | None = None
    dtype: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileType:
    """One way to store values in a file, which several tools may share."""

    suffix: str
    name: str = "files"
    """The run's backend, where the files prove no tool."""
    read: Callable[[Path, str | None], Values]
    """Takes a file that is not empty, and which of its `output_names` to read. Raises BadOutputError."""
    raw: bool = False
    """The file does not state its values' type, so `read` returns its bytes."""
    output_names: Callable[[Path], list[str]] | None = None
    """Lists a file's outputs, where one file holds them all. Raises BadOutputError."""
    may_hold_whole_set: bool = False
    holds_values: Callable[[Path], bool] | None = None
    """Tells an output from a log, where logs have this suffix too."""


FindFiles = Callable[[Path, Sequence[str]], Iterable[OutputFile]]


@dataclass(frozen=True, kw_only=True)
class VendorFormat:
    """The files of one type that one tool writes. `tool` is the run's backend, if it `is_proven`."""

    tool: str
    file_type: FileType
    find_files: FindFiles
    """Takes a folder, and the names of its files that have the type's suffix. It may look in subfolders."""
    example: str
    """An output's name without its suffix, with {} for the input's name."""
    is_proven: Callable[[Path], bool] = lambda folder: True
    """Whether the folder of outputs shows that the tool wrote them, where any script might use such names."""
    read_timings: Callable[[Path, int, Remarks], Timings | None] | None = None
    """Takes the folder of outputs, and the number of samples that one file answers."""
    timings_name: re.Pattern[str] | None = None
    """The name of a file of timings that lies among the outputs."""
    run_folder: re.Pattern[str] | None = None
    """The name of the folder that the tool makes for each run."""


def files_named(pattern: str) -> FindFiles:
    """Find files by a regular expression for a name without its suffix, with groups `input` and `output`."""
    compiled = re.compile(pattern, re.DOTALL)

    def find_files(_folder: Path, names: Sequence[str]) -> Iterator[OutputFile]:
        for name in names:
            if match := compiled.fullmatch(name.rpartition(".")[0]):
                yield OutputFile(name, match["input"], match.groupdict().get("output"))

    return find_files
