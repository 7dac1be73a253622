"""Accuracy and speed of an open backend on a batch set, at each batch size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.session import Backend, PipelinedBackend
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.text import counted, some_names, tensor_type
from binfeed.evaluate.accuracy_pass import save_scores
from binfeed.evaluate.agreement import disagreements
from binfeed.evaluate.metrics.classification import (
    accuracy,
    class_doubt,
    label_offset,
    mean_class_accuracy,
    non_finite_fault,
    predictions,
    score_vectors,
    wilson_interval,
)
from binfeed.evaluate.metrics.label_diagnosis import diagnose, label_causes, shift_causes
from binfeed.evaluate.run import Result
from binfeed.evaluate.run_folder import RunDraft
from binfeed.evaluate.timing import UNSTABLE_SHARE, measure_speed, timing_inputs
from binfeed.evaluate.views import (
    Averaging,
    Feed,
    SingleViews,
    are_probabilities,
    average_views,
    is_video_set,
    view_scores,
)
from binfeed.models.model import Model
from binfeed.recipes.recipe import ConfigRecipe, VideoRecipe
from binfeed.reports.run import gpu_bounds

_FRAME_SET_AXES = 4  # frames, channels, height, width


@dataclass(frozen=True, eq=False)
class Scoring:
    """How a model's outputs meet a set's labels.

    `like` is one sample's scores, if the model gives scores. `columns` is each sample's true column; where it
    is None, `no_accuracy_reason` says why. `averaging` is for a model that scores each view of a video.
    """

    like: NDArray[Any] | None
    columns: NDArray[np.int64] | None = None
    label_offset: int = 0
    no_accuracy_reason: str | None = None
    averaging: Averaging | None = None


def plan_scoring(
    backend: Backend,
    batch_set: BatchSet,
    feed: Feed,
    model: Model,
    remarks: Remarks,
    *,
    largest_batch: int = 2,
) -> Scoring:
    """Decide from one call, so that a model which cannot be scored is known before the long pass."""
    # Two rows tell a batch axis from others, but an engine may take only one.
    rows = backend.input.shape[0] or (min(2, largest_batch) if isinstance(backend, PipelinedBackend) else 2)
    output = backend.run(timing_inputs(feed, rows)[0])
    scores = score_vectors(output, rows)
    averaging = None
    if (views := _first_video_s_views(output, rows, batch_set, feed)) is not None:
        averaging = plan_averaging(views, batch_set, model, remarks)
        scores = average_views(views[None], 1, averaging.method)
    if scores is None:
        answer = f"{tensor_type(output.dtype, output.shape)} for a batch of {rows:,}"
        reason = f"the model's output ({answer}) is not one vector of scores a sample"
        remarks.warn(f"Only speed is measured, because {reason}.")
        return Scoring(None, no_accuracy_reason=reason)
    like = scores[0]
    if model.untrained or batch_set.labels is None:
        reason = "the model is untrained" if model.untrained else "the set has no labels"
        return Scoring(like, no_accuracy_reason=reason, averaging=averaging)
    offset = plan_offset(like.size, batch_set.labels, batch_set.class_names, remarks)
    return Scoring(like, batch_set.labels + offset, offset, averaging=averaging)


def plan_offset(width: int, labels: NDArray[np.int64], class_names: Sequence[str], remarks: Remarks) -> int:
    """The column of label 0 among `width` outputs."""
    offset = label_offset(width, labels, len(class_names))
    if offset:
        remarks.note(
            "The model has 1,001 outputs for 1,000 classes: the first is taken to be a background class."
        )
    if doubt := class_doubt(class_names, width - offset):
        remarks.warn(doubt)
    return offset


def skipped_note(batch_set: BatchSet) -> list[str]:
    skipped = list(batch_set.skipped)
    count = counted(len(skipped), "sample")
    return [f"The figures leave out {count} that the set skipped: {some_names(skipped)}."] if skipped else []


def with_accuracy(result: Result, scores: NDArray[Any], columns: NDArray[np.int64]) -> Result:
    top1, top5 = accuracy(scores, columns)
    return replace(
        result,
        top1=top1,
        top5=top5,
        mean_class_accuracy=mean_class_accuracy(scores, columns),
        top1_interval=wilson_interval(round(top1 * len(columns)), len(columns)),
        top5_interval=wilson_interval(round(top5 * len(columns)), len(columns)),
    )


def _first_video_s_views(
    output: NDArray[Any], rows: int, batch_set: BatchSet, feed: Feed
) -> NDArray[Any] | None:
    """[views, classes], where the model's output is scores that are yet to be averaged."""
    if isinstance(feed, SingleViews):
        scores = score_vectors(output, rows)
        return None if scores is None else np.resize(scores, (feed.views, scores.shape[1]))
    views = view_scores(output, rows) if is_video_set(batch_set) else None
    # A clip is a whole number of the sample's views. Any other count is boxes or a map.
    if views is None or batch_set.sample_shape[0] % views.shape[1] or output.shape == (rows, views.shape[2]):
        return None
    return np.asarray(views[0])


