"""From a model's stored outputs to the figures of a run, whoever ran the model."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import background_columns
from binfeed.batches.copies import distinct
from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import non_finite_fault
from binfeed.core.doubts import LEFT_OUT, UNREAD_OUTPUTS, Caveat, accepted, doubt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.flags import flag_words
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.sample import Sample
from binfeed.core.text import counted, some_names
from binfeed.verdict.run import OutputInfo, Result, Run
from binfeed.verdict.run_folder import outputs_name, write_stats
from binfeed.verdict.tasks import CLASSIFICATION, embedding, image, tensor
from binfeed.verdict.tasks.choose import decoding_task, stated_task, task_of_labels
from binfeed.verdict.tasks.task import Decoder, Scorer, Scoring, Stats

Arrays = Mapping[str, NDArray[Any]]

_NAME_A_DECODER = "Give its --decoder, and no other --task."


def _main_first(examples: Arrays, scoring: Scoring) -> list[str]:
    """Order outputs, given one sample's of each, so that the one which the task reads comes first."""
    names, classes = list(examples), len(scoring.batch_set.class_names)
    widths = {name: example.size for name, example in examples.items() if example.ndim == 1}
    task, main, why = scoring.task or scoring.model_task or CLASSIFICATION, names[0], ""
    if task == CLASSIFICATION:
        fitting = (
            name for name, size in widths.items() if size - background_columns(size, classes) == classes
        )
        main, why = next(fitting, main), "has a score for each of the set's classes"
    elif task == embedding.TASK.name:
        main, why = next((name for name, size in widths.items() if size > 1), main), "is one vector a sample"
    if main != names[0]:
        scoring.remarks.note(
            f"The output {main} {why}, so it is scored in place of {names[0]}. --output-name chooses another."
        )
    return [main, *(name for name in names if name != main)]


