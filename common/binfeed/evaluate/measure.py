"""Measures an open session's accuracy and speed on a batch set, at each batch size."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.session import Arrays, Session
from binfeed.backends.timing import UNSTABLE_SHARE
from binfeed.batches.reader import BatchSet
from binfeed.batches.stream import StreamedSet
from binfeed.core.doubts import Caveat, gathering_caveats
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.publishing import Draft
from binfeed.core.text import byte_size, tensor_type
from binfeed.evaluate.accuracy_pass import OutputPlan, save_outputs
from binfeed.evaluate.compatibility import require_memory
from binfeed.evaluate.copies import digests, distinct, first_copies
from binfeed.evaluate.metrics.task import Scoring
from binfeed.evaluate.outputs import sample_rows, score_vectors
from binfeed.evaluate.run import Result
from binfeed.evaluate.run_folder import outputs_name
from binfeed.evaluate.scoring import RunScorer, main_first
from binfeed.evaluate.steps import Steps, finished, timed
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


@dataclass(frozen=True, eq=False)
class Measured:
    """A timed result for each batch size, their scorer, and each sample's first copy.

    `conflicting_samples` have an earlier one's tensor under another label. `unstored_outputs` are the rest
    of the model's.
    """

    results: list[Result]
    scorer: RunScorer
    first_copy: NDArray[np.int64]
    conflicting_samples: int
    unstored_outputs: list[str]
    caveats: list[Caveat]


def measure(
    session: Session,
    model: Model,
    scoring: Scoring,
    batch_sizes: Sequence[int],
    time_budget_s: float,
    draft: Draft,
) -> Steps[Measured]:
    """Run every sample at each batch size, saving the outputs in `draft`, and time the model.

    Only the first pass over the samples goes in steps.
    """
    batch_set, remarks = scoring.batch_set, scoring.remarks
    feed = feed_for(batch_set, session.input.shape)
    require_memory(feed, max(batch_sizes))
    if isinstance(feed, SingleViews):
        remarks.note(
            f"The model takes single views, so a batch size counts views ({feed.views:,} a video), "
            "and samples/s counts videos."
        )
    # One call shows the outputs before the long pass. Two rows tell a batch axis from others.
    rows = session.input.shape[0] or min(2, max(batch_sizes))
    answer = _first_answer(session, _filled(next(feed.read(rows, limit=rows)).data, rows))
    if session.output_choice and not session.output_choice.has_first:
        scoring = scoring.of_another_output()
    with gathering_caveats() as caveats:
        plans = _plan_outputs(answer, rows, model, feed, scoring)
    unstored = [name for name in answer if all(plan.name != name for plan in plans)]
    scorer = RunScorer({plan.name: plan.example for plan in plans}, scoring)
    require_space(
        draft.path, sum(plan.example.nbytes for plan in plans) * batch_set.sample_count * len(batch_sizes)
    )

    results: list[Result] = []
    tensors: list[bytes] = []
    timing_inputs: list[NDArray[Any]] = []

    def see(batch: NDArray[Any]) -> None:
        if not results:
            tensors.extend(digests(batch))
        most = min(_MOST_INPUTS, _INPUT_BYTES // batch.nbytes) if len(batch) == size else 0
        if len(timing_inputs) < max(1, most):
            timing_inputs.append(_filled(batch, size))

    for size in batch_sizes:
        files = {draft.file(outputs_name(size, index)): plan for index, plan in enumerate(plans)}
        steps = timed(save_outputs(session, feed, size, files, see))
        try:
            outputs, pass_s = finished(steps) if results else (yield from steps)
        except BaseException:
            if isinstance(batch_set, StreamedSet):
                batch_set.stop()
            raise
        views = len(tensors) // batch_set.sample_count
        by_sample = [b"".join(tensors[first : first + views]) for first in range(0, len(tensors), views)]
        first_copy = first_copies(by_sample, batch_set.labels)
        scorer.add(size, outputs)
        speed = session.measure_speed([{session.input.name: batch} for batch in timing_inputs], time_budget_s)
        timing_inputs.clear()
        results.append(
            Result(
                batch_size=size,
                samples=batch_set.sample_count,
                throughput=speed.throughput / views,
                latency_ms=speed.latency_ms,
                gpu=speed.gpu,
                accuracy_pass_s=pass_s,
            )
        )
    _review_timings(results, time_budget_s, remarks)
    remarks.notes.extend(session.notes)  # shown already
    remarks.warnings.extend(session.warnings)
    conflicting = int(distinct(first_copy).sum()) - len(set(by_sample))
    unstored += session.left_out_outputs
    return Measured(results, scorer, first_copy, conflicting, unstored, [*session.caveats, *caveats])


def _plan_outputs(outputs: Arrays, rows: int, model: Model, feed: Feed, scoring: Scoring) -> list[OutputPlan]:
    """Decide how to store the outputs, from those for one batch of `rows`."""
    name, main = next(iter(outputs.items()))
    if (views := _views_of_first_video(main, rows, scoring.batch_set, feed)) is not None:
        averaging = plan_averaging(views, scoring.batch_set, model.recipe, scoring.remarks)
        return [OutputPlan(name, average_views(views[None], 1, averaging.method)[0], averaging)]
    examples = {name: each[0] for name in outputs if (each := sample_rows(outputs[name], rows)) is not None}
    if name not in examples or isinstance(feed, SingleViews):
        raise BinfeedError(
            f"The model gave {tensor_type(main.dtype, main.shape)} for a batch of {rows:,}, which is "
            "neither a row for each sample nor class scores for each view. Export it with the batch as the "
            "first dimension of its output."
        )
    return [OutputPlan(name, examples[name]) for name in main_first(examples, scoring)]


def _first_answer(session: Session, batch: NDArray[Any]) -> Arrays:
    try:
        return session.run({session.input.name: batch})
    except BinfeedError as error:
        with suppress(BinfeedError):
            if len(batch) > 1 and session.input.shape[0] is None:
                session.run({session.input.name: batch[:1]})
                error.args = (
                    f"{error}\nIt does run a batch of 1, so something within it is fixed to that, though its "
                    "input is open. Pass --batch-size 1, or export it with a dynamic batch throughout.",
                )
        raise


def require_space(folder: Path, needed: int, fewer: str = "batch sizes, samples or outputs") -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise BinfeedError(
            f"The model's outputs take {byte_size(needed)}, and the run's disk has {byte_size(free)} free. "
            f"Give -o a folder on another disk, or take fewer {fewer} (--output-name)."
        )


def _filled(batch: NDArray[Any], rows: int) -> NDArray[Any]:
    """Repeat the samples of a set that is smaller than one batch, to fill it."""
    return batch if len(batch) == rows else np.resize(batch, (rows, *batch.shape[1:]))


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
