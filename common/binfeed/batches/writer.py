"""Writes a batch set, or resumes, repairs or replaces the one in its folder."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from binfeed.batches.batch_file import sync_files
from binfeed.batches.existing import (
    Existing,
    Listings,
    check_location,
    delete,
    files_of_set,
    leftovers,
    locked_for_writing,
    read_existing,
    require_space,
)
from binfeed.batches.format import FAILED, LOCK, METADATA, Record, Settings, Skipped
from binfeed.batches.job import Job
from binfeed.batches.options import WriteOptions, Written
from binfeed.batches.plan import FileName, Plan, Request, index_name, is_same, make_plan, write_plan
from binfeed.batches.producer import Producer
from binfeed.batches.reader import BatchSet
from binfeed.batches.resume import whole_by_receipt, whole_by_size
from binfeed.batches.shards import ShareLocks, write_share
from binfeed.core.doubts import gathering_caveats
from binfeed.core.errors import SetExistsError
from binfeed.core.execution.cluster.node_requirements import NO_REQUIREMENTS, NodeRequirements
from binfeed.core.execution.executor import Executor
from binfeed.core.execution.threads import UnitRunner, run_in_threads
from binfeed.core.files import writing
from binfeed.core.ownership import ForeignFileError
from binfeed.core.progress import note
from binfeed.core.text import counted


def write_set(
    folder: Path,
    settings: Settings,
    records: Sequence[Record],
    producer: Producer,
    options: WriteOptions,
    *,
    noun: str = "image",
    file_name: FileName = index_name,
    listings: Listings = lambda _plan: {},
    run: UnitRunner = run_in_threads,
    left_out: Sequence[Skipped] = (),
    needs: NodeRequirements = NO_REQUIREMENTS,
) -> Written:
    """Make `folder` hold the finished set of `records`. A shard that is not the last raises `ShareWritten`.

    `noun` is what messages call a sample, and `needs` what the producer needs on a cluster's nodes.
    """
    settings = replace(settings, subset=options.subset or settings.subset, made_by=options.made_by)
    request = Request(settings, records, frozenset(options.exclude), file_name, noun, left_out)
    unchecked = make_plan(request)
    planned_names = {*(file.name for file in unchecked.contents.files), *listings(unchecked)}
    check_location(folder, planned_names)
    needs = replace(needs, paths=[*needs.paths, folder, folder / LOCK], writable=folder / METADATA)
    with (
        gathering_caveats() as of_locking,
        locked_for_writing(folder, shared=options.shard is not None) as require_writable,
        Executor(options.workers, options.ray, needs) as executor,
    ):
        if of_locking:
            request = replace(request, settings=settings.with_caveats(of_locking))
            unchecked = make_plan(request)
        job = Job(folder, request, producer, options, listings, run, executor)
        if options.shard:
            require_writable()
            with closing(ShareLocks(folder)) as locks:
                return write_share(job, unchecked, options.shard, locks, planned_names)

        def begin() -> None:
            require_writable()
            if executor.needs_connecting:
                with writing(folder):
                    (folder / LOCK).touch()  # by its time, a node tells this folder from a copy

        job = replace(job, existing=read_existing(folder, planned_names))
        if options.existing == "refresh" and _is_anothers(job.existing, options.made_by):
            return _borrow(job, unchecked)
        return _execute(job, _choose_plan(job, unchecked, begin), begin)


def _is_anothers(existing: Existing, made_by: str | None) -> bool:
    holds_a_set = bool(existing.plan or existing.damage or existing.batch_names)
    return holds_a_set and (made_by is None or existing.made_by != made_by)


def _borrow(job: Job, plan: Plan) -> Written:
    """Give another command's set if it is the one that was asked for. Only the result has our caveats."""
    if old := job.existing.plan:
        if job.options.on_error == "skip" and old.fingerprint == plan.fingerprint:
            plan = make_plan(job.request, old.broken)
        if is_same(old, plan) and (manifest := job.whole_manifest(plan)):
            manifest = manifest.with_settings(plan.contents.settings)
            return Written(BatchSet(job.folder, manifest), manifest.contents, 0)
    raise ForeignFileError(
        f"{job.folder} holds another set, with no record that this command made it, so it is left alone. "
        "Delete it, or choose another folder with -o (for bench, with --work-dir)."
    )


def _choose_plan(job: Job, plan: Plan, begin: Callable[[], None]) -> Plan:
    """Choose the plan to carry out. It differs from the folder's only where that one may be replaced.

    `begin` is called before any work or change.
    """
    existing, options, skip = job.existing, job.options, job.options.on_error == "skip"
    if existing.damage and options.existing == "keep":
        raise existing.damage
    if (old := existing.plan) and options.existing != "overwrite":
        was_checked = existing.manifest is not None or (old.screened and not existing.failed)
        reuse_check = skip and was_checked and old.fingerprint == plan.fingerprint
        if reuse_check:
            plan = make_plan(job.request, old.broken)
        if not is_same(old, plan):
            if options.existing == "keep" and not existing.is_disposable(options.made_by):
                way_out = "Pass --overwrite to replace it, or choose another output folder."
                raise SetExistsError(f"{job.describe_changes(old, plan)}\n{way_out}")
        elif reuse_check:
            return plan
    if not skip:
        return plan
    begin()
    return make_plan(job.request, job.find_broken(job.request.wanted))


def _execute(job: Job, plan: Plan, begin: Callable[[], None]) -> Written:
    """Delete what the folder holds that is not of `plan`, write what it lacks, and finish the set."""
    folder, existing, files = job.folder, job.existing, plan.contents.files
    overwrite = job.options.existing == "overwrite"
    kept = existing.plan is not None and not overwrite and is_same(existing.plan, plan)
    if kept and (up_to_date := job.up_to_date(plan)):
        return up_to_date
    begin()
    manifest = existing.manifest if kept else None
    whole = whole_by_size(folder, manifest.contents) if manifest else {}
    if kept and not manifest:
        whole = whole_by_receipt(folder, plan.contents, job.executor)
    to_write = [index for index, file in enumerate(files) if file.name not in whole]
    if kept:
        names = (*existing.listing_names, *(existing.batch_names - whole.keys()))
        to_delete = [*(folder / name for name in names), folder / FAILED]
    else:
        to_delete = files_of_set(folder, existing)
    to_delete += leftovers(folder)
    require_space(folder, plan, to_write, to_delete)
    if to_write:
        job.prepare(plan, to_write)
    if kept:
        note(f"Resuming {folder}: {len(whole):,} of {counted(len(files), 'file')} already written.")
    elif existing.batch_names and not overwrite:
        note(f"Replacing the set in {folder}, which is out of date.")
    delete(folder, to_delete)
    if not kept:
        write_plan(folder, plan, job.request)
    job.write_files(plan, to_write, whole, manifest)
    sync_files(folder, list(whole))  # a killed run's files, too, may be only in the cache
    return job.finish(plan, whole, manifest, len(to_write))
