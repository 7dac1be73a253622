"""The one loop: a set's samples go through some runners, and each one's outputs become a run."""

import platform
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.copies import digests, distinct, find_copies, first_copies
from binfeed.batches.reader import BatchSet
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import accept_flags
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.reading import read_ahead, shared
from binfeed.core.execution.resources import total_memory
from binfeed.core.flags import flag_words
from binfeed.core.npy import NpyWriter, NpzWriter
from binfeed.core.progress import progress
from binfeed.core.publishing import Draft, drafting
from binfeed.core.text import byte_size, shell_command
from binfeed.reports.publish import publish_run
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.models.calibration_samples import shared_samples
from binfeed.runtime.runner import PendingSet, Runner
from binfeed.verdict.run import ModelInfo, Result, Run, now, set_info, software_versions
from binfeed.verdict.run_folder import RUN_FOLDER, outputs_name
from binfeed.verdict.scoring import RunScorer
from binfeed.verdict.tasks.task import Scoring


@dataclass(frozen=True, kw_only=True)
class Job:
    """A runner, and the run that is to be made of it.

    Attributes:
        made_by: The command whose own the `folder` becomes.
        command: The words that repeat the run, but for the runner's flags.
        inputs_key: Tells apart runs whose data and model have the same names in other folders.
        has_class_map: Whether the set was made with one, which comes before the model's own names.
        label_remedy: How to mend doubtful labels, where making a set again would not.
        decoder_flag: The option that names this runner's decoder.
        keeps_outputs: Whether outputs for which predictions could stand in are stored, however large.
        is_trial: Whether only its outputs matter, so that it is neither timed nor drawn.
    """

    runner: Runner
    folder: Path
    made_by: str
    command: Sequence[str | Path] = ()
    inputs_key: str | None = None
    has_class_map: bool = False
    label_remedy: str | None = None
    decoding: Decoding = NO_DECODING
    decoder_flag: str = "--decoder"
    keeps_outputs: bool = False
    is_trial: bool = False


def evaluate(samples: BatchSet | PendingSet, task: str | None, jobs: Sequence[Job]) -> list[Run]:
    """Run every sample through each job's runner at each of its batch sizes, and write the jobs' runs.

    Args:
        task: The one that was named, if any.
    """
    # A stream is decoded once for all. Reading a stored set again is cheap, and spares a model's memory.
    groups = [[job] for job in jobs] if isinstance(samples, PendingSet) or samples.is_stored else [jobs]
    return [run for group in groups for run in _evaluate_together(samples, task, group)]


def _evaluate_together(samples: BatchSet | PendingSet, task: str | None, jobs: Sequence[Job]) -> list[Run]:
    with ExitStack() as stack:
        drafts = [stack.enter_context(drafting(RUN_FOLDER.of(job.made_by), job.folder)) for job in jobs]
        for job in jobs:
            job.runner.open(samples, stack)
        batch_set = samples if isinstance(samples, BatchSet) else samples.make()
        recorders = [_Recorder(job, draft, batch_set, task) for job, draft in zip(jobs, drafts, strict=True)]
        tensors: list[bytes] = []
        while unfinished := [each for each in recorders if each.sizes_left]:
            _run_pass(batch_set, unfinished, tensors)
        return [each.publish(tensors) for each in recorders]


def _run_pass(batch_set: BatchSet, recorders: Sequence["_Recorder"], tensors: list[bytes]) -> None:
    """Read the set once, for each recorder's next batch size. `tensors` gets a digest of each sample."""
    first = recorders[0]

    def batches() -> Generator[NDArray[Any], None, None]:
        for batch in batch_set.read(first.runner.samples_a_batch(first.sizes_left[0])):
            if len(tensors) < batch_set.sample_count:
                tensors.extend(digests(batch.data))
            yield batch.data

    with ExitStack() as stack:
        feeds = shared(stack.enter_context(closing(read_ahead(batches()))), len(recorders))
        for recorder, feed in zip(recorders, feeds, strict=True):
            recorder.begin_pass(feed, stack)
        with progress(f"Batch size {first.sizes_left[0]}", batch_set.sample_count, "samples") as advance:
            running, shown = list(recorders), 0
            while running:
                behind = min(running, key=lambda each: each.done)  # so that few batches wait in memory
                if not behind.step():
                    running.remove(behind)
                advance(first.done - shown)
                shown = first.done
        for recorder in recorders:  # only now is the machine quiet enough to time them
            recorder.end_pass()


