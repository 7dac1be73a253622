"""Reads a split of CIFAR from any of its forms: pickled, binary, archived, or a subset of binfeed's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record, Skipped
from binfeed.core.doubts import Caveat, doubt, left_out
from binfeed.core.errors import MISSING, BinfeedError, BrokenSampleError
from binfeed.core.text import counted, printable, reason_table
from binfeed.data.images.cifar.archive import DOWNLOAD_AGAIN, CifarArchive, CifarFile, open_archive
from binfeed.data.images.cifar.contents import (
    IMAGE_BYTES,
    SIDE,
    CifarRows,
    SubsetStamp,
    read_class_names,
    read_rows,
    read_stamp,
    subset_name,
)
from binfeed.data.labels.dataset import Dataset
from binfeed.data.sources.options import LabelKind, Split

CIFAR_10, CIFAR_100 = "CIFAR-10", "CIFAR-100"

_TRAINING_FILES = 5
_SCRIPT_SUBSET_FILES = 10
_CIFAR_10_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_CIFAR_100_CLASSES = {"fine": 100, "coarse": 20}


@dataclass(frozen=True)
class Cifar:
    """A split of CIFAR, read into memory.

    `files` are the sound ones, in order, and `faults` name the others. `split` is None for both.
    `stamp` is a subset's.
    """

    archive: CifarArchive
    name: str
    split: Split | None
    labels: LabelKind | None
    class_names: tuple[str, ...]
    files: Sequence[tuple[CifarFile, CifarRows]]
    faults: Sequence[Skipped]
    stamp: SubsetStamp | None

    @property
    def noun(self) -> str:
        """What one sample is called in messages, such as "CIFAR-10 test image"."""
        return " ".join(filter(None, (self.name, self.split, "image")))

    def require_whole(self) -> list[Caveat]:
        """Raise a doubt if the last files seem absent, or one seems cut. Gives what was accepted."""
        if self.stamp:
            return [left_out(f"In the source of this subset: {text}") for text in self.stamp.caveats]
        return [
            doubt("missing-shards", f"The dataset {finding}.", "Download or copy it again")
            for finding in _signs_of_loss(self.archive, self.files)
        ]

    def dataset(self) -> Dataset:
        """List the images. Each is named `file#row`, with no suffix, so every form gives the same names."""
        records = [
            Record(f"{member.stem}#{row}", label, IMAGE_BYTES, member.mtime_ns)
            for member, rows in self.files
            for row, label in enumerate(rows.labels)
        ]
        ignored = {"other file": self.archive.other_files} if self.archive.other_files else {}
        return Dataset(self.archive.root, records, self.class_names, ignored, False, self.faults)

    def images(self) -> "CifarImages":
        return CifarImages(
            {member.stem: rows.images.reshape(-1, 3, SIDE, SIDE) for member, rows in self.files}
        )


@dataclass(frozen=True)
class CifarImages:
    """CIFAR's pixels, looked up by a record's source. It can be pickled for worker processes."""

    by_file: dict[str, NDArray[np.uint8]]

    def planes(self, source: str) -> NDArray[np.uint8]:
        """Give one image as contiguous RGB [3, 32, 32]."""
        stem, _, row = source.partition("#")
        planes: NDArray[np.uint8] = self.by_file[stem][int(row)]
        return planes


def read_cifar(
    path: Path,
    split: Split | None,
    labels: LabelKind | None,
    *,
    prefer: Split | None,
    collect_faults: bool = False,
) -> Cifar:
    """Read `split`, else the only one there is, else `prefer`. A `prefer` of None reads both.

    Broken files are refused, or with `collect_faults` listed in the result's `faults`.
    """
    archive = open_archive(path)
    stamps = {member.name: stamp for member in archive.data if (stamp := _stamp(member))}
    stamp = next(iter(stamps.values()), None)
    split, members = _choose_split(archive, stamp, split, prefer)
    faults = _missing(members, stamp)
    files = []
    for member in members:
        try:
            files.append((member, read_rows(member, labels or "fine")))
        except BrokenSampleError as error:
            faults.append(Skipped(member.name, error.kind, error.reason))

    kind = stamp.labels if stamp else files[0][1].kind if files else None
    if labels and files and labels != (kind or "fine"):
        has = f"only {kind} labels" if kind else "one kind of label, as CIFAR-10 does"
        raise BinfeedError(f"{printable(path)} has {has}. Leave --cifar-labels out.")
    class_names = stamp.class_names if stamp else _class_names(archive, kind, faults) if files else ()
    sound = []
    for member, rows in files:
        if stamps.get(member.name) != stamp:
            faults.append(Skipped(member.name, "changed", f"it is of another run than {next(iter(stamps))}"))
        elif fault := _label_fault(member, rows, len(class_names)):
            faults.append(fault)
        else:
            sound.append((member, rows))
    if faults and not collect_faults:
        table = reason_table([(fault.source, fault.reason) for fault in faults])
        way_out = "Run subset-cifar again." if stamp else DOWNLOAD_AGAIN
        count = counted(len(faults), "file")
        raise BinfeedError(f"{printable(archive.root)} has {count} that cannot be used:\n{table}\n{way_out}")
    name = stamp.dataset if stamp else CIFAR_100 if kind or archive.named_as_cifar_100 else CIFAR_10
    return Cifar(archive, name, split, kind, class_names, sound, faults, stamp)


def dataset_name(path: Path) -> str:
    """Tell whether `path` is CIFAR-10 or CIFAR-100, without unpickling it."""
    archive = open_archive(path)
    stamp = _stamp(archive.data[0])
    return stamp.dataset if stamp else CIFAR_100 if archive.named_as_cifar_100 else CIFAR_10


def _stamp(member: CifarFile) -> SubsetStamp | None:
    with member.open() as file:
        return read_stamp(file)


def _choose_split(
    archive: CifarArchive, stamp: SubsetStamp | None, requested: Split | None, prefer: Split | None
) -> tuple[Split | None, list[CifarFile]]:
    splits: dict[Split, list[CifarFile]] = {}
    for member in archive.data:
        splits.setdefault(stamp.split if stamp else member.split, []).append(member)
    first = next(iter(splits))
    if requested and requested not in splits:
        raise BinfeedError(
            f"{printable(archive.root)} has no {requested} split, only {first} images. "
            f"Give the whole dataset, or --split {first}."
        )
    split = requested or (first if len(splits) == 1 else prefer)
    return split, splits[split] if split else archive.data


def _missing(members: Sequence[CifarFile], stamp: SubsetStamp | None) -> list[Skipped]:
    """List the files missing from the numbering."""
    numbered = {member.number: member for member in members if member.number is not None}
    if stamp:
        names = [subset_name(index) for index in range(len(stamp.class_names)) if index not in numbered]
    elif numbered:
        last = max(numbered)
        suffix = numbered[last].name.removeprefix(numbered[last].stem)
        names = [f"data_batch_{index}{suffix}" for index in range(1, last) if index not in numbered]
    else:
        names = []
    return [Skipped(name, MISSING, "it is missing") for name in names]


def _class_names(archive: CifarArchive, kind: LabelKind | None, faults: list[Skipped]) -> tuple[str, ...]:
    """Read the dataset's class names, or else give the official ones. A broken file is added to `faults`."""
    for name in ("meta", f"{kind}_label_names.txt") if kind else ("batches.meta", "batches.meta.txt"):
        if name in archive.names:
            try:
                return read_class_names(archive.names[name], kind)
            except BrokenSampleError as error:
                faults.append(Skipped(name, error.kind, error.reason))
    return tuple(f"class {index}" for index in range(_CIFAR_100_CLASSES[kind])) if kind else _CIFAR_10_NAMES


def _label_fault(member: CifarFile, rows: CifarRows, classes: int) -> Skipped | None:
    if min(rows.labels) >= 0 and max(rows.labels) < classes:
        return None
    row = next(row for row, label in enumerate(rows.labels) if not 0 <= label < classes)
    reason = f"row {row} has the label {rows.labels[row]}, outside 0 to {classes - 1}"
    return Skipped(member.name, "label-out-of-range", reason)


def _signs_of_loss(archive: CifarArchive, files: Sequence[tuple[CifarFile, CifarRows]]) -> Iterator[str]:
    """Find too few numbered files, and binary ones that are short, as if cut between two records."""
    counts = {member.name: len(rows.labels) for member, rows in files if member.number is not None}
    if not counts:
        return
    numbers = [member.number for member in archive.data if member.number is not None]
    usual = _SCRIPT_SUBSET_FILES if 0 in numbers or max(numbers) > _TRAINING_FILES else _TRAINING_FILES
    if len(numbers) < usual:
        yield f"has only {len(numbers)} of the usual {usual} data_batch files"
    most = max(counts.values())
    for name, count in counts.items():
        if name.endswith(".bin") and count < most:
            yield f"has {count:,} images in {name}, not {most:,}, so that may be cut short"