class RunScorer:
    """Says what a run stores of a model's outputs, given one sample's of each by name, and scores that.

    Making it refuses labels that cannot fit, so that no long pass is wasted.

    Attributes:
        stored: The name and one sample's array of all that is stored, with the main one first.
        unstored: The names of outputs that have a row for each prediction, and so no fixed shape.
    """

    def __init__(self, examples: Arrays, scoring: Scoring) -> None:
        self._scoring, self._main_outputs = scoring, dict[int, NDArray[Any]]()
        self._stats: dict[int, Stats] = {}
        self._decoder: Decoder | None = None
        self.unstored: list[str] = []
        self._unread: list[str] = []
        if task := decoding_task(
            scoring.task, scoring.model_task, scoring.decoding, scoring.batch_set.targets
        ):
            self._task, self._task_is_stated = task, True
            self._decoder = decoder = task.decoder(examples, scoring)
            self._main: Scorer = decoder
            read = self._kept_beside(decoder, examples)
            self._unread = [name for name in examples if name not in decoder.reads]
            judged = [] if UNREAD_OUTPUTS in accepted() else self._unread
            self._raw = [*read, *(name for name in judged if name not in self.unstored)]
            self.stored = [(decoder.name, decoder.example), *((name, examples[name]) for name in self._raw)]
            self._read_count = 1 + len(read)
            self._refuse_unused_range()
            return
        if flags := flag_words(replace(scoring.decoding, output_range=None)):
            raise UsageError(f"{flags[0]} is for a detector, and would have no effect. {_NAME_A_DECODER}")
        self._raw = _main_first(examples, scoring)
        main = examples[self._raw[0]]
        stated = stated_task(scoring.task, scoring.model_task, main)
        self._task, self._task_is_stated = (
            stated or task_of_labels(scoring.batch_set.targets, main),
            bool(stated),
        )
        self._refuse_unused_range()
        self._main = self._task.scorer(main, scoring)
        self.stored, self._read_count = [(name, examples[name]) for name in self._raw], 1
        if self._main.reduced is not None:
            self.stored[0] = self._raw[0], self._main.reduced

    def _refuse_unused_range(self) -> None:
        if self._scoring.decoding.output_range and self._task is not image.TASK:
            raise UsageError("--output-range is for a model that gives pictures. Add --task image.")

    def _kept_beside(self, decoder: Decoder, examples: Arrays) -> Sequence[str]:
        """Choose which of the outputs that a decoder reads are stored too."""
        if not decoder.has_comparable_outputs:
            rows = examples[decoder.reads[0]].shape[:1]
            self.unstored = [
                name for name in examples if name not in decoder.reads and examples[name].shape[:1] == rows
            ]
            return ()
        sample_bytes = sum(examples[name].nbytes for name in decoder.reads)
        return decoder.reads if self._scoring.can_keep(sample_bytes) else ()

    @property
    def is_reduced(self) -> bool:
        """Whether the main output is stored as a map of classes, which is worth compressing."""
        return self._main.reduced is not None

    def to_store(self, outputs: Arrays, first: int) -> list[NDArray[Any]]:
        """Give the rows of all that is `stored`, from the outputs for the samples from row `first` on."""
        rows = [outputs[name] for name in self._raw]
        if self._decoder:
            rows.insert(0, self._decoder.decode(outputs, first))
        else:
            rows[0] = self._main.to_store(rows[0], first)
        for (name, example), own in zip(self.stored, rows, strict=True):
            if own.shape[1:] != example.shape:
                raise BinfeedError(
                    f"The output {name}, which the task does not read, has no fixed shape. Pass --accept "
                    f"{UNREAD_OUTPUTS} to leave it out."
                )
        return rows

    def for_part(self, part: BatchSet, remarks: Remarks) -> "RunScorer":
        """Copy the scorer, for the set's first samples alone, which are all that it has seen."""
        replacements = {id(self._scoring.batch_set): part, id(self._scoring.remarks): remarks}
        scorer = deepcopy(self, replacements)
        scorer._main.keep_first(part.sample_count)
        return scorer

    def amend(self, batch_size: int, draft: Draft) -> None:
        """Let a decoder finish the predictions of this pass, and store any stats that were gathered in it."""
        if self._decoder:
            self._decoder.finish(np.load(draft.path / outputs_name(batch_size), mmap_mode="r+"), draft)
        if stats := self._main.pass_stats():
            self._stats[batch_size] = stats
            write_stats(draft, batch_size, stats)

    def as_given(self, stored: Sequence[NDArray[Any]]) -> Arrays:
        """Name the model's own outputs among the `stored`. Predictions stand in for those that are not."""
        given = dict(zip(self._raw, stored[len(stored) - len(self._raw) :], strict=True))
        if self._decoder and self._read_count == 1:
            return {self._decoder.reads[0]: self._decoder.as_given(stored[0]), **given}
        return given if self._decoder else {**given, self._raw[0]: self._main.as_given(stored[0])}

    @cached_property
    def samples(self) -> list[Sample]:
        """The samples, once they have been read, with their targets as the model numbers its classes."""
        return self._main.samples()

    def add(self, batch_size: int, outputs: Sequence[NDArray[Any]]) -> None:
        """Take one batch size's outputs, each [samples, ...]."""
        for (name, _), output in zip(self.stored, outputs, strict=True):
            if fault := non_finite_fault(output, self._scoring.batch_set.sources):
                which = f" in {name}" if len(outputs) > 1 else ""
                message = f"At batch size {batch_size} the model gave {fault}{which}."
                if output is outputs[0] and self._main.no_accuracy_reason is None:
                    raise BinfeedError(
                        f"{message} They cannot be scored. Check the weights and the set's normalisation, "
                        "and look for an overflow if the model runs in float16."
                    )
                self._scoring.remarks.note(message)
        self._main_outputs[batch_size] = outputs[0]

    def finish(self, run: Run, first_copy: NDArray[np.int64]) -> Run:
        """Review the outputs, and give `run` with its figures and all that scoring has found and said."""
        batch_set, remarks, main = self._scoring.batch_set, self._scoring.remarks, self._main
        main.review(self._main_outputs)
        caveats = [*batch_set.caveats, *run.caveats, *main.caveats]
        unstored = [*run.unstored_outputs, *self.unstored]
        if (
            self._decoder
            and UNREAD_OUTPUTS in accepted()
            and (unread := [*run.unstored_outputs, *self._unread])
        ):
            caveats.append(doubt(UNREAD_OUTPUTS, f"Nothing judges {some_names(unread)}.", ""))
            unstored = []
        if skipped := list(batch_set.skipped):
            text = f"The set left out {counted(len(skipped), 'sample')}: {some_names(skipped)}."
            caveats.append(Caveat(LEFT_OUT, text))
        if run.looks and run.stopped_early:
            text = (
                f"It stopped early, so its figures are from {batch_set.sample_count:,} of the set's "
                f"{run.looks.counts[-1]:,} samples, drawn at random with the seed {run.looks.seed}. "
                "The others were not run or verified, and the loss of a small class may not show."
            )
            caveats.append(Caveat(LEFT_OUT, text))
        if (copies := np.flatnonzero(~distinct(first_copy))).size and main.no_accuracy_reason is None:
            names = some_names([batch_set.sources[row] for row in copies.tolist()])
            remarks.note(
                f"Intervals leave out {counted(copies.size, 'sample')} with an earlier one's tensor: {names}."
            )
        return replace(
            run,
            results=[self._with_figures(each, distinct(first_copy)) for each in run.results],
            task=self._task.name,
            task_is_stated=self._task_is_stated,
            outputs=[
                OutputInfo(
                    name=name,
                    shape=list(example.shape),
                    dtype=example.dtype.name,
                    metric=self._task.name if place < self._read_count else tensor.TASK.name,
                    reduced=self.is_reduced and not place,
                )
                for place, (name, example) in enumerate(self.stored)
            ],
            unstored_outputs=unstored,
            decoding=self._decoder.decoding if self._decoder else None,
            output_range=self._scoring.decoding.black_and_white,
            no_accuracy_reason=main.no_accuracy_reason,
            label_offset=main.label_offset,
            label_fault=main.label_fault,
            class_names=list(main.class_names),
            calibrated_samples=len(self._scoring.calibrated_on),
            doubts=main.doubts,
            caveats=list(dict.fromkeys(caveats)),
            notes=remarks.notes,
            warnings=remarks.warnings,
        )

    def _with_figures(self, result: Result, is_distinct: NDArray[np.bool_]) -> Result:
        if self._main.no_accuracy_reason:
            return result
        stats = self._stats.get(result.batch_size) or self._task.score(
            self._main_outputs[result.batch_size], self.samples, self._main.label_offset
        )
        figures = self._task.figures(stats, is_distinct)
        kept = {name: figure for name, figure in figures.items() if name not in self._main.omitted}
        return replace(result, figures=kept, worst_classes=self._main.worst_classes(stats))