class _Recorder:
    """Stores one job's outputs as they come, and makes its run. It has `done` so many of a pass's samples."""

    def __init__(self, job: Job, draft: Draft, batch_set: BatchSet, task: str | None) -> None:
        self.runner = runner = job.runner
        self._job, self._draft, self._batch_set = job, draft, batch_set
        examples, model = runner.examples(batch_set), runner.model
        scoring = Scoring(
            batch_set,
            model.untrained,
            runner.remarks,
            runner.input_files,
            task=task,
            label_remedy=job.label_remedy,
            model_task=model.task,
            decoding=job.decoding,
            model_decoder=model.decoder,
            model_name=model.name,
            decoder_flag=job.decoder_flag,
            keeps_outputs=job.keeps_outputs,
            input_kinds=runner.input_kinds,
            model_classes=() if job.has_class_map else model.class_names,
            calibrated_on=shared_samples(runner.calibrated_on, batch_set),
        )
        if runner.took_another_output:
            scoring = scoring.of_another_output()
        self._scorer = RunScorer(examples, scoring)
        self._results: list[Result] = []
        self.sizes_left = list(runner.batch_sizes)
        sample_bytes = sum(example.nbytes for _, example in self._scorer.stored)
        needed = sample_bytes * batch_set.sample_count * len(self.sizes_left)
        if needed > (free := shutil.disk_usage(draft.path).free):
            raise BinfeedError(
                f"The model's outputs take {byte_size(needed)}, and the run's disk has {byte_size(free)} "
                "free. Give -o a folder on another disk, or take fewer batch sizes, samples or outputs "
                "(--output-name)."
            )

    def begin_pass(self, batches: Iterator[NDArray[Any]], stack: ExitStack) -> None:
        size, self.done, self._pass_s, self._writers = self.sizes_left[0], 0, 0.0, []
        for place, (_, example) in enumerate(self._scorer.stored):
            reduced = self._scorer.is_reduced and not place
            path = self._draft.file(outputs_name(size, place, reduced=reduced))
            writer = NpzWriter(path) if reduced else NpyWriter(path, example, self._batch_set.sample_count)
            self._writers.append(stack.enter_context(closing(writer)))
        self._outputs = stack.enter_context(closing(self.runner.outputs(batches, size)))

    def step(self) -> bool:
        """Store the runner's next outputs, and say whether there were any."""
        began, outputs = perf_counter(), next(self._outputs, None)
        if outputs is not None:
            for writer, rows in zip(self._writers, self._scorer.to_store(outputs, self.done), strict=True):
                writer.write(rows)
            self.done += len(rows)
        self._pass_s += perf_counter() - began
        return outputs is not None

    def end_pass(self) -> None:
        size = self.sizes_left.pop(0)
        self._scorer.amend(size, self._draft)
        self._stored = [writer.finish() for writer in self._writers]
        self._scorer.add(size, self._stored)
        speed = None if self._job.is_trial else self.runner.speed(size, self._draft)
        self._results.append(
            Result(
                batch_size=size,
                samples=self._batch_set.sample_count,
                accuracy_pass_s=self._pass_s if self.runner.timed_by == "binfeed" else None,
                **(speed._asdict() if speed else {}),
            )
        )

    def publish(self, tensors: Sequence[bytes]) -> Run:
        """Score and write the run. `tensors` are the samples' digests, if any runner has read them."""
        job, runner, batch_set, model = self._job, self.runner, self._batch_set, self.runner.model
        runner.review(self._scorer.as_given(self._stored))
        first_copy = first_copies(tensors, batch_set.labels) if tensors else find_copies(batch_set)
        command = shell_command([*job.command, *flag_words(job.decoding), *runner.flags(), *accept_flags()])
        if model.is_live:
            command = f"# From Python, with the object {model.name} as the model: {command}"
        machine = machine_info()
        if runner.timed_by != "binfeed":
            machine = {f"{name} (scoring only)": fact for name, fact in machine.items()}
        run = Run(
            model=ModelInfo(
                name=model.name,
                sha256=model.sha256 or None,
                untrained=model.untrained,
                bytes=runner.model_bytes,
            ),
            backend=runner.info.name,
            device=runner.info.device,
            device_name=runner.info.device_name,
            precision=runner.info.precision,
            emulated=runner.info.emulated,
            versions=software_versions() | dict(runner.info.versions),
            batch_set=set_info(batch_set),
            command=command,
            created=now(),
            results=self._results,
            mismatches=list(runner.mismatches),
            machine=machine,
            timed_by=runner.timed_by,
            time_budget_s=runner.time_budget_s,
            inputs_key=job.inputs_key,
            caveats=runner.caveats,
            conflicting_samples=int(distinct(first_copy).sum()) - len(set(tensors)) if tensors else 0,
            unstored_outputs=list(runner.unstored_outputs),
        )
        run = self._scorer.finish(run, first_copy)
        publish_run(self._draft, run, self._scorer.samples, first_copy, with_reports=not job.is_trial)
        return run


def machine_info() -> dict[str, str]:
    """Describe this machine, without a host or user name, since a report is for handing over."""
    return {
        "system": platform.platform(),
        "cpu": Device().hardware_name(),
        "memory": byte_size(total_memory()),
    }
