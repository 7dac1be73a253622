"""The steps of writing a set that a whole run and a shard have in common."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from binfeed.batches.batch_file import BatchFileWriter, BatchTask, FillError, worker_bytes, write_behind
from binfeed.batches.existing import (
    Existing,
    Listings,
    delete,
    forbid_others_writing,
    partial_files,
    write_listings,
)
from binfeed.batches.format import FAILED, METADATA, PARTIAL, BatchFile, Record, Skipped
from binfeed.batches.manifest import Manifest, store_manifest, write_manifest
from binfeed.batches.options import WriteOptions, Written
from binfeed.batches.plan import Plan, Request, StoredPlan, list_changes, write_plan
from binfeed.batches.producer import Producer, StreamProducer
from binfeed.batches.reader import BatchSet
from binfeed.batches.resume import Journal, gather_receipts, whole_by_size
from binfeed.batches.targets import store_targets
from binfeed.core.errors import BinfeedError, BrokenSampleError, UnusableSamplesError
from binfeed.core.execution.executor import Executor
from binfeed.core.execution.threads import UnitRunner, stop_if_cancelled
from binfeed.core.files import sync_folder, writing
from binfeed.core.progress import progress
from binfeed.core.text import counted, reason_table

_RECORDS_CHECKED_TOGETHER = 16


@dataclass(frozen=True)
class Job:
    """The writing of one set into `folder`. `run` runs the producer on each of the executor's machines."""

    folder: Path
    request: Request
    producer: Producer
    options: WriteOptions
    listings: Listings
    run: UnitRunner
    executor: Executor
    existing: Existing = field(default_factory=Existing)

    def describe_changes(self, old: StoredPlan, new: Plan) -> str:
        """Say how the set in the folder differs from the one that was asked for."""
        changes = reason_table(list_changes(self.folder, old, new, self.request))
        return f"{self.folder} holds a set that was made from something else:\n{changes}"

    def whole_manifest(self, plan: Plan) -> Manifest | None:
        """Give the manifest of the folder's set, which must be of this plan, if the set lacks nothing."""
        manifest = self.existing.manifest
        if (
            manifest
            and len(whole_by_size(self.folder, manifest.contents)) == len(plan.contents.files)
            and self.listings(plan).keys() == self.existing.listing_names
        ):
            return manifest
        return None

    def up_to_date(self, plan: Plan) -> Written | None:
        """Give the folder's set, if it is whole already."""
        manifest = self.whole_manifest(plan)
        return self._written(plan, self._confirm(plan, manifest), 0, False) if manifest else None

    def _confirm(self, plan: Plan, manifest: Manifest) -> Manifest:
        """Make a finished set record this command's settings, which differ only in what decides nothing."""
        store_targets(self.folder, plan.records)  # any that were deleted
        stored, settings = manifest.contents.settings, plan.contents.settings
        is_read_only = not os.access(self.folder / METADATA, os.W_OK)
        if stored == settings or (is_read_only and stored.caveats == settings.caveats):
            return manifest
        write_plan(self.folder, plan, self.request)
        manifest = manifest.with_settings(settings)
        store_manifest(self.folder, manifest)
        return manifest

    def prepare(self, plan: Plan, indices: Sequence[int]) -> None:
        """Connect and prepare the producer, so that either can fail before anything is deleted."""
        self.executor.connect()
        self.producer.prepare(sum(plan.contents.files[index].rows for index in indices))

    def write_files(
        self,
        plan: Plan,
        indices: Sequence[int],
        whole: dict[str, BatchFile],
        manifest: Manifest | None,
        share: range | None = None,
    ) -> None:
        """Write the files at `indices`, and add each to `whole`.

        A set under repair has a `manifest`, whose checksums they must meet. `share` are a shard's indices.
        """
        settings, files = plan.contents.settings, (manifest or plan).contents.files
        tasks = [BatchTask(index, files[index], plan.records_of(index)) for index in indices]
        # A node may die with files in its cache, while the others carry on and finish the set. And a set
        # under repair counts as finished as soon as the file has its name.
        synced = bool(self.options.ray or self.options.shard or manifest)
        writer = BatchFileWriter(self.folder, settings, self.producer, synced=synced)
        journal = Journal(self.folder)
        with writing(self.folder / PARTIAL):
            (self.folder / PARTIAL).mkdir(exist_ok=True)
        total = sum(task.file.rows for task in tasks)
        cached_bytes = 0 if synced else total * settings.row_bytes
        file_bytes = settings.batch_size * settings.row_bytes
        try:
            with (
                progress("Writing", total, f"{self.request.noun}s") as advance,
                write_behind(cached_bytes, file_bytes, self.folder / PARTIAL) as release,
            ):

                def collect(file: BatchFile) -> None:
                    if not manifest:
                        journal.record(file)
                    whole[file.name] = file
                    release(self.folder / file.name)
                    advance(file.rows)

                self.executor.map(writer, tasks, collect, run=self.run, worker_bytes=self._worker_bytes)
        except FillError as error:
            if not manifest:  # a finished set stays protected
                with suppress(OSError):
                    (self.folder / FAILED).touch()
            rest = [record for task in tasks if task.name not in whole for record in task.records]
            count = len(plan.records) if share is None else total
            raise self._broken_samples_error(rest, count, error.sample) from error
        finally:
            with suppress(BinfeedError):  # a process that was killed could not clean up
                delete(self.folder, partial_files(self.folder, share))

    def finish(
        self, plan: Plan, whole: dict[str, BatchFile], manifest: Manifest | None, files_written: int
    ) -> Written:
        """Write the manifest, which marks the set as finished, and the listings. Safe to repeat.

        The batch files must be on the disk.
        """
        folder, finished_now = self.folder, manifest is None
        with suppress(OSError):
            (folder / PARTIAL).rmdir()
        if manifest:
            manifest = self._confirm(plan, manifest)
        else:
            contents = replace(plan.contents, files=tuple(whole[file.name] for file in plan.contents.files))
            delete(folder, [folder / FAILED])
            gather_receipts(folder, contents.files)
            store_targets(folder, plan.records)
            manifest = write_manifest(folder, contents, plan.records)
        write_listings(folder, self.listings(plan))
        sync_folder(folder)
        return self._written(plan, manifest, files_written, finished_now)

    def _written(self, plan: Plan, manifest: Manifest, files_written: int, finished_now: bool) -> Written:
        # Only now, since a cluster's nodes may have written as other users of the group.
        forbid_others_writing(
            self.folder, [*(file.name for file in plan.contents.files), *self.listings(plan)]
        )
        return Written(BatchSet(self.folder, manifest), manifest.contents, files_written, finished_now)

    @property
    def _worker_bytes(self) -> int:
        return worker_bytes(self.request.settings, self.producer)

    def find_broken(self, records: Sequence[Record]) -> list[Skipped]:
        """Check every record, and return the broken ones in no particular order."""
        broken: list[Skipped] = []
        size = 1 if isinstance(self.producer, StreamProducer) else _RECORDS_CHECKED_TOGETHER
        units = [records[first : first + size] for first in range(0, len(records), size)]
        with progress("Checking", len(records), f"{self.request.noun}s") as advance:

            def collect(faults: list[Skipped | None]) -> None:
                broken.extend(fault for fault in faults if fault)
                advance(len(faults))

            check = partial(_faults, self.producer)
            self.executor.map(check, units, collect, run=self.run, worker_bytes=self._worker_bytes)
        return broken

    def _broken_samples_error(self, rest: Sequence[Record], count: int, first: Skipped) -> BinfeedError:
        """Make the error for a `first` broken sample. It checks the `rest`, to name them all at once."""
        if self.options.on_error == "skip":
            return UnusableSamplesError(
                f"{first.source} passed the check, and now cannot be read: {first.reason}. "
                "Fix it or exclude it, and repeat the command."
            )
        reasons = {sample.source: sample.reason for sample in (first, *self.find_broken(rest))}
        rows = [(record.source, reasons[record.source]) for record in rest if record.source in reasons]
        them = "it" if len(rows) == 1 else "them"
        samples, way_out = counted(count, self.request.noun), f"pass --on-error skip to leave {them} out."
        if shard := self.options.shard:
            samples += f" for shard {shard}"
            way_out = "give verify-dataset's list as --exclude. Once all shards have ended, start them again."
        return UnusableSamplesError(
            f"{len(rows):,} of {samples} cannot be read:\n"
            f"{reason_table(rows, limit=len(rows))}\nFix {them}, or {way_out}"
        )


def _faults(producer: Producer, records: Sequence[Record]) -> list[Skipped | None]:
    return [_fault(producer, record) for record in records]


def _fault(producer: Producer, record: Record) -> Skipped | None:
    stop_if_cancelled()
    try:
        producer.check(record)
    except BrokenSampleError as error:
        return Skipped(record.source, error.kind, error.reason)
    return None
