"""The one loop: a set's samples go through some runners, and each one's outputs become a run."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

from binfeed.batches.copies import digests
from binfeed.batches.reader import BatchSet
from binfeed.batches.selection import Selection
from binfeed.batches.stream import StreamedSet
from binfeed.commands.recorder import Job, Recorder
from binfeed.core.execution.reading import read_ahead, shared
from binfeed.core.progress import progress, silence
from binfeed.core.publishing import drafting
from binfeed.runtime.runner import PendingSet, Runner
from binfeed.verdict.comparison.looks import plan_looks, random_order
from binfeed.verdict.run import Looks, Run
from binfeed.verdict.run_folder import RUN_FOLDER, StoredRun


class Stop(NamedTuple):
    """Ends the runs at the first look at which `is_certain`, given them so far. `seed` draws the order."""

    seed: int
    is_certain: Callable[[Sequence[StoredRun]], bool]


def evaluate(
    samples: BatchSet | PendingSet, task: str | None, jobs: Sequence[Job], stop: Stop | None = None
) -> list[Run]:
    """Run every sample through each job's runner at each of its batch sizes, and write the jobs' runs.

    Args:
        task: The one that was named, if any.
        stop: With this, the samples go in a random order, and only as many as it takes.
    """
    if stop:
        return _evaluate_together(samples, task, jobs, stop)
    # A stream is decoded once for all. Reading a stored set again is cheap, and spares a model's memory.
    groups = [[job] for job in jobs] if isinstance(samples, PendingSet) or samples.is_stored else [jobs]
    return [run for group in groups for run in _evaluate_together(samples, task, group)]


def _evaluate_together(
    samples: BatchSet | PendingSet, task: str | None, jobs: Sequence[Job], stop: Stop | None = None
) -> list[Run]:
    with ExitStack() as stack:
        drafts = [stack.enter_context(drafting(RUN_FOLDER.of(job.made_by), job.folder)) for job in jobs]
        for job in jobs:
            job.runner.open(samples, stack)
        batch_set = samples if isinstance(samples, BatchSet) else samples.make()
        if stop:
            looks = plan_looks(batch_set.sample_count, _whole_batches(batch_set, jobs[0].runner), stop.seed)
            jobs, rows = [replace(job, looks=looks) for job in jobs], random_order(looks)
            batch_set = (
                batch_set.reordered(rows)
                if isinstance(batch_set, StreamedSet)
                else Selection(batch_set, rows)
            )
        recorders = [Recorder(job, draft, batch_set, task) for job, draft in zip(jobs, drafts, strict=True)]
        tensors: list[bytes] = []
        if stop:
            assert isinstance(batch_set, Selection | StreamedSet)
            batch_set = _run_until_certain(batch_set, recorders, tensors, looks, stop)
        while unfinished := [each for each in recorders if each.sizes_left]:
            batches = (batch.data for batch in batch_set.read(unfinished[0].samples_a_batch))
            _run_rows(batches, range(batch_set.sample_count), unfinished, tensors)
            for recorder in unfinished:  # only now is the machine quiet enough to time them
                recorder.end_pass()
        return [each.publish(tensors) for each in recorders]


def _whole_batches(batch_set: BatchSet, port: Runner) -> int:
    """Give the samples that fill the port's largest batch, since a fault may lie in its last rows."""
    unit = 1 if batch_set.is_stored else batch_set.batch_size  # a stream is decoded a file at a time
    return -(-max(port.batch_sizes) // unit) * unit


def _run_until_certain(
    shuffled: Selection | StreamedSet,
    recorders: Sequence[Recorder],
    tensors: list[bytes],
    looks: Looks,
    stop: Stop,
) -> BatchSet:
    """Make the first pass, from look to look, and give the samples that it took."""
    for start, end in pairwise([0, *looks.counts]):
        rows = range(start, end)
        _run_rows(shuffled.portion(recorders[0].samples_a_batch, rows), rows, recorders, tensors)
        part = shuffled.first(end)
        with silence():
            if end == shuffled.sample_count or stop.is_certain([r.so_far(part, tensors) for r in recorders]):
                break
    for recorder in recorders:
        recorder.stop_at(part)
        recorder.end_pass()
    return part


def _run_rows(
    arrays: Iterator[NDArray[Any]], rows: range, recorders: Sequence[Recorder], tensors: list[bytes]
) -> None:
    """Run these rows' `arrays` at each recorder's next batch size. `tensors` gets each sample's digest."""
    first = recorders[0]

    def batches() -> Generator[NDArray[Any], None, None]:
        for data in arrays:
            if len(tensors) < rows.stop:
                tensors.extend(digests(data))
            yield data

    with ExitStack() as stack:
        feeds = shared(stack.enter_context(closing(read_ahead(batches()))), len(recorders))
        for recorder, feed in zip(recorders, feeds, strict=True):
            recorder.begin(feed, rows, stack)
        with progress(f"Batch size {first.sizes_left[0]}", len(rows), "samples") as advance:
            running, shown = list(recorders), rows.start
            while running:
                behind = min(running, key=lambda each: each.done)  # so that few batches wait in memory
                if not behind.step():
                    running.remove(behind)
                advance(first.done - shown)
                shown = first.done
