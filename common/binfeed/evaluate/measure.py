"""Measures an open session's accuracy and speed on a batch set, at each batch size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.session import Session
from binfeed.backends.timing import UNSTABLE_SHARE
from binfeed.batches.reader import BatchSet
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.text import counted, some_names, tensor_type
from binfeed.evaluate.accuracy_pass import save_scores
from binfeed.evaluate.compatibility import require_memory
from binfeed.evaluate.metrics.metric import Scorer, Scoring
from binfeed.evaluate.metrics.table import choose_metric
from binfeed.evaluate.outputs import score_vectors
from binfeed.evaluate.run import CLASSIFICATION, Result
from binfeed.evaluate.run_folder import outputs_name
from binfeed.evaluate.views import (
    Feed,
    SingleViews,
    average_views,
    feed_for,
    is_video_set,
    plan_averaging,
    view_scores,
)
from binfeed.models.model import Model

_MOST_INPUTS = 8
_INPUT_BYTES = 128 << 20
_ENQUEUE_SHARE = 0.8  # where trtexec warns too


@dataclass(frozen=True)
class Measured:
    """A result for each batch size, and the metric and scorer that its figures come from."""

    results: list[Result]
    metric: str
    scorer: Scorer


def measure(
    session: Session,
    model: Model,
    batch_set: BatchSet,
    batch_sizes: Sequence[int],
    time_budget_s: float,
    draft: Draft,
    remarks: Remarks,
) -> Measured:
    """Run every sample at each batch size, saving the outputs in `draft`, and time the model."""
    feed = feed_for(batch_set, session.input.shape)
    require_memory(feed, max(batch_sizes))
    if isinstance(feed, SingleViews):
        remarks.note(
            f"The model takes single views, so a batch size counts views ({feed.views:,} a video), "
            "and samples/s counts videos."
        )
    note_skipped(batch_set, remarks)

    # One call shows whether the model can be scored, before the long pass. Two rows tell a batch axis.
    rows = session.input.shape[0] or min(2, session.max_batch_size or 2)
    output = session.main_output(timing_inputs(feed, rows)[0])
    scores, averaging = score_vectors(output, rows), None
    if (views := _views_of_first_video(output, rows, batch_set, feed)) is not None:
        averaging = plan_averaging(views, batch_set, model.recipe, remarks)
        scores = average_views(views[None], 1, averaging.method)
    chosen = (
        None if scores is None else choose_metric(scores[0], Scoring(batch_set, model.untrained, remarks))
    )
    scorer = chosen[1] if chosen else Scorer()
    if chosen is None:
        answer = f"{tensor_type(output.dtype, output.shape)} for a batch of {rows:,}"
        scorer.no_accuracy_reason = f"the model's output ({answer}) is not one vector of scores a sample"
        remarks.warn(f"Only speed is measured, because {scorer.no_accuracy_reason}.")

    results, saved = [], {}
    for size in batch_sizes:
        result = Result(batch_size=size, samples=batch_set.sample_count, throughput=None, latency_ms=None)
        if chosen and scores is not None:
            began = perf_counter()
            saved[size] = save_scores(
                session, feed, size, draft.file(outputs_name(size)), scores[0], averaging
            )
            result = scorer.with_figures(replace(result, accuracy_pass_s=perf_counter() - began), saved[size])
        inputs = [{session.input.name: batch} for batch in timing_inputs(feed, size)]
        speed = session.measure_speed(inputs, time_budget_s)
        throughput = speed.throughput * batch_set.sample_count / feed.sample_count
        results.append(replace(result, throughput=throughput, latency_ms=speed.latency_ms, gpu=speed.gpu))
    if saved:
        scorer.review(saved)
    _review_timings(results, time_budget_s, remarks)
    remarks.warnings.extend(session.warnings)  # shown already
    return Measured(results, chosen[0].name if chosen else CLASSIFICATION, scorer)


def note_skipped(batch_set: BatchSet, remarks: Remarks) -> None:
    if skipped := list(batch_set.skipped):
        count = counted(len(skipped), "sample")
        remarks.note(f"The figures leave out {count} that the set skipped: {some_names(skipped)}.")


def timing_inputs(feed: Feed, batch_size: int) -> list[NDArray[Any]]:
    """Take a few full batches of real samples. A set smaller than one batch is repeated to fill it."""
    shape = (batch_size, *feed.sample_shape)
    fitting = _INPUT_BYTES // (math.prod(shape) * feed.dtype.itemsize)
    count = max(1, min(_MOST_INPUTS, fitting, feed.sample_count // batch_size))
    batches = [batch.data for batch in islice(feed.read(batch_size), count)]
    return [data if len(data) == batch_size else np.resize(data, shape) for data in batches]


def _views_of_first_video(
    output: NDArray[Any], rows: int, batch_set: BatchSet, feed: Feed
) -> NDArray[Any] | None:
    """Give [views, classes], where the model's output is scores that are yet to be averaged."""
    if isinstance(feed, SingleViews):
        scores = score_vectors(output, rows)
        return None if scores is None else np.resize(scores, (feed.views, scores.shape[1]))
    views = view_scores(output, rows) if is_video_set(batch_set) else None
    # A clip is a whole number of the sample's views. Any other count is boxes or a map.
    if views is None or batch_set.sample_shape[0] % views.shape[1] or output.shape == (rows, views.shape[2]):
        return None
    return np.asarray(views[0])


def _review_timings(results: Sequence[Result], time_budget_s: float, remarks: Remarks) -> None:
    unstable = [str(each.batch_size) for each in results if each.latency_ms and each.latency_ms.unstable]
    if unstable and time_budget_s:  # whoever gives no time wants no timing
        remarks.warn(
            f"Timings are unstable at batch size {', '.join(unstable)}: calls differ by more than "
            f"{UNSTABLE_SHARE:.0%}. Stop other work on this machine, or raise --time-budget."
        )
    for bound in gpu_bounds(results):
        remarks.note(bound)


def gpu_bounds(results: Sequence[Result]) -> Iterator[str]:
    """Say where something other than the GPU's arithmetic may set the throughput."""
    sizes: dict[str, list[str]] = {}
    for result in results:
        if result.gpu:
            h2d, compute, d2h, enqueue = result.gpu.medians
            is_slow_to_launch = enqueue > _ENQUEUE_SHARE * compute
            bounds = {
                "copying the input takes at least as long as": h2d >= compute,
                "copying the output takes at least as long as": d2h >= compute,
                f"launching takes over {_ENQUEUE_SHARE:.0%} of the time of": is_slow_to_launch,
            }
            for cause in filter(bounds.get, bounds):
                sizes.setdefault(cause, []).append(str(result.batch_size))
    for cause, listed in sizes.items():
        yield f"At batch size {', '.join(listed)}, {cause} computing, and may be what limits the throughput."
