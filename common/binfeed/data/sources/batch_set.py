"""A batch set as a source, for checking only: each file's size and checksum, as after a copy."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from binfeed.batches.format import (
    BATCH_SUFFIXES,
    GEOMETRY,
    METADATA,
    SAMPLES,
    TARGETS,
    BatchFile,
    Record,
    Settings,
    Skipped,
)
from binfeed.batches.manifest import (
    REPAIR,
    Manifest,
    check_geometries,
    check_samples,
    content_fault,
    read_sample_lines,
)
from binfeed.batches.reader import finished_manifest, is_batch_set
from binfeed.core.checked_json import DamagedFileError
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.progress import note
from binfeed.core.sample import TargetFile
from binfeed.core.target_files import target_bytes
from binfeed.core.text import shell_word
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.tree import has_images
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import CheckResult, Checks, Finding, Source


@dataclass(frozen=True)
class BatchFileChecker:
    folder: Path
    settings: Settings
    files: Mapping[str, BatchFile]

    def check(self, record: Record) -> CheckResult:
        if fault := content_fault(self.folder, self.settings, self.files[record.source]):
            raise fault
        return CheckResult()


class BatchSetSource(Source):
    kind = "a batch set"
    unit = "batch file"

    def claims(self) -> bool:
        """Whether it holds batch files, even without their metadata, and not among their images."""
        path = self.path
        if not (os.path.isdir(path) and (is_batch_set(path) or any(path.glob("*.bin")))):
            return False
        try:
            return not has_images(path)
        except BinfeedError:
            return True

    @cached_property
    def _manifest(self) -> Manifest:
        if not is_batch_set(self.path):
            raise BinfeedError(
                f"{shell_word(self.name)} has .bin files, but no images, and no hidden folder {METADATA} "
                "with a set's checksums. If it is a copy of a set, copy the whole folder: `cp SET/*` leaves "
                "that behind."
            )
        return finished_manifest(self.path)

    def list_samples(self) -> Dataset:
        contents, faults = self._manifest.contents, []
        for check, file, content in (
            (check_samples, SAMPLES, "the samples' names and labels"),
            (check_geometries, GEOMETRY, "where each picture lies"),
        ):
            try:
                check(self.path, self._manifest)
            except DamagedFileError:
                kind = "damaged" if (self.path / file).exists() else "missing"
                faults.append(Skipped(file.as_posix(), kind, f"{kind}: it holds {content}"))
        faults = faults or list(self._faulty_targets())
        settings = contents.settings
        records = [Record(file.name, None, settings.file_bytes(file), 0) for file in contents.files]
        return Dataset(self.path, records, settings.class_names, {}, settings.demo, faults=faults)

    def _faulty_targets(self) -> Iterator[Skipped]:
        for record, _ in read_sample_lines(self.path, self._manifest):
            try:
                if isinstance(record.label, TargetFile):
                    target_bytes(record.label)
            except BrokenSampleError as error:
                name = (TARGETS / cast(TargetFile, record.label).checksum).as_posix()
                yield Skipped(name, error.kind, f"for {record.source}, {error.reason}")

    def checks(self) -> Checks:
        contents, entries = self._manifest.contents, list(self.path.iterdir())
        files = {file.name: file for file in contents.files}
        if self.only_checking and any(entry.is_dir() and not entry.name.startswith(".") for entry in entries):
            note(f"Only the batch set in {self.path} is checked, not the folders inside it.")
        extras = [
            Finding(entry.name, "extra", "not part of the set, but a device's tool would read it as a batch")
            for entry in entries
            if entry.name.endswith(BATCH_SUFFIXES) and entry.name not in files
        ]
        return Checks(
            dataset=self.dataset,
            checker=BatchFileChecker(self.path, contents.settings, files),
            way_out=REPAIR,
            notes=extras,
            chunk_records=1,
            needs=requirements_of(self.dataset),
        )
