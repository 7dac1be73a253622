"""import-batches: raw or .npy files from elsewhere, copied into an ordinary batch set."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.copies import distinct, find_copies
from binfeed.batches.format import IMPORTER, Record, Settings, Skipped, Tail, is_placed
from binfeed.batches.options import WriteOptions
from binfeed.batches.reader import BatchSet, finished_manifest, is_batch_set, require_outside_sets
from binfeed.batches.writer import write_set
from binfeed.commands.preprocess import Preprocessed
from binfeed.core.boxes import Objects
from binfeed.core.doubts import doubt, gathering_caveats
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.ownership import require_outside
from binfeed.core.progress import note
from binfeed.core.sample import Geometry, Target, TargetFile
from binfeed.core.text import counted, printable, reason_table, some_names, tensor_type
from binfeed.data.labels.dataset import Fault, LabelRange
from binfeed.data.labels.text import read_lines
from binfeed.data.labels.tree import IMAGE_SUFFIXES
from binfeed.data.video.entries import VIDEO_SUFFIXES
from binfeed.recipes.recipe import IMPORTED, VIDEO
from binfeed.runtime.vendors.matching import parse_shape
from binfeed.runtime.vendors.tensor_files import LARGEST_INPUT, SUFFIXES, Row, TensorFiles, list_tensor_files

_PADDING = -1
_PADDING_DOUBT, _PAIRING_DOUBT = "padding", "pairing"
_KNOWN_SUFFIXES = {*SUFFIXES, *IMAGE_SUFFIXES, *VIDEO_SUFFIXES}
_LABELS_IN_NAME = re.compile(r"bin[0-9]+-[0-9]+((?:_[0-9]{1,9})+)\.bin")
_SEPARATOR = re.compile(r"[\s,;]+")
_LABEL = re.compile(r"-?[0-9]{1,9}")


class _Sample(NamedTuple):
    source: str
    label: Target | None
    row: Row
    geometry: Geometry | None = None


def import_batches(
    folder: Path,
    out: Path,
    *,
    like: Path | None,
    shape: str | None,
    dtype: str | None,
    labels: Path | None,
    options: WriteOptions,
) -> Preprocessed:
    """Copy raw or .npy files into an ordinary batch set.

    Args:
        folder: The files, each with a batch or one sample.
        out: The set to write.
        like: A set of the same samples, which gives the shape, the type and the labels.
        shape: One sample's, such as `3,224,224`, where there is no such set.
        dtype: The type of raw files, with `shape`.
        labels: A list of their labels, with `shape`.
        options: How to write the set.
    """
    if (like is None) == (shape is None):
        raise UsageError("Give either --like, a set of the same samples, or --shape, such as 3,224,224.")
    if like and (dtype or labels):
        raise UsageError("--like gives the type and the labels. Leave --dtype and --labels out.")
    for source in filter(None, (folder, like)):
        require_outside(source, out, "-o")
    if not is_batch_set(out):
        require_outside_sets(out, "-o")
    files = list_tensor_files(folder)
    if linked := [file.name for file in files if (folder / file.name).resolve().parent == out.resolve()]:
        raise UsageError(f"{folder / linked[0]} is a link to a file in {out}. Give -o another folder.")
    skipped: Sequence[Skipped] = ()
    with gathering_caveats() as caveats:
        if like:
            manifest = finished_manifest(like)
            batch_set = BatchSet(like, manifest)  # unchecked: its batch files may be gone
            tensors = TensorFiles(folder, files, batch_set.dtype, batch_set.sample_shape)
            samples = _samples_like(_whole(tensors, f"{like} has"), batch_set)
            skipped = manifest.contents.skipped
            # The recipe stays: it is what the tensors are meant to be, and what a model is checked against.
            recipe = {**batch_set.recipe, "name": f"{IMPORTED}, meant as {batch_set.recipe.get('name')}"}
            settings = replace(manifest.contents.settings, recipe=recipe, versions={})
        else:
            assert shape is not None
            stated = files[0].dtype if files[0].dtype in ("float16", "uint8", "int8") else "float32"
            tensors = TensorFiles(folder, files, np.dtype(dtype or stated), parse_shape(shape))
            samples = _labelled(_whole(tensors, "--shape and --dtype give"), labels)
            settings = _settings_of(tensors, len(samples))
    settings = settings.with_caveats(caveats)
    records = [
        Record(each.source, each.label, each.row.file.size, each.row.file.mtime_ns) for each in samples
    ]
    records += [Record(each.source, None, 0, 0) for each in skipped]
    producer = _Rows(tensors, {each.source: each for each in samples})
    options = replace(options, made_by=IMPORTER)
    written = write_set(out, settings, records, producer, options, noun="sample", left_out=skipped)
    return Preprocessed(written, {}, "sample", is_placed=is_placed(records))


@dataclass(frozen=True)
class _Rows:
    """A producer that copies each source's row."""

    tensors: TensorFiles
    samples: Mapping[str, _Sample]

    def prepare(self, sample_count: int) -> None:
        """A copy needs nothing."""

    def check(self, record: Record) -> None:
        """The files' sizes were checked, and any values may be imported."""

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry | None:
        sample = self.samples[record.source]
        row[...] = self.tensors.read(sample.row)
        return sample.geometry


