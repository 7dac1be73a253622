"""Writes and reads a finished set's manifest, and checks its files against it."""

import json
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from binfeed.batches.created import write_created
from binfeed.batches.format import (
    GEOMETRY,
    GEOMETRY_KEY,
    MANIFEST,
    METADATA,
    SAMPLES,
    BatchFile,
    Contents,
    Record,
    SampleExtras,
    Settings,
    load_metadata,
    new_checksum,
    parsing_metadata,
)
from binfeed.batches.targets import in_set
from binfeed.core.errors import BrokenSampleError
from binfeed.core.execution.threads import stop_if_cancelled
from binfeed.core.files import sync_folder, write_json, write_lines
from binfeed.core.sample import Geometry, pop_target, target_keys

_READ_BYTES = 1 << 20

WRONG_CHECKSUM = "its checksum is not the one that was written"
REPAIR = "Copy the set again, or delete the bad files and repeat the command that made it."


@dataclass(frozen=True)
class Manifest:
    """What manifest.json says. Only a finished set has one."""

    contents: Contents
    samples_checksum: str
    identity: str
    geometry_checksum: str | None = None

    def with_settings(self, settings: Settings) -> "Manifest":
        return replace(self, contents=replace(self.contents, settings=settings))


def manifest_of(contents: Contents, records: Sequence[Record]) -> Manifest:
    """Give the manifest of a set whose files all have their checksums."""
    checksum = new_checksum()
    for line in _sample_lines(contents, records):
        checksum.update(f"{line}\n".encode())
    return Manifest(contents, checksum.hexdigest(), _identity(contents, checksum.hexdigest()))


def _all_extras(contents: Contents) -> Iterator[SampleExtras]:
    return (extras for file in contents.files for extras in file.extras or [{}] * file.rows)


def _sample_lines(contents: Contents, records: Sequence[Record]) -> Iterator[str]:
    for record, extras in zip(records, _all_extras(contents), strict=True):
        line = {"source": record.source, **target_keys(record.label), **extras}
        line.pop(GEOMETRY_KEY, None)
        yield json.dumps(line)


def geometries_of(contents: Contents) -> list[Geometry | None]:
    """Give each sample's geometry, from files that still have their extras."""
    return [extras.get(GEOMETRY_KEY) for extras in _all_extras(contents)]


def write_manifest(folder: Path, contents: Contents, records: Sequence[Record]) -> Manifest:
    """Write samples.jsonl, and then the manifest, which marks the set as finished."""
    write_lines(folder / SAMPLES, _sample_lines(contents, records))
    manifest = manifest_of(contents, records)
    if all(geometries := geometries_of(contents)):  # an older binfeed may have written some of the files
        write_lines(folder / GEOMETRY, map(json.dumps, geometries))
        manifest = replace(manifest, geometry_checksum=file_checksum(folder / GEOMETRY))
    write_created(folder, manifest.identity)
    sync_folder(folder / METADATA)
    store_manifest(folder, manifest)
    return manifest


def store_manifest(folder: Path, manifest: Manifest) -> None:
    stored = manifest.contents.to_json() | {
        "samples_checksum": manifest.samples_checksum,
        "identity": manifest.identity,
        "written_by": f"binfeed {version('binfeed')}",
    }
    if manifest.geometry_checksum:
        stored["geometry_checksum"] = manifest.geometry_checksum
    write_json(folder / MANIFEST, stored)
    sync_folder(folder / METADATA)


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest, and check it against its own identity."""
    stored = load_metadata(folder / MANIFEST)
    with parsing_metadata(folder / MANIFEST):
        hashes = stored["samples_checksum"], stored["identity"], stored.get("geometry_checksum")
        manifest = Manifest(Contents.from_json(stored), *hashes)
        if manifest.identity != _identity(manifest.contents, manifest.samples_checksum):
            raise ValueError("its tensor type, rows and checksums do not add up to its identity")
    return manifest


def check_samples(folder: Path, manifest: Manifest) -> None:
    """Raise DamagedFileError if samples.jsonl is not the one that the manifest records."""
    with parsing_metadata(folder / SAMPLES):
        if file_checksum(folder / SAMPLES) != manifest.samples_checksum:
            raise ValueError("its checksum is not the manifest's")


def check_geometries(folder: Path, manifest: Manifest) -> None:
    """Raise DamagedFileError if the manifest records a geometry.jsonl, and that is not the one there."""
    with parsing_metadata(folder / GEOMETRY):
        if manifest.geometry_checksum and file_checksum(folder / GEOMETRY) != manifest.geometry_checksum:
            raise ValueError("its checksum is not the manifest's")


def read_geometries(folder: Path, manifest: Manifest) -> list[Geometry | None]:
    """Give each sample's geometry. A set may have none, and a copy of its metadata need not have the file."""
    if not (manifest.geometry_checksum and (folder / GEOMETRY).exists()):
        return [None] * sum(file.rows for file in manifest.contents.files)
    check_geometries(folder, manifest)
    with parsing_metadata(folder / GEOMETRY), (folder / GEOMETRY).open(encoding="ascii") as lines:
        return [Geometry(*json.loads(line)) for line in lines]


def read_sample_lines(folder: Path, manifest: Manifest) -> list[tuple[Record, SampleExtras]]:
    """Read each sample's record, which has no size or time, and the rest of its line."""
    check_samples(folder, manifest)
    with parsing_metadata(folder / SAMPLES), (folder / SAMPLES).open(encoding="ascii") as lines:
        samples = [
            (Record(line.pop("source"), in_set(folder, pop_target(line)), 0, 0), line)
            for line in map(json.loads, lines)
        ]
        if len(samples) != sum(file.rows for file in manifest.contents.files):
            raise ValueError("it does not have a line for each row of the batches")
    return samples


def _identity(contents: Contents, samples_checksum: str) -> str:
    """Hash the tensors, sources and labels. Where and when they were made does not count."""
    settings = contents.settings
    batches = [(file.rows, file.checksum) for file in contents.files]
    hashed = [settings.dtype, settings.sample_shape, settings.layout, samples_checksum, batches]
    return new_checksum(json.dumps(hashed).encode()).hexdigest()


def size_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    """Say what is wrong with a batch file, as far as its size and type tell."""
    try:
        status = os.lstat(f"{folder}/{file.name}")  # making a Path would cost as much as the call
    except FileNotFoundError:
        return BrokenSampleError("missing", "missing")
    except OSError as error:
        return _unreadable(error)
    if not stat.S_ISREG(status.st_mode):  # a link could lead out of the set
        return BrokenSampleError("damaged", "damaged: a link or a folder, not a plain file")
    size, expected = status.st_size, settings.file_bytes(file)
    if size == expected:
        return None
    kind = "truncated" if size < expected else "damaged"
    return BrokenSampleError(kind, f"{kind}: {size:,} bytes, not {expected:,}")


def content_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    """Say what is wrong with a batch file, its checksum included."""
    if fault := size_fault(folder, settings, file):
        return fault
    try:
        checksum = file_checksum(folder / file.name)
    except OSError as error:
        return _unreadable(error)
    return None if checksum == file.checksum else BrokenSampleError("damaged", f"damaged: {WRONG_CHECKSUM}")


def file_checksum(path: Path) -> str:
    checksum = new_checksum()
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(_READ_BYTES):
            stop_if_cancelled()
            checksum.update(block)
    return checksum.hexdigest()


def _unreadable(error: OSError) -> BrokenSampleError:
    return BrokenSampleError("unreadable", f"unreadable: {error.strerror}")
