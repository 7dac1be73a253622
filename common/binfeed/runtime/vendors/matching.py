"""Finds a tool's output files, and pairs each with a batch or a sample of the set."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from binfeed.batches.existing import own_listings
from binfeed.batches.format import IMPORTER, Record
from binfeed.batches.plan import file_namer
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.flags import option
from binfeed.core.progress import Remarks
from binfeed.core.text import counted, printable, shell_word, some_names
from binfeed.recipes.quantisation import Quantisation
from binfeed.runtime.vendors.ck.layout import SUFFIXES, as_file_name
from binfeed.runtime.vendors.formats import (
    BadOutputError,
    Fault,
    FaultKind,
    FileType,
    OutputFile,
    Values,
    VendorFormat,
)
from binfeed.runtime.vendors.freshness import doubt_old
from binfeed.runtime.vendors.plain import TIMES
from binfeed.runtime.vendors.table import all_formats

RAW_TYPES = ("float32", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64")
GIVE_THE_FOLDER = "Give the folder that the tool wrote, and as --batches the set that it read."

_NUMBERS = re.compile(r"[0-9]+(_[0-9]+)*")

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user says of the outputs, where the files leave it open.

    An entry of a tuple is VALUE for every output, or NAME=VALUE for one.
    """

    dtype: tuple[str, ...] = option("--dtype", ())
    shape: tuple[str, ...] = option("--shape", ())
    dequantize: tuple[str, ...] = option("--dequantize", ())
    classes: int | None = option("--classes", None)
    output_name: str | None = option("--output-name", None)
    times: Path | None = option("--times", None)


class Span(NamedTuple):
    """The samples that one output file answers: a batch, one sample or the whole set.

    They are `rows` samples from number `first` on. With padding, the file may hold up to `padded_rows`.
    """

    name: str
    first: int
    rows: int
    padded_rows: int


@dataclass(frozen=True, kw_only=True)
class FoundOutput:
    """One of the model's outputs: its files by their names below `folder`, in the set's order.

    `name` is None where the tool tells no outputs apart. The rest is what the user or the tool says of it.
    """

    name: str | None
    folder: Path
    file_type: FileType
    files: list[tuple[Span, str]]
    dtype: str | None
    shape: tuple[int, ...] | None
    classes: int | None
    quantisation: Quantisation | None

    def read(self, name: str) -> Values:
        """Read one file's values, or raise BadOutputError."""
        path = self.folder / name
        try:
            if not path.stat().st_size:
                raise BadOutputError("the file is empty", FaultKind.SHORT)
            return self.file_type.read(path, self.name)
        except OSError as error:
            raise BadOutputError(f"cannot be read: {error.strerror or error}") from error


@dataclass(frozen=True)
class FoundOutputs:
    """What a tool wrote for a set. `source` is the file or the one run's folder that was found.

    `batch_size` is the set's, or 1 where each sample has a file. `faults` are the missing and extra files,
    which are reported with those of reading. `times` is a plain list of milliseconds among the outputs.
    """

    source: Path
    format: VendorFormat
    batch_size: int
    outputs: list[FoundOutput]
    faults: list[Fault]
    times: Path | None = None


def find_outputs(path: Path, batch_set: BatchSet, options: ReadOptions, remarks: Remarks) -> FoundOutputs:
    """Find the set's outputs in `path`: their folder, the folder above it, or one file with them all."""
    set_folder, contents = batch_set.path.resolve(), batch_set.contents
    own_names = {*(file.name for file in contents.files), *own_listings(batch_set.path)}
    set_files = {set_folder / name for name in own_names}
    set_files |= {options.times.resolve()} if options.times else set()
    if path.is_dir():
        indexes = [_index_batches(batch_set), index_samples(batch_set)]
        folder = _run_folder(path, indexes, set_files, remarks)
        found = _find_in_folder(folder, indexes, set_files, options, remarks)
    else:
        found = _find_in_one_file(path, batch_set, set_files, options, remarks)
    # Outputs that are named after the samples, or answer imported tensors, may well be older than the set.
    spans = (span for output in found.outputs for span, _ in output.files)
    if contents.settings.made_by != IMPORTER and not {span.name for span in spans} & set(batch_set.sources):
        doubt_old({name: each.folder / name for each in found.outputs for _, name in each.files}, batch_set)
    return found


