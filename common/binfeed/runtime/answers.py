"""Turns a session's answers to whole batches into a row of each output for each real sample."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import sample_rows, score_vectors
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.text import tensor_type
from binfeed.runtime.backends.session import Arrays, Session
from binfeed.runtime.models.model import Model
from binfeed.runtime.views import Averaging, Feed, average_views, plan_averaging, regroup, view_scores


@dataclass(frozen=True, eq=False)
class OutputPlan:
    """An output to store. `example` is one sample's, and `averaging` is for the scores of a video's views.

    With `any_length` it keeps the model's own axes, whose lengths may change from batch to batch.
    """

    name: str
    example: NDArray[Any]
    averaging: Averaging | None = None
    any_length: bool = False

    def without_values(self) -> "OutputPlan":
        """Keep only the example's shape and type, since its values hold a whole batch's memory."""
        return replace(self, example=np.broadcast_to(np.zeros((), self.example.dtype), self.example.shape))


class _Answer(NamedTuple):
    """The outputs for a batch of `rows`, of which those after `real_rows` are padding."""

    outputs: Arrays
    rows: int
    real_rows: int


def plan_for_decoder(outputs: Arrays, feed: Feed) -> list[OutputPlan]:
    """Keep every output as the model gives it."""
    if feed.batch_set.is_video:
        raise BinfeedError(
            f"{feed.batch_set.path} holds videos, and boxes are found in pictures. Give those."
        )
    return [OutputPlan(name, each[0, ...], any_length=True) for name, each in outputs.items()]


def plan_outputs(outputs: Arrays, rows: int, model: Model, feed: Feed, remarks: Remarks) -> list[OutputPlan]:
    """Decide how to store the outputs, from those for one batch of `rows`."""
    name, main = next(iter(outputs.items()))
    if (views := _views_of_first_video(main, rows, feed)) is not None:
        averaging = plan_averaging(views, feed.batch_set, model.recipe, remarks)
        return [OutputPlan(name, average_views(views[None], 1, averaging.method)[0], averaging)]
    examples = {name: each[0] for name in outputs if (each := sample_rows(outputs[name], rows)) is not None}
    if name not in examples or feed.splits_views:
        raise BinfeedError(
            f"The model gave {tensor_type(main.dtype, main.shape)} for a batch of {rows:,}, which is "
            "neither a row for each sample nor class scores for each view. Export it with the batch as the "
            "first dimension of its output. For a detector's boxes, pass --decoder boxes."
        )
    return [OutputPlan(name, example) for name, example in examples.items()]


def _views_of_first_video(output: NDArray[Any], rows: int, feed: Feed) -> NDArray[Any] | None:
    """Give [views, classes], where the model's output is scores that are yet to be averaged."""
    if feed.splits_views:
        scores = score_vectors(output, rows)
        return None if scores is None else np.resize(scores, (feed.rows_a_sample, scores.shape[1]))
    batch_set = feed.batch_set
    views = view_scores(output, rows) if batch_set.is_video else None
    # A clip is a whole number of the sample's views. Any other count is boxes or a map.
    if views is None or batch_set.sample_shape[0] % views.shape[1] or output.shape == (rows, views.shape[2]):
        return None
    return np.asarray(views[0])


def named_inputs(session: Session, batch: NDArray[Any], batch_set: BatchSet, samples: range) -> Arrays:
    """Give all the inputs for a batch of these samples, which have been read. Further rows repeat them."""
    if not session.further_inputs:
        return {session.input.name: batch}
    known = [each for row in np.resize(samples, len(batch)).tolist() if (each := batch_set.geometry_at(row))]
    if len(known) < len(batch):
        raise BinfeedError(
            f"{batch_set.path} does not record its pictures' sizes, which --input needs. Make the set again "
            "from the pictures, with preprocess-images and a --recipe."
        )
    further = {each.name: each.values(known, batch.shape) for each in session.further_inputs}
    return {session.input.name: batch, **further}


def sample_outputs(
    session: Session, batches: Iterable[NDArray[Any]], feed: Feed, plans: Sequence[OutputPlan], first: int = 0
) -> Generator[Arrays, None, None]:
    """Run batches of `feed`'s rows from `first` on, and yield the outputs as `plans` store them."""
    with closing(_answers(session, batches, feed.batch_set, first)) as answers:
        if feed.splits_views:
            [plan] = plans
            method, unaveraged = plan.averaging and plan.averaging.method, OutputPlan(plan.name, plan.example)
            views = (_rows_of(answer, unaveraged, any_type=True) for answer in answers)
            for video in regroup(views, feed.rows_a_sample):
                yield {plan.name: average_views(video[None], 1, method)}
        else:  # a loop's variable would hold one answer's memory while the next is made
            yield from map(lambda answer: {plan.name: _rows_of(answer, plan) for plan in plans}, answers)  # noqa: C417


def _answers(
    session: Session, batches: Iterable[NDArray[Any]], batch_set: BatchSet, first: int
) -> Generator[_Answer, None, None]:
    waiting: deque[tuple[int, int]] = deque()  # a backend may take a batch before it answers the last
    done = first

    def padded(data: NDArray[Any]) -> Arrays:
        nonlocal done
        real_rows = len(data)
        done += real_rows
        rows = session.input.shape[0] or real_rows
        waiting.append((rows, real_rows))
        if rows > real_rows:
            data = np.concatenate([data, np.zeros((rows - real_rows, *data.shape[1:]), data.dtype)])
        return named_inputs(session, data, batch_set, range(done - real_rows, done))

    with closing(session.run_each(map(padded, batches))) as answers:
        yield from map(lambda outputs: _Answer(outputs, *waiting.popleft()), answers)  # noqa: C417


def _rows_of(answer: _Answer, plan: OutputPlan, *, any_type: bool = False) -> NDArray[Any]:
    output, example, averaging = answer.outputs.get(plan.name, np.zeros(())), plan.example, plan.averaging
    if plan.any_length:
        return output[: answer.real_rows]
    if averaging is None:
        rows = sample_rows(output, answer.rows)
    elif (views := view_scores(output, answer.rows)) is None or views.shape[1] != averaging.views:
        rows = None
    else:
        rows = average_views(views[: answer.real_rows], answer.real_rows, averaging.method)
    if rows is None or rows.shape[1:] != example.shape or not (any_type or rows.dtype == example.dtype):
        raise BinfeedError(
            f"The model answered a batch of {answer.rows:,} with {tensor_type(output.dtype, output.shape)} "
            f"as {plan.name}, not {tensor_type(example.dtype, (answer.rows, *example.shape))}. Export it so "
            "that only the batch axis varies, or choose another output with --output-name. For a detector's "
            "boxes, pass --decoder boxes."
        )
    return rows[: answer.real_rows]