def _whole(tensors: TensorFiles, given_by: str) -> TensorFiles:
    """Refuse files that are not whole batches of the type. `given_by` says where that comes from."""
    expected, folder = tensor_type(tensors.dtype, tensors.shape), tensors.folder
    if bad := tensors.misfits:
        size = counted(int(np.prod(tensors.shape, dtype=object)) * tensors.dtype.itemsize, "byte")
        raise BinfeedError(
            f"{len(bad):,} of {counted(len(tensors.files), 'file')} in {folder} cannot be whole samples of "
            f"{expected} ({size} each), which {given_by}:\n{reason_table(bad, 10)}\n"
            "Check the shape and the type. compare-inputs finds them from the pictures."
        )
    if tensors.dtype == "float32" and tensors.files[0].dtype is None and _is_float64(tensors):
        raise BinfeedError(
            f"{folder / tensors.files[0].name} holds float64, and {given_by} float32. NumPy gives float64 "
            "when it divides pixels or subtracts a list. Write the files with .astype(numpy.float32)."
        )
    full = tensors.counts[0]
    if uneven := [
        (file.name, counted(count, "sample"))
        for file, count in zip(tensors.files, tensors.counts, strict=True)
        if count > full or (count < full and file != tensors.files[-1])
    ]:
        raise BinfeedError(
            f"{tensors.files[0].name} holds {counted(full, 'sample')}, and only the last file may be short:\n"
            f"{reason_table(uneven, 10)}\nCopy those files again, or check the shape."
        )
    return tensors


