"""rebatch: copies a batch set into files of another batch size, with no decoding."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from binfeed.batches.existing import locked_for_reading
from binfeed.batches.format import (
    BATCH_SUFFIXES,
    DROPPED,
    GEOMETRY_KEY,
    BatchFile,
    Contents,
    Record,
    SampleExtras,
    Settings,
    Skipped,
    Tail,
    is_placed,
    new_checksum,
)
from binfeed.batches.manifest import REPAIR, WRONG_CHECKSUM, Manifest, content_fault, read_sample_lines
from binfeed.batches.options import WriteOptions
from binfeed.batches.plan import Naming, file_namer, fingerprint_of, index_name, read_plan, read_sources
from binfeed.batches.producer import Write
from binfeed.batches.reader import (
    BatchSet,
    finished_manifest,
    is_batch_set,
    open_batches,
    require_outside_sets,
)
from binfeed.batches.writer import write_set
from binfeed.commands.preprocess import Preprocessed
from binfeed.core.checked_json import DamagedFileError
from binfeed.core.errors import BinfeedError, UsageError, describe_os_error
from binfeed.core.ownership import require_outside
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names
from binfeed.runtime.vendors.volo_labels import default_label_file, require_replaceable, write_label_file

_CHUNK_BYTES = 1 << 19  # still in the core's cache when it is checksummed and written


def rebatch(
    source: Path,
    out: Path,
    *,
    batch_size: int,
    tail: Tail | None,
    naming: Naming | None,
    label_file: Path | None,
    options: WriteOptions,
) -> tuple[Preprocessed, Path | None]:
    """Copy a set at another batch size. Give the new set, and its VOLO label file if it has one.

    Args:
        source: The set, which stays as it is.
        out: The set to write, in files of `batch_size` samples.
        tail: What becomes of a short last batch. None takes the old set's, as it does for `naming`.
        label_file: Where to write VOLO's label file, which a VOLO set gets in any case.
        options: How to write the set.
    """
    if Path(os.path.realpath(out)).is_relative_to(os.path.realpath(source)):
        raise UsageError(f"rebatch leaves {source} as it is. Give -o a folder outside it.")
    if not is_batch_set(out):
        require_outside_sets(out, "-o")
    with locked_for_reading(source):
        batch_set, manifest = open_batches(source), finished_manifest(source)
        old = manifest.contents
        recipe, is_video = batch_set.parsed_recipe, batch_set.is_video
        noun = "video" if is_video else "image"
        naming = _naming(source, old.files[0].name, naming, is_video=is_video)
        if label_file and naming == "labels":
            raise UsageError("--label-file lists files named like test_0.bin. Add --naming index.")
        if label_file is None and recipe and not is_video and recipe.name == "volo":
            label_file = default_label_file(batch_size)
        if label_file:
            require_outside(source, label_file, "--label-file")
            require_replaceable(label_file)
        settings = replace(old.settings, batch_size=batch_size, tail=tail or old.settings.tail)
        samples = [
            (record, {**extras, GEOMETRY_KEY: sample.geometry} if sample.geometry else extras)
            for (record, extras), sample in zip(
                read_sample_lines(source, manifest), batch_set.samples, strict=True
            )
        ]
        written = write_set(
            out,
            settings,
            _planned_records(source, manifest, [record for record, _ in samples]),
            _StoredRows(source, old, samples),
            options,
            noun=noun,
            file_name=file_namer(naming, batch_size),
            left_out=_left_out(batch_set, old.skipped, settings),
        )
    has_labels = label_file is not None and write_label_file(label_file, written)
    result = Preprocessed(written, {}, noun, is_placed=is_placed(record for record, _ in samples))
    return result, label_file if has_labels else None


def _naming(source: Path, first_file: str, requested: Naming | None, *, is_video: bool) -> Naming:
    if not first_file.endswith(BATCH_SUFFIXES):
        raise BinfeedError(
            f"{source} is in CK's layout, which has a file for each image. "
            "Give --batch-size to bench-ck, or preprocess without --format ck."
        )
    if requested == "labels" and not is_video:
        raise UsageError(f"--naming labels is for video, and {source} holds images.")
    if first_file.endswith(".npy"):
        return "npy"
    return requested or ("index" if first_file == index_name(0, ()) else "labels")


def _planned_records(source: Path, manifest: Manifest, stored: Sequence[Record]) -> list[Record]:
    """Give the dataset's own records, so that a preprocess command knows the new set as its own."""
    skipped = manifest.contents.skipped
    with suppress(DamagedFileError):
        records, plan = list(read_sources(source).values()), read_plan(source)
        absent = {sample.source for sample in skipped}
        present = [record[:2] for record in records if record.source not in absent]
        if fingerprint_of(records) == plan.fingerprint and present == [record[:2] for record in stored]:
            return records
    # A copy may hold only what readers need. Its identity then tells whether it has changed.
    stamp = int(manifest.identity[:15], 16)
    unknown = (Record(sample.source, None, 0, 0) for sample in skipped)
    return [record._replace(mtime_ns=stamp) for record in (*stored, *unknown)]


