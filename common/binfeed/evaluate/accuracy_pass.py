"""Runs a model over every real sample of a set, in memory that does not grow with the set."""

import os
import queue
import shutil
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0
from numpy.typing import NDArray

from binfeed.backends.session import Arrays, Session
from binfeed.core.errors import BinfeedError
from binfeed.core.files import writing
from binfeed.core.progress import progress
from binfeed.core.text import byte_size, tensor_type
from binfeed.evaluate.outputs import score_vectors
from binfeed.evaluate.views import Averaging, Feed, SingleViews, average_views, regroup, view_scores

Item = TypeVar("Item")


class _Answer(NamedTuple):
    """The output for a batch of `rows`, of which those after `real_rows` are padding."""

    output: NDArray[Any]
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


def save_scores(
    session: Session,
    feed: Feed,
    batch_size: int,
    path: Path,
    like: NDArray[Any],
    averaging: Averaging | None = None,
) -> NDArray[Any]:
    """Write each real sample's scores to the .npy file `path`, and return them memory-mapped.

    `like` is one sample's scores, whose type and width all must share. A video set needs `averaging`.
    """
    samples = feed.sample_count // feed.views if isinstance(feed, SingleViews) else feed.sample_count
    _require_space(path, samples * like.nbytes)
    shape = (samples, like.size)
    header = {"descr": dtype_to_descr(like.dtype), "fortran_order": False, "shape": shape}
    with writing(path):
        file = path.open("wb", buffering=0)
        write_array_header_1_0(file, header)
    with (
        file,
        closing(read_ahead(feed.read(batch_size))) as batches,
        closing(_answers(session, (batch.data for batch in batches))) as answers,
        progress(f"Batch size {batch_size}", samples, "samples") as advance,
    ):
        for scores in _real_scores(answers, feed, like, averaging):
            with writing(path):
                unwritten = memoryview(scores.tobytes())
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            advance(len(scores))
        with writing(path):
            os.fsync(file.fileno())
    saved: NDArray[Any] = np.load(path, mmap_mode="r")
    return saved


def _answers(session: Session, batches: Iterator[NDArray[Any]]) -> Generator[_Answer, None, None]:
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
            yield _Answer(next(iter(outputs.values())), *waiting.popleft())


def _real_scores(
    answers: Iterator[_Answer], feed: Feed, like: NDArray[Any], averaging: Averaging | None
) -> Iterator[NDArray[Any]]:
    if averaging and isinstance(feed, SingleViews):
        views = (_scores_of(answer, like.astype(answer.output.dtype), None) for answer in answers)
        return (average_views(video[None], 1, averaging.method) for video in regroup(views, feed.views))
    return (_scores_of(answer, like, averaging) for answer in answers)


def _scores_of(answer: _Answer, like: NDArray[Any], averaging: Averaging | None) -> NDArray[Any]:
    output, rows, real_rows = answer
    if averaging is None:
        scores = score_vectors(output, rows)
    elif (views := view_scores(output, rows)) is None or views.shape[1] != averaging.views:
        scores = None
    else:
        scores = average_views(views[:real_rows], real_rows, averaging.method)
    if scores is None or scores.shape[1] != like.size or scores.dtype != like.dtype:
        raise BinfeedError(
            f"The model answered a batch of {rows:,} with {tensor_type(output.dtype, output.shape)}, not "
            f"{tensor_type(like.dtype, (rows, like.size))}. Export it so that only the batch axis varies."
        )
    return scores[:real_rows]


def _require_space(path: Path, needed: int) -> None:
    free = shutil.disk_usage(path.parent).free
    if needed > free:
        raise BinfeedError(
            f"The model's outputs take {byte_size(needed)} at each batch size, and the run's disk has "
            f"{byte_size(free)} free. Free some space, or give -o a folder on another disk."
        )
