"""A set's output folder: its lock, what it holds already, what may be deleted, and whether there is room.

A file is binfeed's only if the metadata records it. That is told from one listing of the folder, which may
hold 50,000 files.
"""

import errno
import json
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from binfeed.batches.format import (
    FAILED,
    GEOMETRY,
    LISTINGS,
    LOCK,
    MANIFEST,
    METADATA,
    PARTIAL,
    PLAN,
    SAMPLES,
    SOURCES,
    BatchFile,
    Contents,
    new_checksum,
    parsing_metadata,
)
from binfeed.batches.manifest import Manifest, check_geometries, check_samples, file_checksum, read_manifest
from binfeed.batches.plan import Plan, StoredPlan, deciding, read_plan
from binfeed.batches.resume import journals, read_receipts
from binfeed.batches.targets import stored_targets
from binfeed.core.boxes import Objects
from binfeed.core.checked_json import DamagedFileError, from_json
from binfeed.core.errors import BinfeedError, NoSpaceError
from binfeed.core.files import abandoned_drafts, sync_folder, write_json, write_lines, writing
from binfeed.core.locks import locked
from binfeed.core.ownership import ForeignFileError
from binfeed.core.progress import note
from binfeed.core.text import byte_size, counted, some_names

Lines = Mapping[str, Sequence[str]]
Listings = Callable[[Plan], Lines]
"""Gives the text files to write beside the batches, in order: the lines of each, by its name."""
_Parsed = TypeVar("_Parsed")

# Generous sizes of a line of metadata, beyond the name in it.
_SAMPLE_LINE_BYTES = 40
_FILE_LINE_BYTES = 100
_BOX_BYTES = 100
_METADATA_FILES = 9
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_STAT_BLOCK_BYTES = 512
_LARGEST_BLOCK_BYTES = 4096  # network file systems report their transfer size instead


@dataclass(frozen=True)
class Existing:
    """What an output folder holds. With `damage` there is no `plan`; `failed` is by a broken sample."""

    plan: StoredPlan | None = None
    manifest: Manifest | None = None
    damage: DamagedFileError | None = None
    failed: bool = False
    batch_names: frozenset[str] = frozenset()
    listing_names: frozenset[str] = frozenset()
    made_by: str | None = None

    def is_disposable(self, made_by: str | None) -> bool:
        """Whether the command `made_by` may replace it unasked: its own failed set, or demonstration."""
        is_demo = self.plan is not None and self.plan.contents.settings.demo
        return self.made_by == made_by and (self.failed or is_demo)


@contextmanager
def locked_for_writing(folder: Path, *, shared: bool = False) -> Iterator[Callable[[], None]]:
    """Lock the folder, and yield a function to call before changing anything in it.

    Shards hold it `shared`, which keeps out every other kind of writer.
    A read-only folder may hold a finished set, so it is an error only once that function is called.
    """
    refusal: OSError | None = None

    def require_writable() -> None:
        with writing(folder):
            if refusal:
                raise refusal
            if not os.access(folder, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    with ExitStack() as held:
        try:
            (folder / METADATA).mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(folder, folder / LOCK, os.O_RDWR | os.O_CREAT, shared=shared))
        except OSError as error:
            refusal = error
            if not os.path.isdir(folder / METADATA):
                require_writable()
            held.enter_context(locked_for_reading(folder))
        yield require_writable


@contextmanager
def locked_for_reading(folder: Path) -> Iterator[None]:
    """Keep writers out of a set, but not other readers. A copy without its lock file is not locked."""
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(locked(folder, folder / LOCK, os.O_RDONLY, shared=True))
        yield


def check_location(folder: Path, planned_names: Collection[str]) -> None:
    """Refuse a folder where the set would mix with others' files. `planned_names` will be written.

    This comes before the lock, whose file would be left behind in a folder that is not binfeed's.
    """
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise BinfeedError(f"{folder} is not a folder. Choose another output folder.")
    entries = {entry.name: entry for entry in _entries(folder)}
    if METADATA not in entries:
        _refuse_foreign(folder, list(entries), planned_names)
        return
    metadata = entries[METADATA]
    inside = _entries(folder / METADATA) if metadata.is_dir(follow_symlinks=False) else None
    strays = [metadata.path] if inside is None else [entry.path for entry in inside if entry.is_symlink()]
    if strays:
        raise ForeignFileError(
            f"{strays[0]} is a link or a file that binfeed did not make. "
            "Move it away, or choose another output folder."
        )