def plan_averaging(
    views: NDArray[Any], batch_set: BatchSet, model: Model | None, remarks: Remarks
) -> Averaging:
    """The model's config decides, else the set's."""
    recipes = (model.config_recipe if model else None, ConfigRecipe.from_json(batch_set.recipe))
    method = next(
        (
            recipe.average_clips
            for recipe in recipes
            if isinstance(recipe, VideoRecipe) and recipe.average_clips
        ),
        None,
    )
    if len(views) == 1 or method is None:
        return Averaging(len(views), method)
    softmax = method == "prob" and not are_probabilities(views)
    what = "softmax" if softmax else "probabilities" if method == "prob" else "scores"
    remarks.note(
        f"A video's scores are the mean of the {what} of its {len(views):,} views (average_clips={method})."
    )
    if softmax and len(batch_set.sample_shape) == _FRAME_SET_AXES and len(views) == batch_set.sample_shape[0]:
        remarks.warn(
            "The model scores single frames. mmaction2's TSN averages those before its softmax, so for its "
            "figures make the set with --cfg-options model.cls_head.average_clips=score."
        )
    return Averaging(len(views), method)


@dataclass(frozen=True, eq=False)
class Bench:
    backend: Backend
    batch_set: BatchSet
    feed: Feed
    scoring: Scoring
    draft: RunDraft
    remarks: Remarks

    def measure(self, batch_sizes: Sequence[int], time_budget_s: float) -> list[Result]:
        results, saved = [], {}
        for batch_size in batch_sizes:
            began = perf_counter()
            scores = self._scores(batch_size)
            pass_s = None if scores is None else perf_counter() - began
            results.append(replace(self._measure(batch_size, scores, time_budget_s), accuracy_pass_s=pass_s))
            if scores is not None:
                saved[batch_size] = scores
        for warning in (
            *self._diagnosis(saved.get(batch_sizes[0])),
            *disagreements(saved, self.batch_set.sources),
        ):
            self.remarks.warn(warning)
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

    def _measure(self, batch_size: int, scores: NDArray[Any] | None, time_budget_s: float) -> Result:
        speed = measure_speed(self.backend, timing_inputs(self.feed, batch_size), time_budget_s)
        rows_a_sample = self.feed.sample_count // self.batch_set.sample_count
        result = Result(
            batch_size=batch_size,
            samples=self.batch_set.sample_count,
            top1=None,
            top5=None,
            throughput=speed.throughput / rows_a_sample,
            latency_ms=speed.latency_ms,
            gpu=speed.gpu,
        )
        columns = self.scoring.columns
        return result if scores is None or columns is None else with_accuracy(result, scores, columns)

    def _diagnosis(self, scores: NDArray[Any] | None) -> list[str]:
        columns, offset = self.scoring.columns, self.scoring.label_offset
        if scores is None or columns is None:
            return []
        width = scores.shape[1]
        causes = [
            *label_causes(columns - offset, offset, self.batch_set.class_names, width),
            *shift_causes(columns, "Look in the label file for a line too many or too few."),
        ]
        warning = diagnose(predictions(scores), columns, width, causes)
        return [warning] if warning else []

    def _scores(self, batch_size: int) -> NDArray[Any] | None:
        like, columns = self.scoring.like, self.scoring.columns
        if like is None:
            return None
        path = self.draft.outputs_path(batch_size)
        scores = save_scores(self.backend, self.feed, batch_size, path, like, self.scoring.averaging)
        if fault := non_finite_fault(scores, self.batch_set.sources):
            message = f"At batch size {batch_size} the model gave {fault}."
            if columns is not None:
                raise BinfeedError(
                    f"{message} They cannot be scored. Check the weights and the set's normalisation, "
                    "and look for an overflow if the model runs in float16."
                )
            self.remarks.warn(message)
        return scores