def _is_float64(tensors: TensorFiles) -> bool:
    """Tell float64 read as float32, in which every other value is the end of a mantissa: zero, or noise."""
    if any(file.size % (2 * tensors.files[0].size // tensors.counts[0]) for file in tensors.files):
        return False
    values = np.concatenate([tensors.read(row).ravel() for row in tensors.rows[:2]])
    with np.errstate(invalid="ignore"):
        is_sane = [bool((abs(each) < LARGEST_INPUT).all()) for each in (values, values.view("<f8"))]
    return is_sane[1] and (
        not is_sane[0] or (len(values) > 64 and not values[::2].any() and bool(values.any()))
    )


def _samples_like(tensors: TensorFiles, batch_set: BatchSet) -> list[_Sample]:
    paired, extra = tensors.paired(batch_set)
    samples_end = len(tensors.rows) - tensors.padding
    extra = extra or tensors.rows[len(paired) : samples_end]
    missing = [source for number, source in enumerate(batch_set.sources) if number not in paired]
    if missing or extra:
        faults = [f"None is for {some_names(missing)}."] if missing else []
        if extra:
            faults.append(f"The set has no sample for {some_names(list(map(tensors.title, extra)))}.")
        raise BinfeedError(
            f"{tensors.folder} holds {counted(len(tensors.rows), 'tensor')} of "
            f"{tensor_type(tensors.dtype, tensors.shape)}, and {batch_set.path} has "
            f"{batch_set.sample_count:,}. {' '.join(faults)} Check the files' type, and give --like a set of "
            "the same samples; --tail drop leaves out a short last batch."
        )
    if samples_end < len(paired) and distinct(find_copies(batch_set))[samples_end:].any():
        doubt(
            _PADDING_DOUBT,
            f"{tensors.title(tensors.rows[len(paired) - 1])} is zeros or a repeat, like padding, and is "
            f"taken for {printable(batch_set.sources[-1])}. If the files lack a sample, the labels after it "
            "are wrong.",
            "Find the lost sample with compare-inputs",
        )
    if finding := tensors.pairing_doubt(batch_set):
        doubt(
            _PAIRING_DOUBT,
            finding,
            "Name the files after the samples' paths with _ for /, or test_0, test_1 and so on",
        )
    if isinstance(
        batch_set.targets[0], Objects | TargetFile
    ):  # which mean nothing without each picture's place
        meant = ((batch_set.samples[number], row) for number, row in paired.items())
        return [_Sample(each.source, each.target, row, each.geometry) for each, row in meant]
    labels = [None] * len(paired) if batch_set.labels is None else batch_set.labels.tolist()
    return [_Sample(batch_set.sources[number], labels[number], row) for number, row in paired.items()]


def _settings_of(tensors: TensorFiles, sample_count: int) -> Settings:
    """Describe tensors of which only the shape is known. Four axes or more are a video's views."""
    shape, (size, *later) = tensors.shape, tensors.counts
    recipe: dict[str, Any] = {"kind": IMPORTED, "name": IMPORTED}
    layout = "nhwc" if shape[-1] in (1, 3) and shape[0] not in (1, 3) else "nchw"
    if len(shape) > 3:  # the old scorer takes the mean of the views' scores
        recipe |= {"kind": VIDEO, "average_clips": "score"}
        layout = "NVCTHW" if len(shape) == 5 else "NVCHW"
    is_short = bool(later) and later[-1] < size and sample_count == len(tensors.rows)
    tail: Tail = "short" if is_short else "pad"
    return Settings(
        sample_shape=shape,
        dtype=tensors.dtype.name,
        layout=layout if 3 <= len(shape) <= 5 else "",
        batch_size=size,
        tail=tail,
        recipe=recipe,
    )


def _labelled(tensors: TensorFiles, label_file: Path | None) -> list[_Sample]:
    """Label the rows from a list, or from names like bin0-1_3_7.bin. Padding is left out."""
    in_names = {file.name: _LABELS_IN_NAME.fullmatch(os.path.basename(file.name)) for file in tensors.files}
    if label_file is None:
        if not any(in_names.values()):
            note("The set has no labels. --labels gives it some.")
            # A lone file shows no batch size, so there repeats are only copies.
            if tensors.padding and (tensors.files[1:] or not tensors.read(tensors.rows[-1]).any()):
                doubt(
                    _PADDING_DOUBT,
                    f"{tensors.files[-1].name} ends in {counted(tensors.padding, 'row')} of zeros or "
                    "repeats, which would count as samples.",
                    "Say which rows are samples with --labels or --like",
                )
            return [_Sample(tensors.title(row), None, row) for row in tensors.rows]
        listed = [(name, list(map(int, m[1].split("_")[1:]))) for name, m in in_names.items() if m]
        return _by_file(tensors, listed, "the files' names")
    listed = _read_list(label_file)
    stems = {_stem(file.name) for file in tensors.files}
    if any(_stem(name) in stems for name, _ in listed if name):
        return _by_file(tensors, listed, str(label_file))
    rows = [(name, label) for name, labels in listed for label in labels]
    padding = tensors.padding
    if len(rows) != len(tensors.rows) - padding:
        padded = f" and then {counted(padding, 'row')} of zeros or repeats" if padding else ""
        raise BinfeedError(
            f"{label_file} has {counted(len(rows), 'label')} and names none of the files, which hold "
            f"{counted(len(tensors.rows) - padding, 'sample')}{padded}. Check --shape and --dtype, and that "
            "no header is a number. Or list each file's name and its labels, with -1 for padding."
        )
    if tensors.own_names and any(name for name, _ in rows):
        doubt(
            _PAIRING_DOUBT,
            f"{label_file} has other names than the files ({some_names(tensors.own_names)}), so its labels "
            "can only be taken in the files' natural order.",
            "List the files by their own names",
        )
    remark = f"{label_file} names none of the files, so its labels are taken in the order of their rows."
    if padding:
        remark += f" The last {counted(padding, 'row')} must be padding, and will be left out."
    note(remark)
    are_names = len({name for name, _ in rows} - {""}) == len(rows)
    return [
        _Sample(name if are_names else tensors.title(row), _checked(label, str(label_file)), row)
        for (name, label), row in zip(rows, tensors.rows, strict=False)
    ]


def _read_list(path: Path) -> list[tuple[str, list[int]]]:
    """Read lines of a name, which may be absent, and its labels. The first line may be a header."""
    entries = []
    for place, (number, line) in enumerate(read_lines(path)):
        words = _SEPARATOR.split(line.strip(" \t,;"))
        named = next((n for n in range(len(words), 0, -1) if not _LABEL.fullmatch(words[n - 1])), 0)
        if named < len(words):
            entries.append((" ".join(words[:named]).strip('"'), list(map(int, words[named:]))))
        elif place:
            raise BinfeedError(
                f"{path}, line {number:,}: {printable(line[:60])} does not end in a class number."
            )
    return entries


def _by_file(tensors: TensorFiles, listed: Sequence[tuple[str, list[int]]], origin: str) -> list[_Sample]:
    """Give each file's rows its entry's labels. Only the last file may end in padding, labelled -1."""
    key = _stem
    if len({_stem(file.name) for file in tensors.files}) < len(tensors.files):
        key = _path_stem
    unused: dict[str, list[int]] = {}
    faults = [
        (name, "listed twice")
        for name, labels in listed
        if unused.setdefault(key(name), labels) is not labels
    ]
    samples = []
    for file, count in zip(tensors.files, tensors.counts, strict=True):
        labels = unused.pop(key(file.name), [])
        if len(labels) != count:
            faults.append((file.name, f"{counted(count, 'sample')}, and {counted(len(labels), 'label')}"))
        while file == tensors.files[-1] and labels[1:] and labels[-1] == _PADDING:
            labels.pop()
        rows = (Row(file, number) for number in range(len(labels)))
        samples += [
            _Sample(tensors.title(row), _checked(label, origin), row)
            for row, label in zip(rows, labels, strict=True)
        ]
    faults += [(name, "there is no such file") for name, _ in listed if key(name) in unused]
    if faults:
        raise BinfeedError(
            f"The labels in {origin} do not fit the files, read as "
            f"{tensor_type(tensors.dtype, tensors.shape)}:\n{reason_table(faults, 10)}\n"
            "Check --shape and --dtype, and that the labels are for this batch size."
        )
    return samples


def _path_stem(name: str) -> str:
    """Strip a name's known suffixes, so that a.0.JPEG, a.0.bin and a.0.JPEG.bin agree."""
    stem, suffix = os.path.splitext(name)
    return _path_stem(stem) if suffix.lower() in _KNOWN_SUFFIXES else name


def _stem(name: str) -> str:
    return _path_stem(os.path.basename(name))


def _checked(label: int, origin: str) -> int:
    if isinstance(fault := LabelRange().check(label), Fault):
        raise BinfeedError(f"In {origin}, {fault.cause}. Number the classes from 0.")
    return label
