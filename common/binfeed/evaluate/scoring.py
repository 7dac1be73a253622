"""From a model's stored outputs to the figures of a run, whoever ran the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError
from binfeed.core.text import counted, some_names
from binfeed.evaluate.copies import distinct
from binfeed.evaluate.metrics.classification import background_columns
from binfeed.evaluate.metrics.metric import Scoring
from binfeed.evaluate.metrics.table import choose_metric
from binfeed.evaluate.outputs import non_finite_fault
from binfeed.evaluate.run import OutputInfo, Result, Run


def main_first(examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> list[str]:
    """Order outputs, given one sample's of each, so that one with a score for each class comes first."""
    names, classes = list(examples), len(scoring.batch_set.class_names)
    widths = {name: example.size for name, example in examples.items() if example.ndim == 1}
    fitting = (
        name for name, width in widths.items() if width - background_columns(width, classes) == classes
    )
    if (main := next(fitting, names[0])) != names[0]:
        scoring.remarks.note(
            f"The output {main} has a score for each of the set's classes, so it is scored in place of "
            f"{names[0]}. --output-name chooses another."
        )
    return [main, *(name for name in names if name != main)]


class RunScorer:
    """Scores a run's outputs, given one sample's of each by name, with the main one first.

    Making it refuses labels that cannot fit, so that no long pass is wasted.
    """

    def __init__(self, examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> None:
        chosen = [
            choose_metric(example, replace(scoring, is_main=not place))
            for place, example in enumerate(examples.values())
        ]
        self._scoring, self._main = scoring, chosen[0][1]
        self._main_outputs: dict[int, NDArray[Any]] = {}
        self._outputs = [
            OutputInfo(name=name, shape=list(example.shape), dtype=example.dtype.name, metric=metric.name)
            for (name, example), (metric, _) in zip(examples.items(), chosen, strict=True)
        ]

    def with_figures(
        self, result: Result, outputs: Sequence[NDArray[Any]], first_copy: NDArray[np.int64]
    ) -> Result:
        """Add the figures for one batch size's outputs, each [samples, ...]."""
        for info, output in zip(self._outputs, outputs, strict=True):
            if fault := non_finite_fault(output, self._scoring.batch_set.sources):
                which = f" in {info.name}" if len(outputs) > 1 else ""
                message = f"At batch size {result.batch_size} the model gave {fault}{which}."
                if output is outputs[0] and self._main.no_accuracy_reason is None:
                    raise BinfeedError(
                        f"{message} They cannot be scored. Check the weights and the set's normalisation, "
                        "and look for an overflow if the model runs in float16."
                    )
                self._scoring.remarks.warn(message)
        self._main_outputs[result.batch_size] = outputs[0]
        return self._main.with_figures(result, outputs[0], distinct(first_copy))

    def finish(self, run: Run, first_copy: NDArray[np.int64]) -> Run:
        """Review the outputs, and give `run` with all that scoring has found and said."""
        batch_set, remarks = self._scoring.batch_set, self._scoring.remarks
        self._main.review(self._main_outputs)
        if skipped := list(batch_set.skipped):
            count = counted(len(skipped), "sample")
            remarks.note(f"The figures leave out {count} that the set skipped: {some_names(skipped)}.")
        if (copies := np.flatnonzero(~distinct(first_copy))).size and self._main.no_accuracy_reason is None:
            names = some_names([batch_set.sources[row] for row in copies.tolist()])
            remarks.note(
                f"Intervals leave out {counted(copies.size, 'sample')} with an earlier one's tensor: {names}."
            )
        return replace(
            run,
            outputs=self._outputs,
            no_accuracy_reason=self._main.no_accuracy_reason,
            label_offset=self._main.label_offset,
            label_fault=self._main.label_fault,
            notes=remarks.notes,
            warnings=remarks.warnings,
        )
