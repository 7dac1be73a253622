"""A batch set as a target: each file's size and checksum, as after a copy."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from binfeed.batches.format import SAMPLES, BatchFile, DamagedMetadataError, Record, Settings, Skipped
from binfeed.batches.manifest import REPAIR, check_samples, content_fault
from binfeed.batches.reader import finished_manifest
from binfeed.labels.dataset import Dataset
from binfeed.sources.checker import CheckResult
from binfeed.sources.selection import requirements_of
from binfeed.tasks.verify.checking import Finding, Target


@dataclass(frozen=True)
class BatchFileChecker:
    folder: Path
    settings: Settings
    files: Mapping[str, BatchFile]

    def check(self, record: Record) -> CheckResult:
        if fault := content_fault(self.folder, self.settings, self.files[record.source]):
            raise fault
        return CheckResult()


def batch_set_target(folder: Path) -> Target:
    manifest = finished_manifest(folder)
    settings = manifest.contents.settings
    files = {file.name: file for file in manifest.contents.files}
    faults = []
    try:
        check_samples(folder, manifest)
    except DamagedMetadataError:
        kind = "damaged" if (folder / SAMPLES).exists() else "missing"
        faults.append(Skipped(SAMPLES.as_posix(), kind, f"{kind}: it holds the samples' names and labels"))
    extras = [
        Finding(name, "extra", "not part of the set, but a device's tool would read it as a batch")
        for name in os.listdir(folder)
        if name.endswith(".bin") and name not in files
    ]
    records = [Record(name, None, settings.file_bytes(file), 0) for name, file in files.items()]
    dataset = Dataset(folder, records, settings.class_names, {}, settings.demo, faults=faults)
    checker = BatchFileChecker(folder, settings, files)
    return Target(
        dataset, checker, "batch file", REPAIR, chunk_records=1, notes=extras, needs=requirements_of(dataset)
    )