def find_for_batches(
    path: Path, spans: Sequence[Span], options: ReadOptions, remarks: Remarks
) -> FoundOutputs:
    """Find the outputs for some batch files that are no set."""
    indexes = [_NameIndex("batch", spans, ([span.name] for span in spans))]
    return _find_in_folder(_run_folder(path, indexes, (), remarks), indexes, (), options, remarks)


def _chosen_outputs(
    folder: Path, file_type: FileType, files: Sequence[OutputFile], options: ReadOptions
) -> dict[str | None, list[OutputFile]]:
    """Group the files by the outputs to read, which are all that there are unless one is named."""
    groups: dict[str | None, list[OutputFile]] = {}
    for file in files:
        groups.setdefault(file.output, []).append(file)
    if file_type.output_names:
        for file in files:
            with suppress(BadOutputError, OSError):  # reported when it is read
                groups = {name: list(files) for name in file_type.output_names(folder / file.name)}
                break
    names = sorted(filter(None, groups), key=lambda name: (len(name) if name.isdecimal() else 0, name))
    if options.dtype and not file_type.raw:
        raise UsageError(f"--dtype is for raw outputs, and these are {file_type.suffix} files. Leave it out.")
    if options.output_name and not (names or file_type.output_names):
        raise UsageError("--output-name picks among several outputs, and these files hold one. Leave it out.")
    if not names:
        return groups
    settings = (*options.dtype, *options.shape, *options.dequantize)
    named = [options.output_name, *(setting.rpartition("=")[0] for setting in settings)]
    if unknown := [name for name in named if name and name not in names]:
        raise BinfeedError(
            f"{folder} holds the model's {'outputs' if names[1:] else 'output'} {some_names(names, 10)}, and "
            f"none called {printable(unknown[0])}. Use one of those names."
        )
    return {name: groups[name] for name in names if options.output_name in (None, name)}


def _described(
    name: str | None,
    folder: Path,
    file_type: FileType,
    files: list[tuple[Span, str]],
    options: ReadOptions,
    tool_dtype: str | None = None,
) -> FoundOutput:
    """Join an output's files with what the options say of it."""

    def setting(flag: str, entries: Sequence[str], parse: Callable[[str], _Value]) -> _Value | None:
        texts = {key: text for key, _, text in (each.rpartition("=") for each in entries)}
        if name is None and texts.keys() - {""}:
            raise UsageError(f"These files hold one output, which has no name. Give {flag} its value alone.")
        text = texts.get(name or "", texts.get(""))
        return None if text is None else parse(text)

    return FoundOutput(
        name=name,
        folder=folder,
        file_type=file_type,
        files=files,
        dtype=setting("--dtype", options.dtype, _raw_type) or tool_dtype,
        shape=setting("--shape", options.shape, parse_shape),
        classes=options.classes,
        quantisation=setting("--dequantize", options.dequantize, Quantisation.parse),
    )


def _raw_type(text: str) -> str:
    if text not in RAW_TYPES:
        raise UsageError(f"--dtype is {text!r}. Use {', '.join(RAW_TYPES)}.")
    return text


def parse_shape(text: str, flag: str = "--shape") -> tuple[int, ...]:
    """Read one sample's shape."""
    if not re.fullmatch("[1-9][0-9]{0,8}([,x][1-9][0-9]{0,8}){0,7}", text):
        raise UsageError(f"{flag} is {text!r}. Give one sample's sides, without the batch: 3,224,224.")
    return tuple(map(int, re.split("[,x]", text)))


