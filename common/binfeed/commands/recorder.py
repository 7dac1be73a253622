"""Stores one runner's outputs as they come, and makes its run."""

import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.copies import distinct, find_copies, first_copies
from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import row_chunks
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import accept_flags
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.resources import total_memory
from binfeed.core.files import writing
from binfeed.core.flags import flag_words
from binfeed.core.npy import NpyWriter, NpzWriter
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.text import byte_size, shell_command
from binfeed.reports.publish import publish_run
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.models.calibration_samples import shared_samples
from binfeed.runtime.runner import Runner
from binfeed.verdict.run import Looks, ModelInfo, Result, Run, now, set_info, software_versions
from binfeed.verdict.run_folder import StoredRun, outputs_name, read_run
from binfeed.verdict.scoring import RunScorer
from binfeed.verdict.tasks.task import Scoring

_SCRATCH, _LOOK = "looks", "so-far"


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
        looks: Those at which it may stop. Its verdict shares its risk with those of all the `candidates`.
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
    looks: Looks | None = None
    candidates: int = 1


class Recorder:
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
            calibrated_on=shared_samples(runner.calibrated_on, batch_set, runner.as_fed),
        )
        if runner.took_another_output:
            scoring = scoring.of_another_output()
        self._scorer = RunScorer(examples, scoring)
        self._results: list[Result] = []
        self._portions: list[list[NDArray[Any]]] = []
        self._pass_s, self._in_portions = 0.0, job.looks is not None
        self.sizes_left = list(runner.batch_sizes)
        sample_bytes = sum(example.nbytes for _, example in self._scorer.stored)
        needed = sample_bytes * batch_set.sample_count * (len(self.sizes_left) + self._in_portions)
        if needed > (free := shutil.disk_usage(draft.path).free):
            raise BinfeedError(
                f"The model's outputs take {byte_size(needed)}, and the run's disk has {byte_size(free)} "
                "free. Give -o a folder on another disk, or take fewer batch sizes, samples or outputs "
                "(--output-name)."
            )

    @property
    def samples_a_batch(self) -> int:
        return self.runner.samples_a_batch(self.sizes_left[0])

    def begin(self, batches: Iterator[NDArray[Any]], rows: range, stack: ExitStack) -> None:
        """Start on a pass, or on the portion of it that has these rows."""
        size, self.done = self.sizes_left[0], rows.start
        draft = self._draft
        if self._in_portions:
            draft = self._scratch(f"from-{rows.start}")
        self._writers = self._open_writers(draft, len(rows), stack)
        self._outputs = stack.enter_context(closing(self.runner.outputs(batches, size, rows.start)))

    def _open_writers(self, draft: Draft, count: int, stack: ExitStack) -> list[NpyWriter | NpzWriter]:
        writers: list[NpyWriter | NpzWriter] = []
        for place, (_, example) in enumerate(self._scorer.stored):
            reduced = self._scorer.is_reduced and not place
            path = draft.file(outputs_name(self.sizes_left[0], place, reduced=reduced))
            writers.append(NpzWriter(path) if reduced else NpyWriter(path, example, count))
            stack.callback(writers[-1].close)
        return writers

    def _scratch(self, name: str) -> Draft:
        folder = self._draft.path / _SCRATCH
        with writing(folder):
            (folder / f"{name}.draft").mkdir(parents=True)
        return Draft(self._draft.kind, folder / name, folder / f"{name}.draft")

    def step(self) -> bool:
        """Store the runner's next outputs, and say whether there were any."""
        began, outputs = perf_counter(), next(self._outputs, None)
        if outputs is not None:
            for writer, rows in zip(self._writers, self._scorer.to_store(outputs, self.done), strict=True):
                writer.write(rows)
            self.done += len(rows)
        self._pass_s += perf_counter() - began
        if outputs is None:
            self._stored = [writer.finish() for writer in self._writers]
            if self._in_portions:
                self._portions.append(self._stored)
        return outputs is not None

    def so_far(self, part: BatchSet, tensors: Sequence[bytes]) -> StoredRun:
        """Make a hidden, untimed run of the samples that it has had, which are `part`. It can then go on."""
        look = copy(self)
        shutil.rmtree(self._draft.path / _SCRATCH / _LOOK, ignore_errors=True)
        look._job, look._draft = replace(self._job, is_trial=True), self._scratch(_LOOK)
        look.sizes_left, look._results = list(self.sizes_left), []
        look._join_portions(part, Remarks())
        look.end_pass()
        look._publish(tensors)
        return read_run(look._draft.folder)

    def stop_at(self, part: BatchSet) -> None:
        """Take the samples that it has had, which are `part`, to be all."""
        self._join_portions(part, self.runner.remarks)
        self._portions, self._in_portions = [], False
        shutil.rmtree(self._draft.path / _SCRATCH)

    def _join_portions(self, part: BatchSet, remarks: Remarks) -> None:
        self._batch_set, self._scorer = part, self._scorer.for_part(part, remarks)
        with ExitStack() as stack:
            writers = self._open_writers(self._draft, part.sample_count, stack)
            for portion in self._portions:
                for writer, stored in zip(writers, portion, strict=True):
                    for rows in row_chunks(stored):
                        writer.write(stored[rows])
            self._stored = [writer.finish() for writer in writers]

    def end_pass(self) -> None:
        size, runner = self.sizes_left.pop(0), self.runner
        self._scorer.amend(size, self._draft)
        self._scorer.add(size, self._stored)
        speed = None
        if not self._job.is_trial:
            runner.review_pass(self._scorer.as_given(self._stored), size)
            speed = runner.speed(size, self._draft)
        is_timed = runner.timed_by == "binfeed" and not runner.reused_samples
        self._results.append(
            Result(
                batch_size=size,
                samples=self._batch_set.sample_count,
                accuracy_pass_s=self._pass_s if is_timed else None,
                **(speed._asdict() if speed else {}),
            )
        )
        self._pass_s = 0.0

    def publish(self, tensors: Sequence[bytes]) -> Run:
        """Score and write the run. `tensors` are the samples' digests, if any runner has read them."""
        self.runner.review()
        return self._publish(tensors)

    def _publish(self, tensors: Sequence[bytes]) -> Run:
        job, runner, batch_set, model = self._job, self.runner, self._batch_set, self.runner.model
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
            looks=job.looks,
            candidates=job.candidates,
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
