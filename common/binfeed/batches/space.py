"""Whether the disk has room, asked before anything is written or deleted."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from binfeed.batches.existing import partial_files
from binfeed.batches.plan import Plan
from binfeed.errors import BinfeedError
from binfeed.text import byte_size

# Generous sizes of a line of metadata, beyond the name in it.
_SAMPLE_LINE_BYTES = 40
_FILE_LINE_BYTES = 100
_METADATA_FILES = 8
_STAT_BLOCK_BYTES = 512
_LARGEST_BLOCK_BYTES = 4096  # network file systems report their transfer size instead


def require_space(folder: Path, plan: Plan, indices: Sequence[int], doomed: Iterable[Path]) -> None:
    """Refuse unless the files at `indices` fit, once `doomed` is deleted."""
    _require(folder, os.statvfs(folder), plan, indices, doomed)


def require_space_for_shard(folder: Path, plan: Plan, doomed: Sequence[Path] = ()) -> None:
    """The shards fill one disk, so every file that none of them has written yet must fit."""
    # Asked first: a file that another shard writes meanwhile must not count both as used and as needed.
    disk = os.statvfs(folder)
    begun = sum(map(_freed_bytes, set(partial_files(folder)) - set(doomed)))
    there = set(os.listdir(folder)) - {path.name for path in doomed}
    indices = [index for index, file in enumerate(plan.contents.files) if file.name not in there]
    _require(folder, disk, plan, indices, doomed, begun)


def _require(
    folder: Path,
    disk: os.statvfs_result,
    plan: Plan,
    indices: Sequence[int],
    doomed: Iterable[Path],
    begun_bytes: int = 0,
) -> None:
    if not disk.f_blocks:  # some network and user-space file systems do not say
        return
    block = min(disk.f_frsize, _LARGEST_BLOCK_BYTES)
    settings, files = plan.contents.settings, plan.contents.files
    needed = sum(-(-settings.file_bytes(files[index]) // block) * block for index in indices)
    needed += _metadata_bytes(plan) + _METADATA_FILES * block - begun_bytes
    free = disk.f_bavail * disk.f_frsize
    if needed > free and needed > free + (freed := sum(map(_freed_bytes, doomed))):
        counting = f", counting {byte_size(freed)} that would be replaced" if freed else ""
        raise BinfeedError(
            f"Not enough space for {folder}: it needs {byte_size(needed)}, and the disk has "
            f"{byte_size(free + freed)}{counting}. Free some space, or choose another output folder."
        )


def _metadata_bytes(plan: Plan) -> int:
    """A sample is listed in two files. A batch file is listed in the plan, the manifest and two journals."""
    samples = sum(len(record.source) + _SAMPLE_LINE_BYTES for record in plan.records)
    return 2 * samples + 4 * sum(len(file.name) + _FILE_LINE_BYTES for file in plan.contents.files)


def _freed_bytes(path: Path) -> int:
    with suppress(OSError):
        status = path.lstat()
        if status.st_nlink == 1:
            return status.st_blocks * _STAT_BLOCK_BYTES
    return 0
