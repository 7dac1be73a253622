"""Writes one shard's share of a set. The shards may run in any order, or all at once."""

import errno
import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from binfeed.batches.batch_file import sync_files
from binfeed.batches.existing import (
    delete,
    files_of_set,
    leftovers,
    partial_files,
    read_existing,
    require_space_for_shard,
)
from binfeed.batches.format import METADATA, SHARE_LOCKS, BatchFile
from binfeed.batches.job import Job
from binfeed.batches.options import Written
from binfeed.batches.plan import Plan, is_same, write_plan
from binfeed.batches.resume import (
    read_share_receipts,
    whole_by_receipt,
    whole_by_share_receipt,
    whole_by_size,
    write_share_receipts,
)
from binfeed.batches.share import Shard, ShareWritten
from binfeed.core.errors import BinfeedError
from binfeed.core.files import abandoned_drafts, writing
from binfeed.core.progress import note
from binfeed.core.text import counted

_START_AFRESH = "Remove it while no shard runs, or choose another output folder."


def write_share(
    job: Job, plan: Plan, shard: Shard, locks: "ShareLocks", planned_names: Collection[str]
) -> Written:
    """Write the shard's files. Returns the finished set, or raises `ShareWritten` if others have yet to end.

    `planned_names` are the names of all the set's files.
    """
    folder, files = job.folder, plan.contents.files
    share = shard.share(len(files))
    with locks.metadata():
        job = _agree_on_plan(replace(job, existing=read_existing(folder, planned_names)), plan, locks)
        if up_to_date := job.up_to_date(plan):
            return up_to_date
        if not locks.take(share):
            raise BinfeedError(
                f"Another run is writing the files of shard {shard} in {folder}. "
                "Wait for it to end, and give every shard the same N and an I of its own."
            )
    manifest = job.existing.manifest
    if manifest:
        whole = whole_by_size(folder, manifest.contents)
    else:
        mine = replace(plan.contents, files=files[share.start : share.stop])
        whole = whole_by_receipt(folder, mine, job.executor) if share else {}
    to_write = [index for index in share if files[index].name not in whole]
    if to_write:
        if kept := len(share) - len(to_write):
            note(f"Resuming shard {shard}: {kept:,} of {counted(len(share), 'file')} already written.")
        delete(folder, [*(folder / files[index].name for index in to_write), *partial_files(folder, share)])
        require_space_for_shard(folder, plan)
        job.prepare(plan, to_write)
        job.write_files(plan, to_write, whole, manifest, share)
    sync_files(folder, [files[index].name for index in share])  # those that a killed run wrote, too
    with locks.metadata():
        job = replace(job, existing=read_existing(folder, planned_names))
        return _end_share(
            job, plan, shard, locks, [whole[files[index].name] for index in share], len(to_write)
        )


def _agree_on_plan(job: Job, plan: Plan, locks: "ShareLocks") -> Job:
    """Store the plan if this shard is the first, or else require the same plan as the stored one."""
    folder, existing = job.folder, job.existing
    if existing.damage:
        raise BinfeedError(f"The metadata of the set in {folder} is damaged. {_START_AFRESH}")
    if (old := existing.plan) and is_same(old, plan):
        return job
    has_ended = existing.failed or existing.manifest is not None
    is_disposable = has_ended and existing.is_disposable(job.options.made_by)
    if old and not (is_disposable and locks.leave()):
        raise BinfeedError(
            f"{job.describe_changes(old, plan)}\n"
            f"Every shard needs the same inputs and libraries. {_START_AFRESH}"
        )
    to_delete = [*files_of_set(folder, existing), *leftovers(folder)]
    require_space_for_shard(folder, plan, to_delete)
    if existing.batch_names:
        note(f"Replacing the set in {folder}, which is out of date.")
    delete(folder, to_delete)
    write_plan(folder, plan, job.request)
    return replace(job, existing=read_existing(folder, ()))


def _end_share(
    job: Job, plan: Plan, shard: Shard, locks: "ShareLocks", mine: Collection[BatchFile], written: int
) -> Written:
    """Give up the share, and finish the set if this shard is the last and every file is accounted for."""
    folder, files, manifest = job.folder, plan.contents.files, job.existing.manifest
    if not (job.existing.plan and is_same(job.existing.plan, plan)):
        raise BinfeedError(f"The set in {folder} was replaced while shard {shard} ran. Repeat the command.")
    if mine and not manifest:
        write_share_receipts(folder, shard, mine)
    is_last = locks.leave()
    whole: dict[str, BatchFile] = {}
    done: Collection[str]
    if manifest:
        done = whole = whole_by_size(folder, manifest.contents)
    elif len(done := read_share_receipts(folder)) == len(files) and is_last:
        done = whole = whole_by_share_receipt(folder, plan.contents, job.executor)
    if is_last and len(whole) == len(files):
        delete(folder, [*abandoned_drafts(folder / METADATA), *partial_files(folder)])
        return job.finish(plan, whole, manifest, written)
    waiting_for = [
        number
        for number in range(shard.total)
        if any(files[index].name not in done for index in Shard(number, shard.total).share(len(files)))
    ]
    raise ShareWritten(folder, shard, written, len(files), len(files) - len(done), waiting_for)


class ShareLocks:
    """The shards' byte-range locks. Byte 0 stands for the metadata, and byte 1 + i for batch file i."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing(folder / SHARE_LOCKS):
            self._descriptor = os.open(folder / SHARE_LOCKS, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    def close(self) -> None:
        os.close(self._descriptor)

    @contextmanager
    def metadata(self) -> Iterator[None]:
        """Wait for this shard's turn to read or change the metadata, and to take or give up a share."""
        self._lock(fcntl.LOCK_EX, 0, 1)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, 0, 1)

    def take(self, share: range) -> bool:
        """Lock the files of `share`. Returns False if another run holds any of them."""
        return not share or self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, 1 + share.start, len(share))

    def leave(self) -> bool:
        """Give up any share. Returns whether no other shard holds one."""
        is_alone = self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)  # a length of 0 has no end
        self._lock(fcntl.LOCK_UN, 1, 0)
        return is_alone

    def _lock(self, mode: int, start: int, length: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, mode, length, start)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN) and mode & fcntl.LOCK_NB:
                return False
            raise BinfeedError(
                f"{self._folder} cannot be locked ({error.strerror}), and shards need locks. "
                "Mount its file system with locks (on Lustre, -o flock), or use --ray."
            ) from error
        return True
