"""Runs a model over every real sample of a set, in memory that does not grow with the set."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0
from numpy.typing import NDArray

from binfeed.backends.session import Arrays, Session
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import progress
from binfeed.core.text import tensor_type
from binfeed.evaluate.outputs import sample_rows
from binfeed.evaluate.steps import Steps
from binfeed.evaluate.views import Averaging, Feed, SingleViews, average_views, regroup, view_scores

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class OutputPlan:
    """An output to store. `example` is one sample's, and `averaging` is for the scores of a video's views."""

    name: str
    example: NDArray[Any]
    averaging: Averaging | None = None


class _Answer(NamedTuple):
    """The outputs for a batch of `rows`, of which those after `real_rows` are padding."""

    outputs: Arrays
    rows: int
    real_rows: int


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield the same items, each fetched on another thread while the one before it is in use."""
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    fetched: queue.SimpleQueue[tuple[Item] | BaseException] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            while wanted.get():
                fetched.put((next(items),))
        except BaseException as error:
            fetched.put(error)

    # A daemon, so that Ctrl-C does not wait for a read from a dead network mount.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        wanted.put(True)
        while not isinstance(outcome := fetched.get(), StopIteration):
            if isinstance(outcome, BaseException):
                raise outcome
            wanted.put(True)
            yield outcome[0]
    finally:
        wanted.put(False)


def save_outputs(
    session: Session,
    feed: Feed,
    batch_size: int,
    files: Mapping[Path, OutputPlan],
    see: Callable[[NDArray[Any]], object],
) -> Steps[list[NDArray[Any]]]:
    """Write each real sample's outputs to the .npy `files`, and return them memory-mapped.

    `see` is shown each batch of inputs, on the thread that reads them.
    """
    samples = feed.sample_count // feed.views if isinstance(feed, SingleViews) else feed.sample_count
    plans = list(files.values())

    def inputs() -> Iterator[NDArray[Any]]:
        for batch in feed.read(batch_size):
            see(batch.data)
            yield batch.data

    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(NpyWriter(path, plan.example, samples)))
            for path, plan in files.items()
        ]
        batches = stack.enter_context(closing(read_ahead(inputs())))
        answers = stack.enter_context(closing(_answers(session, batches)))
        advance = stack.enter_context(progress(f"Batch size {batch_size}", samples, "samples"))
        for outputs in _real_outputs(answers, feed, plans):
            for writer, rows in zip(writers, outputs, strict=True):
                writer.write(rows)
            advance(len(outputs[0]))
            yield len(outputs[0])
        return [writer.finish() for writer in writers]


class NpyWriter:
    """Writes a .npy file some rows at a time, unbuffered, so that a full disk fails `write`."""

    def __init__(self, path: Path, example: NDArray[Any], rows: int) -> None:
        self._path = path
        header = {
            "descr": dtype_to_descr(example.dtype),
            "fortran_order": False,
            "shape": (rows, *example.shape),
        }
        with writing(path):
            self._file = path.open("wb", buffering=0)
            write_array_header_1_0(self._file, header)

    def write(self, rows: NDArray[Any]) -> None:
        unwritten = memoryview(rows.tobytes())
        with writing(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def finish(self) -> NDArray[Any]:
        with writing(self._path):
            os.fsync(self._file.fileno())
        saved: NDArray[Any] = np.load(self._path, mmap_mode="r")
        return saved

    def close(self) -> None:
        self._file.close()


def _answers(session: Session, batches: Iterable[NDArray[Any]]) -> Generator[_Answer, None, None]:
    waiting: deque[tuple[int, int]] = deque()  # a backend may take a batch before it answers the last

    def padded(data: NDArray[Any]) -> Arrays:
        real_rows = len(data)
        rows = session.input.shape[0] or real_rows
        waiting.append((rows, real_rows))
        if rows > real_rows:
            data = np.concatenate([data, np.zeros((rows - real_rows, *data.shape[1:]), data.dtype)])
        return {session.input.name: data}

    with closing(session.run_each(map(padded, batches))) as answers:
        for outputs in answers:
            yield _Answer(outputs, *waiting.popleft())


def _real_outputs(
    answers: Iterator[_Answer], feed: Feed, plans: Sequence[OutputPlan]
) -> Iterator[list[NDArray[Any]]]:
    if isinstance(feed, SingleViews):
        [plan] = plans
        method = plan.averaging and plan.averaging.method
        views = (_rows_of(answer, OutputPlan(plan.name, plan.example), any_type=True) for answer in answers)
        return ([average_views(video[None], 1, method)] for video in regroup(views, feed.views))
    return ([_rows_of(answer, plan) for plan in plans] for answer in answers)


def _rows_of(answer: _Answer, plan: OutputPlan, *, any_type: bool = False) -> NDArray[Any]:
    output, example, averaging = answer.outputs.get(plan.name, np.zeros(())), plan.example, plan.averaging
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
            "that only the batch axis varies, or choose another output with --output-name."
        )
    return rows[: answer.real_rows]