def _find_in_one_file(
    path: Path, batch_set: BatchSet, set_files: Collection[Path], options: ReadOptions, remarks: Remarks
) -> FoundOutputs:
    if path.is_file() and path.resolve() not in set_files:
        for vendor_format, files in _claims(path.parent, [path.name]):
            file_type = vendor_format.file_type
            may_hold_all = file_type.may_hold_whole_set or len(batch_set) == 1
            if may_hold_all and any(file.name == path.name for file in files):
                names = _chosen_outputs(path.parent, file_type, [OutputFile(path.name, 0)], options)
                remarks.note(f"{path.name} names no samples, so its rows are taken to be in the set's order.")
                size = batch_set.batch_size
                span = Span("the set", 0, batch_set.sample_count, len(batch_set) * size)
                outputs = [
                    _described(name, path.parent, file_type, [(span, path.name)], options) for name in names
                ]
                return FoundOutputs(path, vendor_format, size, outputs, [])
    cause = "cannot hold the whole set's outputs" if path.exists() else "does not exist"
    raise BinfeedError(
        f"{path} {cause}. Give the folder of outputs, or one {' or '.join(_whole_set_suffixes())} file "
        "with all of them."
    )


def _whole_set_suffixes() -> list[str]:
    return sorted({each.file_type.suffix for each in all_formats() if each.file_type.may_hold_whole_set})


class _NameIndex:
    """A set's batches or samples, to be looked up by the names that tools give them."""

    def __init__(
        self, unit: Literal["batch", "sample"], spans: Sequence[Span], names: Iterable[Sequence[str]]
    ) -> None:
        self.unit = unit
        self.spans = spans
        # A tool may keep a whole name, cut it at the last dot or, least exactly, at the first.
        exact: dict[str, list[int]] = {}
        cut_at_first_dot: dict[str, list[int]] = {}
        for position, aliases in enumerate(names):
            for stem in {*aliases, *(os.path.splitext(name)[0] for name in aliases)}:
                exact.setdefault(stem, []).append(position)
            for stem in {name.partition(".")[0] for name in aliases}:
                cut_at_first_dot.setdefault(stem, []).append(position)
        self._positions = cut_at_first_dot | exact

    def positions(self, key: str | int) -> list[int]:
        """List the spans that a name or a batch's number fits: one, unless it is unknown or names clash."""
        if isinstance(key, int):
            return [key] if self.unit == "batch" and 0 <= key < len(self.spans) else []
        if key in self._positions:
            return self._positions[key]
        stem, suffix = os.path.splitext(key)
        return self._positions.get(as_file_name(stem if suffix in SUFFIXES.values() else key), [])


def _index_batches(batch_set: BatchSet) -> _NameIndex:
    """Index batches by their files' names. A video set's also go by those that `--naming labels` gives."""
    size, files = batch_set.batch_size, batch_set.contents.files
    spans = [Span(file.name, number * size, file.rows, size) for number, file in enumerate(files)]
    names = [[span.name] for span in spans]
    if batch_set.is_video and batch_set.labels is not None:
        records = [Record("", label, 0, 0) for label in batch_set.labels.tolist()]
        name_by_labels = file_namer("labels", size)
        for number, span in enumerate(spans):
            names[number].append(name_by_labels(number, records[span.first : span.first + span.rows]))
    return _NameIndex("batch", spans, names)


def index_samples(batch_set: BatchSet) -> _NameIndex:
    """Index samples by their files' names, and by their paths with _ for /."""
    spans = [Span(source, number, 1, 1) for number, source in enumerate(batch_set.sources)]
    names = ([as_file_name(os.path.basename(span.name)), as_file_name(span.name)] for span in spans)
    return _NameIndex("sample", spans, names)