def read_existing(folder: Path, planned_names: Collection[str]) -> Existing:
    """Read the folder's metadata. A newer format, or another's file in the way, is refused."""
    damage: list[DamagedFileError] = []

    def attempt(read: Callable[[Path], _Parsed]) -> _Parsed | None:
        try:
            return read(folder)
        except DamagedFileError as error:
            damage.append(error)
            return None

    finished = os.path.exists(folder / MANIFEST)
    manifest = attempt(read_manifest) if finished else None
    plan = attempt(read_plan) if finished or os.path.exists(folder / PLAN) else None
    if plan and manifest:
        attempt(lambda _: _require_agreement(folder, plan.contents, manifest))
    recorded_names = {file.name for each in (plan, manifest) if each for file in each.contents.files}
    if damage or not plan:
        recorded_names.update(read_receipts(folder))
    listings = own_listings(folder)
    names = _our_names(folder, recorded_names | listings, planned_names) - listings
    made_by = stored.contents.settings.made_by if (stored := manifest or plan) else None
    if damage:
        return Existing(damage=damage[0], batch_names=names, listing_names=listings, made_by=made_by)
    failed = not finished and os.path.exists(folder / FAILED)
    return Existing(plan, manifest, None, failed, names, listings, made_by)


def leftovers(folder: Path) -> list[Path]:
    """List the files that a killed run was in the middle of."""
    return [*partial_files(folder), *abandoned_drafts(folder / METADATA)]


def partial_files(folder: Path, share: range | None = None) -> list[Path]:
    """List the batch files in progress: all, or those whose index is in `share`."""
    paths = list((folder / PARTIAL).glob("*.part"))
    if share is None:
        return paths
    return [
        path for path in paths if (index := path.name.partition("-")[0]).isdecimal() and int(index) in share
    ]


def files_of_set(folder: Path, existing: Existing) -> list[Path]:
    """List every file of the old set, in an order of deletion that may be cut short anywhere.

    Batch files go while the metadata still proves them ours, and the plan outlasts the manifest. The record
    of when it was made stays, since the same set may follow.
    """
    batches = [folder / name for name in (*existing.listing_names, *existing.batch_names)]
    metadata = [folder / path for path in (LISTINGS, MANIFEST, SAMPLES, GEOMETRY, PLAN, FAILED, SOURCES)]
    return [*batches, *journals(folder), *stored_targets(folder), *metadata]


def delete(folder: Path, paths: Iterable[Path]) -> None:
    """Delete `paths` in order. Those that lie directly in `folder` must come before the metadata."""
    synced = False
    for path in paths:
        if not synced and path.parent != folder:
            sync_folder(folder)  # a power cut must not bring back batch files whose proof is gone
            synced = True
        with writing(path):
            path.unlink(missing_ok=True)


def _require_agreement(folder: Path, planned: Contents, manifest: Manifest) -> None:
    files = tuple(BatchFile(file.name, file.rows) for file in manifest.contents.files)
    with parsing_metadata(folder / MANIFEST):
        if deciding(replace(manifest.contents, files=files)) != deciding(planned):
            raise ValueError(f"it does not agree with {PLAN.name}")
    check_samples(folder, manifest)
    check_geometries(folder, manifest)


def _our_names(folder: Path, recorded_names: set[str], planned_names: Collection[str]) -> frozenset[str]:
    entries = _entries(folder)
    names = frozenset(
        entry.name
        for entry in entries
        if entry.name in recorded_names and entry.is_file(follow_symlinks=False)
    )
    foreign = sorted(entry.name for entry in entries if entry.name not in names)
    _refuse_foreign(folder, foreign, planned_names)
    if visible := [name for name in foreign if not name.startswith(".")]:
        note(
            f"{folder} also holds {some_names(visible)}. "
            "Tools that take a whole folder as input will read more than the batches."
        )
    return names


def _refuse_foreign(folder: Path, foreign: Collection[str], planned_names: Collection[str]) -> None:
    batches = [name for name in foreign if name.lower().endswith(".bin") and not name.startswith(".")]
    if names := sorted(batches or (name for name in foreign if name in planned_names)):
        count = counted(len(names), ".bin file" if batches else "file")
        raise ForeignFileError(
            f"{folder} holds {count} that binfeed has no record of writing: "
            f"{some_names(names)}. Even --overwrite leaves such files alone. "
            "Move or delete them, or choose another output folder."
        )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with writing(folder):
        try:
            return list(os.scandir(folder))
        except FileNotFoundError:
            return []


