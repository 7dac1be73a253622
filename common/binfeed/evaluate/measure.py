"""Accuracy and speed of an open backend on a batch set, at each batch size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.base import Backend, PipelinedBackend
from binfeed.batches.reader import BatchSet
from binfeed.errors import BinfeedError
from binfeed.evaluate.full_pass import save_scores
from binfeed.evaluate.gpu_report import gpu_bounds
from binfeed.evaluate.run import Result
from binfeed.evaluate.run_writer import RunDraft
from binfeed.evaluate.scoring import (
    Accuracy,
    accuracy,
    class_doubt,
    label_offset,
    non_finite_fault,
    score_vectors,
)
from binfeed.evaluate.timing import UNSTABLE_SHARE, measure_speed, timing_inputs
from binfeed.progress import note, warn
from binfeed.text import tensor_type


@dataclass
class Remarks:
    """Notes and warnings: shown as they arise, and kept for the report."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes.append(message)
        note(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        warn(message)


@dataclass(frozen=True, eq=False)
class Scoring:
    """How a model's outputs meet a set's labels.

    `like` is one sample's scores, if the model gives scores. `columns` is each sample's true column; where it
    is None, `no_accuracy_reason` says why.
    """

    like: NDArray[Any] | None
    columns: NDArray[np.int64] | None = None
    label_offset: int = 0
    no_accuracy_reason: str | None = None


def plan_scoring(
    backend: Backend, batch_set: BatchSet, remarks: Remarks, *, untrained: bool, largest_batch: int = 2
) -> Scoring:
    """Decide from one call, so that a model which cannot be scored is known before the long pass."""
    # Two rows tell a batch axis from others, but an engine may take only one.
    rows = backend.input.shape[0] or (min(2, largest_batch) if isinstance(backend, PipelinedBackend) else 2)
    output = backend.run(timing_inputs(batch_set, rows)[0])
    scores = score_vectors(output, rows)
    if scores is None:
        answer = f"{tensor_type(output.dtype, output.shape)} for a batch of {rows:,}"
        reason = f"the model's output ({answer}) is not one vector of scores a sample"
        remarks.warn(f"Only speed is measured, because {reason}.")
        return Scoring(None, no_accuracy_reason=reason)
    like = scores[0]
    if untrained or batch_set.labels is None:
        reason = "the model is untrained" if untrained else "the set has no labels"
        return Scoring(like, no_accuracy_reason=reason)
    offset = label_offset(like.size, batch_set.labels, len(batch_set.class_names))
    if offset:
        remarks.note(
            "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
        )
    if doubt := class_doubt(batch_set.class_names, like.size - offset):
        remarks.warn(doubt)
    return Scoring(like, batch_set.labels + offset, offset)


@dataclass(frozen=True, eq=False)
class Bench:
    backend: Backend
    batch_set: BatchSet
    scoring: Scoring
    draft: RunDraft
    remarks: Remarks

    def measure(self, batch_sizes: Sequence[int], time_budget_s: float) -> list[Result]:
        results = [self._measure(batch_size, time_budget_s) for batch_size in batch_sizes]
        if unstable := [str(r.batch_size) for r in results if r.latency_ms and r.latency_ms.unstable]:
            self.remarks.warn(
                f"Timings are unstable at batch size {', '.join(unstable)}: calls differ by more than "
                f"{UNSTABLE_SHARE:.0%}. Stop other work on this machine, or raise --time-budget."
            )
        for bound in gpu_bounds(results):
            self.remarks.note(bound)
        if isinstance(self.backend, PipelinedBackend):
            self.remarks.warnings.extend(self.backend.warnings())  # shown already
        return results

    def _measure(self, batch_size: int, time_budget_s: float) -> Result:
        scored = self._accuracy(batch_size)
        speed = measure_speed(self.backend, timing_inputs(self.batch_set, batch_size), time_budget_s)
        return Result(
            batch_size=batch_size,
            samples=self.batch_set.sample_count,
            top1=scored.top1 if scored else None,
            top5=scored.top5 if scored else None,
            throughput=speed.throughput,
            latency_ms=speed.latency_ms,
            gpu=speed.gpu,
        )

    def _accuracy(self, batch_size: int) -> Accuracy | None:
        like, columns = self.scoring.like, self.scoring.columns
        if like is None:
            return None
        scores = save_scores(
            self.backend, self.batch_set, batch_size, self.draft.outputs_path(batch_size), like
        )
        if fault := non_finite_fault(scores, self.batch_set.sources):
            message = f"At batch size {batch_size} the model gave {fault}."
            if columns is not None:
                raise BinfeedError(
                    f"{message} They cannot be scored. Check the weights and the set's normalisation, "
                    "and look for an overflow if the model runs in float16."
                )
            self.remarks.warn(message)
        return None if columns is None else accuracy(scores, columns)
