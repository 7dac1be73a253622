"""Writes a batch set, or resumes, repairs or replaces the one in its folder."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from binfeed.batches.batch_file import BatchFileWriter, FillError, affordable_workers
from binfeed.batches.changes import is_same, name_changes
from binfeed.batches.existing import Existing, check_location, delete, leftovers, look_in, whole_set
from binfeed.batches.format import FAILED, PARTIAL, BatchFile, Contents, Record, Settings, Skipped
from binfeed.batches.listings import Listings, no_listings, write_listings
from binfeed.batches.lock import locked
from binfeed.batches.manifest import Manifest, write_manifest
from binfeed.batches.naming import FileName, index_name
from binfeed.batches.plan import Plan, Request, StoredPlan, make_plan, write_plan
from binfeed.batches.producer import Producer
from binfeed.batches.reader import BatchSet
from binfeed.batches.receipts import Journal, gather_receipts
from binfeed.batches.resume import whole_by_receipt, whole_by_size
from binfeed.batches.screen import find_broken
from binfeed.batches.space import require_space
from binfeed.batches.subset import Subset
from binfeed.batches.write_behind import write_behind
from binfeed.errors import BinfeedError
from binfeed.execution import Runner, run_in_threads, usable_cores
from binfeed.files import writing
from binfeed.progress import note, progress, warn
from binfeed.text import counted, reason_table, some_names

__all__ = ["Producer", "WriteOptions", "Written", "index_name", "write_set"]


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """`existing` is for a set that is in the folder already.

    "keep" resumes it and refuses if anything changed, "refresh" replaces it if anything changed,
    and "overwrite" always replaces it.

    `subset` is applied to a dataset by `tasks.admission.admit`. The writer only records it.
    """

    workers: int | None = None
    on_error: Literal["stop", "skip"] = "stop"
    exclude: Collection[str] = ()
    existing: Literal["keep", "refresh", "overwrite"] = "keep"
    subset: Subset | None = None


@dataclass(frozen=True)
class Written:
    """`files_written` is 0 where every file was there already."""

    batch_set: BatchSet
    contents: Contents
    files_written: int


def write_set(
    folder: Path,
    settings: Settings,
    records: Sequence[Record],
    producer: Producer,
    options: WriteOptions,
    *,
    noun: str = "image",
    file_name: FileName = index_name,
    listings: Listings = no_listings,
    run: Runner = run_in_threads,
    left_out: Sequence[Skipped] = (),
) -> Written:
    """Make `folder` hold the finished set of `records`. `noun` is what messages call a sample."""
    settings = replace(settings, subset=options.subset or settings.subset)
    request = Request(settings, records, frozenset(options.exclude), file_name, noun, left_out)
    unscreened = make_plan(request)
    if options.exclude and (unknown := set(options.exclude) - {record.source for record in records}):
        warn(f"Not excluded, as no {noun} has that name: {some_names(sorted(unknown))}.")
    wanted = {*(file.name for file in unscreened.contents.files), *listings(unscreened)}
    check_location(folder, wanted)
    with locked(folder) as require_writable:
        job = _Job(
            folder, request, producer, options, look_in(folder, wanted), require_writable, listings, run
        )
        return job.carry_out(job.settle_plan(unscreened))


@dataclass(frozen=True)
class _Job:
    folder: Path
    request: Request
    producer: Producer
    options: WriteOptions
    existing: Existing
    require_writable: Callable[[], None]
    listings: Listings
    run: Runner

    @property
    def workers(self) -> int:
        return usable_cores() if self.options.workers is None else self.options.workers

    def settle_plan(self, plan: Plan) -> Plan:
        """The plan to carry out. It differs from the folder's only where that one may be replaced."""
        existing, skip = self.existing, self.options.on_error == "skip"
        if existing.damage and self.options.existing == "keep":
            raise existing.damage
        if (old := existing.plan) and self.options.existing != "overwrite":
            vetted = existing.manifest is not None or (old.screened and not existing.failed)
            frozen = skip and vetted and old.fingerprint == plan.fingerprint
            if frozen:
                plan = make_plan(self.request, old.broken)
            if not is_same(old, plan):
                self._require_replaceable(old, plan)
            elif frozen:
                return plan
        if not skip:
            return plan
        self.require_writable()
        return make_plan(self.request, self._find_broken(self.request.wanted))

    def _require_replaceable(self, old: StoredPlan, new: Plan) -> None:
        if self.options.existing == "keep" and not (self.existing.failed or old.contents.settings.demo):
            changes = reason_table(name_changes(self.folder, old, new, self.request))
            raise BinfeedError(
                f"{self.folder} holds a set that was made from something else:\n{changes}\n"
                "Pass --overwrite to replace it, or choose another output folder."
            )

    def carry_out(self, plan: Plan) -> Written:
        folder, old, files = self.folder, self.existing.plan, plan.contents.files
        kept = old is not None and self.options.existing != "overwrite" and is_same(old, plan)
        manifest = self.existing.manifest if kept else None
        whole = whole_by_size(folder, manifest.contents) if manifest else {}
        listings = self.listings(plan)
        if manifest and len(whole) == len(files) and listings.keys() == self.existing.listing_names:
            return Written(BatchSet(folder, manifest), manifest.contents, 0)
        self.require_writable()
        if kept and not manifest:
            whole = whole_by_receipt(folder, plan.contents, workers=self.workers)
        to_write = [index for index, file in enumerate(files) if file.name not in whole]
        if kept:
            names = (*self.existing.listing_names, *(self.existing.batch_names - whole.keys()))
            doomed = [*(folder / name for name in names), folder / FAILED]
        else:
            doomed = whole_set(folder, self.existing)
        doomed += leftovers(folder)
        require_space(folder, plan, to_write, doomed)
        if to_write:
            self.producer.prepare(sum(files[index].rows for index in to_write))
        self._announce(kept=kept, whole=len(whole), total=len(files))
        delete(folder, doomed)
        if not kept:
            write_plan(folder, plan, self.request)
        try:
            self._write_files(plan, to_write, whole, manifest)
        except FillError as error:
            if not manifest:  # a finished set stays protected
                with suppress(OSError):
                    (folder / FAILED).touch()
            raise self._broken_samples_error(plan, whole, error.sample) from error
        if not manifest:
            contents = replace(plan.contents, files=tuple(whole[file.name] for file in files))
            gather_receipts(folder, contents.files)
            manifest = write_manifest(folder, contents, plan.records)
        write_listings(folder, listings)
        return Written(BatchSet(folder, manifest), manifest.contents, len(to_write))

    def _announce(self, *, kept: bool, whole: int, total: int) -> None:
        if kept:
            note(f"Resuming {self.folder}: {whole:,} of {counted(total, 'file')} already written.")
        elif self.existing.batch_names and self.options.existing != "overwrite":
            note(f"Replacing the set in {self.folder}, which is out of date.")

    def _write_files(
        self, plan: Plan, indices: Sequence[int], whole: dict[str, BatchFile], manifest: Manifest | None
    ) -> None:
        """Adds each file to `whole`. The manifest of a set under repair says what the files must be."""
        checksums = [file.checksum for file in manifest.contents.files] if manifest else []
        writer = BatchFileWriter(self.folder, plan, self.producer, checksums)
        journal = Journal(self.folder)
        with writing(self.folder / PARTIAL):
            (self.folder / PARTIAL).mkdir(exist_ok=True)
        total = sum(plan.contents.files[index].rows for index in indices)
        settings = plan.contents.settings
        with (
            progress("Writing", total, f"{self.request.noun}s") as advance,
            write_behind(total * settings.row_bytes, settings.batch_size * settings.row_bytes) as release,
        ):

            def collect(file: BatchFile) -> None:
                if not manifest:
                    journal.record(file)
                whole[file.name] = file
                release(self.folder / file.name)
                advance(file.rows)

            workers = affordable_workers(settings, self.producer, self.workers)
            try:
                self.run(writer, indices, workers=workers, collect=collect)
            finally:
                with suppress(BinfeedError):  # a process that was killed could not clean up
                    delete(self.folder, leftovers(self.folder))
        with suppress(OSError):
            (self.folder / PARTIAL).rmdir()

    def _find_broken(self, records: Sequence[Record]) -> list[Skipped]:
        return find_broken(records, self.producer, run=self.run, workers=self.workers, noun=self.request.noun)

    def _broken_samples_error(self, plan: Plan, whole: Collection[str], first: Skipped) -> BinfeedError:
        noun = self.request.noun
        if self.options.on_error == "skip":
            return BinfeedError(
                f"{first.source} passed the check, and now cannot be read: {first.reason}. "
                "Fix it or exclude it, and repeat the command."
            )
        files = enumerate(plan.contents.files)
        rest = [
            record for index, file in files if file.name not in whole for record in plan.records_of(index)
        ]
        reasons = {sample.source: sample.reason for sample in (first, *self._find_broken(rest))}
        rows = [(record.source, reasons[record.source]) for record in rest if record.source in reasons]
        them = "it" if len(rows) == 1 else "them"
        return BinfeedError(
            f"{len(rows):,} of {counted(len(plan.records), noun)} cannot be read:\n"
            f"{reason_table(rows, limit=len(rows))}\nFix {them}, or pass --on-error skip to leave {them} out."
        )