def own_listings(folder: Path) -> frozenset[str]:
    """Name the listings that are as binfeed wrote them. An edited one belongs to the user."""
    with suppress(OSError, ValueError, RecursionError):
        recorded = from_json(dict[str, str], json.loads((folder / LISTINGS).read_bytes()))
        return frozenset(
            entry.name
            for entry in list(os.scandir(folder))
            if entry.name in recorded
            and entry.is_file(follow_symlinks=False)
            and file_checksum(folder / entry.name) == recorded[entry.name]
        )
    return frozenset()


def forbid_others_writing(folder: Path, names: Collection[str]) -> None:
    """Take the group's and others' right to write from a set and its files `names`, as ais_bench demands.

    A folder that holds anything else may be one that people share, and is left as it is.
    """
    paths = [f"{folder}/{name}" for name in (*names, METADATA)]
    with suppress(OSError):
        paths += [entry.path for entry in os.scandir(folder / METADATA)]
        if set(os.listdir(folder)) <= {*names, METADATA} and not folder.stat().st_mode & stat.S_ISVTX:
            paths.append(os.path.realpath(folder))
    for path in paths:
        with suppress(OSError):  # another's file, or a file system without modes
            if (mode := os.lstat(path).st_mode) & _OTHERS_WRITE and not stat.S_ISLNK(mode):
                os.chmod(path, stat.S_IMODE(mode) & ~_OTHERS_WRITE)


def write_listings(folder: Path, listings: Lines) -> None:
    if not listings:
        return
    # The checksums prove the files ours, so they come first.
    write_json(folder / LISTINGS, {name: _checksum(lines) for name, lines in listings.items()})
    for name, lines in listings.items():
        write_lines(folder / name, lines)


def _checksum(lines: Sequence[str]) -> str:
    return new_checksum("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")).hexdigest()


def require_space_for_shard(folder: Path, plan: Plan, to_delete: Sequence[Path] = ()) -> None:
    """Refuse unless every file that no shard has written yet fits, since they all fill one disk."""
    # Asked first: a file that another shard writes meanwhile must not count both as used and as needed.
    disk = os.statvfs(folder)
    begun = sum(map(_freed_bytes, set(partial_files(folder)) - set(to_delete)))
    there = set(os.listdir(folder)) - {path.name for path in to_delete}
    indices = [index for index, file in enumerate(plan.contents.files) if file.name not in there]
    require_space(folder, plan, indices, to_delete, disk, begun)


def require_space(
    folder: Path,
    plan: Plan,
    indices: Sequence[int],
    to_delete: Iterable[Path],
    disk: os.statvfs_result | None = None,
    begun_bytes: int = 0,
) -> None:
    """Refuse unless the files at `indices` fit, once `to_delete` is deleted."""
    disk = disk or os.statvfs(folder)
    if not disk.f_blocks:  # some network and user-space file systems do not say
        return
    block = min(disk.f_frsize, _LARGEST_BLOCK_BYTES)
    settings, files = plan.contents.settings, plan.contents.files
    needed = sum(-(-settings.file_bytes(files[index]) // block) * block for index in indices)
    needed += _metadata_bytes(plan) + _METADATA_FILES * block - begun_bytes
    free = disk.f_bavail * disk.f_frsize
    if needed > free and needed > free + (freed := sum(map(_freed_bytes, to_delete))):
        counting = f", counting {byte_size(freed)} that would be replaced" if freed else ""
        raise NoSpaceError(
            f"Not enough space for {folder}: it needs {byte_size(needed)}, and the disk has "
            f"{byte_size(free + freed)}{counting}. Free some space, or choose another output folder."
        )


def _metadata_bytes(plan: Plan) -> int:
    """Estimate the metadata's size: a sample is listed in two files, and a batch file in four."""
    samples = sum(len(record.source) + _SAMPLE_LINE_BYTES for record in plan.records)
    samples += sum(_BOX_BYTES * len(each.label.boxes) for each in plan.records if type(each.label) is Objects)
    return 2 * samples + 4 * sum(len(file.name) + _FILE_LINE_BYTES for file in plan.contents.files)


def _freed_bytes(path: Path) -> int:
    with suppress(OSError):
        status = path.lstat()
        if status.st_nlink == 1:
            return status.st_blocks * _STAT_BLOCK_BYTES
    return 0