class _Match(NamedTuple):
    """One reading of a folder: a format's files against the set's batches, or against its samples.

    `claimed` is every file that has the format's form, and `positions` has those that fit the set.
    """

    format: VendorFormat
    name_index: _NameIndex
    claimed: list[OutputFile]
    positions: dict[OutputFile, list[int]]

    def coverage(self) -> int:
        return len({positions[0] for positions in self.positions.values()})

    def names(self) -> list[str]:
        return [file.name for file in self.positions]


def _claims(folder: Path, names: Sequence[str]) -> Iterator[tuple[VendorFormat, list[OutputFile]]]:
    """Ask each format which files are its own."""
    by_suffix: dict[str, list[str]] = {}
    for name in names:
        by_suffix.setdefault(_suffix(name), []).append(name)
    for each in all_formats():
        yield each, list(each.find_files(folder, by_suffix.get(each.file_type.suffix, [])))


def _matches(folder: Path, names: Sequence[str], indexes: Sequence[_NameIndex]) -> Iterator[_Match]:
    """Yield each reading of the folder under which some file fits the set, the preferred ones first."""
    claims = list(_claims(folder, names))
    suffixes = {each.file_type.suffix for each, files in claims if files}
    for index in indexes:
        for vendor_format, files in claims:
            positions = {file: found for file in files if (found := index.positions(file.input))}
            # A log for each batch is named as an output would be. With no other files, they are bad outputs.
            holds_values = vendor_format.file_type.holds_values if len(suffixes) > 1 else None
            if any(holds_values is None or holds_values(folder / file.name) for file in positions):
                yield _Match(vendor_format, index, files, positions)


def _run_folder(
    path: Path, indexes: Sequence[_NameIndex], set_files: Collection[Path], remarks: Remarks
) -> Path:
    """Choose between `path` and the one run's folder in it. Several runs are refused."""

    def holds_outputs(folder: Path) -> bool:
        return os.access(folder, os.R_OK) and any(_matches(folder, _file_names(folder, set_files), indexes))

    # An empty folder that a tool named counts: it is a run that failed, and the other may be stale.
    patterns = {each.run_folder for each in all_formats() if each.run_folder}
    runs = sorted(
        entry.name
        for entry in os.scandir(path)
        if entry.is_dir()
        and not entry.name.startswith(".")
        and (any(pattern.fullmatch(entry.name) for pattern in patterns) or holds_outputs(Path(entry.path)))
    )
    if not runs:
        return path
    if holds_outputs(path):
        remarks.note(f"Read the outputs in {path} itself, and not those in {some_names(runs)}.")
        return path
    if len(runs) > 1:
        listing = "".join(f"  {printable(name)}\n" for name in runs[-20:])
        shown = ", the last 20 being" if len(runs) > 20 else ""
        raise BinfeedError(
            f"{path} holds the folders of {len(runs):,} runs{shown}:\n"
            f"{listing}Give the one to score, such as {shell_word(path / runs[-1])}."
        )
    return path / runs[0]


def _find_in_folder(
    folder: Path,
    indexes: Sequence[_NameIndex],
    set_files: Collection[Path],
    options: ReadOptions,
    remarks: Remarks,
) -> FoundOutputs:
    names = _file_names(folder, set_files)
    if not (matches := list(_matches(folder, names, indexes))):
        raise _nothing_found(folder, names, indexes[0].spans[0])
    best = max(matches, key=_Match.coverage)
    if rivals := sorted({name for match in matches for name in match.names()}.difference(best.names())):
        raise BinfeedError(
            f"{folder} holds outputs of more than one kind: {some_names(best.names(), 2)}, but also "
            f"{some_names(rivals, 2)}. Keep each run's files in a folder of their own."
        )
    file_type, timings = best.format.file_type, best.format.timings_name
    outputs, faults = [], []
    for name, files in _chosen_outputs(folder, file_type, list(best.positions), options).items():
        paired, unpaired = _pair(best, files)
        outputs.append(_described(name, folder, file_type, paired, options, files[0].dtype))
        faults += unpaired
    others = {*names, *(file.name for file in best.claimed)}.difference(best.names())
    times = folder / TIMES if TIMES in others else None
    others = {name for name in others - {TIMES} if not (timings and timings.fullmatch(name))}
    extra = _like_the_outputs(folder, others, best)
    faults += [
        Fault(name, FaultKind.EXTRA, f"the set has no {best.name_index.unit} of that name") for name in extra
    ]
    if ignored := sorted(others.difference(extra)):
        remarks.note(f"Ignored {counted(len(ignored), 'other file')} in {folder}: {some_names(ignored)}.")
    if best.name_index.unit == "sample":
        remarks.note(
            "The outputs are named after the samples, not after the set's files. The set gives the labels, "
            "and its recipe may not be how the model's inputs were made."
        )
    return FoundOutputs(folder, best.format, best.name_index.spans[0].padded_rows, outputs, faults, times)