def _left_out(batch_set: BatchSet, skipped: Sequence[Skipped], settings: Settings) -> Sequence[Skipped]:
    """List what the old set lacks, less the samples that the new plan drops by itself."""
    lost = [sample.source for sample in skipped if sample.kind == DROPPED]
    planned = batch_set.sample_count + len(lost)
    if settings.tail == "drop":
        planned -= planned % settings.batch_size
    if planned <= batch_set.sample_count:
        return [sample for sample in skipped if sample.kind != DROPPED]
    note(
        f"--tail drop left {counted(len(lost), 'sample')} out of {batch_set.path}, and rebatch cannot bring "
        f"any back: {some_names(lost)}. Preprocessing at this batch size would give a larger set."
    )
    return skipped


class _StoredRows:
    """A producer that copies rows out of the set in `folder`, and checks their files' checksums.

    `samples` has each row's record and extras, in order. It is for threads, not processes.
    """

    def __init__(
        self, folder: Path, contents: Contents, samples: Sequence[tuple[Record, SampleExtras]]
    ) -> None:
        self._folder, self._settings, self._files = folder, contents.settings, contents.files
        self._rows = {record.source: row for row, (record, _) in enumerate(samples)}
        self._extras = [extras for _, extras in samples]
        self._checking = [threading.Lock() for _ in self._files]
        self._checked: set[int] = set()

    def prepare(self, sample_count: int) -> None:
        """A copy needs nothing."""

    def check(self, record: Record) -> None:
        """A stored row is never a broken sample: a damaged file stops the copy instead."""

    def stream_batch(self, records: Sequence[Record], write: Write) -> Sequence[SampleExtras]:
        first = self._rows[records[0].source]
        row, end = first, first + len(records)
        while row < end:
            index, start = divmod(row, self._settings.batch_size)
            file = self._files[index]
            count = min(file.rows - start, end - row)
            if count < file.rows:
                self._check_once(index)
            try:
                self._copy(file, start, count, write)
            except OSError as error:
                path = self._folder / file.name
                raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
            row += count
        return self._extras[first:end]

    def _check_once(self, index: int) -> None:
        """Check a file that several new ones share, since none of them reads all of it."""
        file = self._files[index]
        with self._checking[index]:
            if index not in self._checked:
                if fault := content_fault(self._folder, self._settings, file):
                    raise self._bad(file, str(fault))
                self._checked.add(index)

    def _copy(self, file: BatchFile, start: int, count: int, write: Write) -> None:
        """Copy `count` rows. A file that is copied whole is checked on the way, padding included."""
        row_bytes = self._settings.row_bytes
        checksum = new_checksum() if count == file.rows else None
        unwritten = count * row_bytes
        unread = unwritten if checksum is None else self._settings.stored_rows(file) * row_bytes
        buffer = np.empty(min(unread, _CHUNK_BYTES), np.uint8).data
        with (self._folder / file.name).open("rb", buffering=0) as stream:
            header = stream.read(len(self._settings.header(file)))
            if checksum is not None:
                checksum.update(header)
            stream.seek(start * row_bytes, os.SEEK_CUR)
            while unread:
                chunk = buffer[: stream.readinto(buffer[:unread])]
                if not chunk:
                    raise self._bad(file, "truncated")
                if checksum is not None:
                    checksum.update(chunk)
                write(chunk[:unwritten])
                unread, unwritten = unread - len(chunk), max(0, unwritten - len(chunk))
        if checksum is not None and checksum.hexdigest() != file.checksum:
            raise self._bad(file, f"damaged: {WRONG_CHECKSUM}")

    def _bad(self, file: BatchFile, fault: str) -> BinfeedError:
        return BinfeedError(f"{self._folder / file.name} is {fault}. {REPAIR}")
