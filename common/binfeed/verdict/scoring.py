"""From a model's stored outputs to the figures of a run, whoever ran the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.class_names import background_columns
from binfeed.batches.copies import distinct
from binfeed.core.arrays import non_finite_fault
from binfeed.core.doubts import LEFT_OUT, Caveat
from binfeed.core.errors import BinfeedError
from binfeed.core.sample import Sample
from binfeed.core.text import counted, some_names
from binfeed.verdict.run import OutputInfo, Result, Run
from binfeed.verdict.tasks import CLASSIFICATION, embedding, tensor
from binfeed.verdict.tasks.choose import stated_task, task_of_labels
from binfeed.verdict.tasks.task import Scoring


def main_first(examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> list[str]:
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
    """Scores a run's outputs, given one sample's of each by name, with the main one first.

    Making it refuses labels that cannot fit, so that no long pass is wasted.
    """

    def __init__(self, examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> None:
        main = next(iter(examples.values()))
        stated = stated_task(scoring.task, scoring.model_task, main)
        self._task = task = stated or task_of_labels(scoring.batch_set.labels, main)
        self._task_is_stated = stated is not None
        self._scoring, self._main = scoring, task.scorer(main, scoring)
        self._main_outputs: dict[int, NDArray[Any]] = {}
        self._outputs = [
            OutputInfo(
                name=name,
                shape=list(example.shape),
                dtype=example.dtype.name,
                metric=tensor.TASK.name if place else task.name,
            )
            for place, (name, example) in enumerate(examples.items())
        ]

    @cached_property
    def samples(self) -> list[Sample]:
        """The samples, once they have been read, with their targets as the model numbers its classes."""
        return self._main.samples()

    def add(self, batch_size: int, outputs: Sequence[NDArray[Any]]) -> None:
        """Take one batch size's outputs, each [samples, ...]."""
        for info, output in zip(self._outputs, outputs, strict=True):
            if fault := non_finite_fault(output, self._scoring.batch_set.sources):
                which = f" in {info.name}" if len(outputs) > 1 else ""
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
        if skipped := list(batch_set.skipped):
            text = f"The set left out {counted(len(skipped), 'sample')}: {some_names(skipped)}."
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
            outputs=self._outputs,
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
        stats = self._task.score(self._main_outputs[result.batch_size], self.samples, self._main.label_offset)
        figures = self._task.figures(stats, is_distinct)
        kept = {name: figure for name, figure in figures.items() if name not in self._main.omitted}
        return replace(result, figures=kept, worst_classes=self._main.worst_classes(stats))