def _pair(match: _Match, files: Sequence[OutputFile]) -> tuple[list[tuple[Span, str]], list[Fault]]:
    """Give each span its one of `files`. A span with none or two, or a file of two spans, is a fault."""
    spans = match.name_index.spans
    paired: dict[int, str] = {}
    clashing: set[int] = set()
    faults = []
    for file in files:
        if len(positions := match.positions[file]) > 1:
            clashing.update(positions)
            owners = some_names([spans[position].name for position in positions])
            faults.append(Fault(file.name, FaultKind.OTHER, f"could belong to any of {owners}"))
        elif (earlier := paired.setdefault(positions[0], file.name)) != file.name:
            faults.append(
                Fault(file.name, FaultKind.EXTRA, f"{earlier} is for {spans[positions[0]].name} too")
            )
    output = files[0].output
    lack = f"it has no file of output {output}" if output else "it has no output file"
    faults += [
        Fault(span.name, FaultKind.MISSING, lack)
        for position, span in enumerate(spans)
        if position not in paired and position not in clashing
    ]
    return [(spans[position], paired[position]) for position in sorted(paired)], faults


def _like_the_outputs(folder: Path, others: Iterable[str], match: _Match) -> list[str]:
    """Pick the files that resemble the outputs in name, numbers aside, or in contents. The rest are logs."""
    file_type = match.format.file_type
    if not (same_type := sorted(name for name in others if _suffix(name) == file_type.suffix)):
        return []
    outlines = {_NUMBERS.sub("0", name) for name in match.names()}
    sizes = {(folder / name).stat().st_size for name in match.names()}
    holds_values = file_type.holds_values or (lambda path: path.stat().st_size in sizes)
    return [name for name in same_type if _NUMBERS.sub("0", name) in outlines or holds_values(folder / name)]


def _nothing_found(folder: Path, names: Sequence[str], first_batch: Span) -> BinfeedError:
    stem = os.path.splitext(first_batch.name)[0]
    by_tool: dict[str, str] = {}
    for each in all_formats():
        by_tool.setdefault(each.tool, each.example.format(stem) + each.file_type.suffix)
    *examples, last_example = by_tool.values()
    whole_set_suffixes = _whole_set_suffixes()
    arrays = [name for name in names if _suffix(name) in whole_set_suffixes]
    way_out = GIVE_THE_FOLDER
    if len(arrays) == 1:
        way_out = f"If one array holds the whole set's outputs, give it: {shell_word(folder / arrays[0])}."
    return BinfeedError(
        f"{folder} holds {some_names(names) or 'no files'}, and no output for the set. That of "
        f"{first_batch.name} would be named like {', '.join(examples)} or {last_example}. {way_out}"
    )


def _file_names(folder: Path, set_files: Collection[Path]) -> list[str]:
    """List a folder's files, but for hidden ones and the set's own, which are given as real paths."""
    real = folder.resolve()
    return sorted(
        entry.name
        for entry in os.scandir(folder)
        if entry.is_file() and not entry.name.startswith(".") and real / entry.name not in set_files
    )


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
