"""A batch set that is never stored: workers make its files in memory, just ahead of whoever reads them."""

import ctypes
import mmap
import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.batch_file import BatchTask, FillError, produce_file, worker_bytes
from binfeed.batches.format import GEOMETRY_KEY, BatchFile, Contents, Settings, new_checksum
from binfeed.batches.manifest import Manifest, geometries_of, manifest_of
from binfeed.batches.plan import Plan, fingerprint_of
from binfeed.batches.producer import Producer
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError, UnusableSamplesError, UsageError
from binfeed.core.execution.pools import for_many_cores
from binfeed.core.execution.processes import START_METHOD, thread_local_objects
from binfeed.core.execution.resources import usable_cores, workers_that_fit
from binfeed.core.execution.threads import UnitRunner, run_in_threads, stop_if_cancelled
from binfeed.core.sample import Geometry

FINGERPRINT = "fingerprint"
"""The key in a streamed set's `origin` that is not one of its source's options."""

_SPARE_SLOTS = 2
_POLL_S = 0.005
_ABANDONED = -1

Rows = NDArray[Any]


class StreamedSet(BatchSet):
    """The set that writing `plan` would give. `path` is its dataset, and `origin` is how that was read.

    Each reading decodes the samples again, but for the files of the first one with a `limit`, which are kept.
    The identity and the `samples` are known once they have all been read.
    """

    is_stored = False

    def __init__(
        self, path: Path, plan: Plan, producer: Producer, run: UnitRunner, origin: dict[str, Any]
    ) -> None:
        if run is not run_in_threads and START_METHOD != "fork":
            raise UsageError("For this dataset --stream needs Linux. Leave it out, and a set is written.")
        super().__init__(path, Manifest(plan.contents, "", ""))
        self.origin = origin | {FINGERPRINT: fingerprint_of(plan.records)}
        self._plan, self._producer, self._run = plan, producer, run
        self._listed = [(record.source, record.label) for record in plan.records]
        self._produced: dict[int, BatchFile] = {}
        self._kept: list[Rows] = []
        producer.prepare(self.sample_count)
        self._thread_locals = () if run is run_in_threads else thread_local_objects()  # another thread forks

    @property
    def identity(self) -> str:
        if not self._manifest.identity:
            self._manifest = manifest_of(self._as_produced(), self._plan.records)
        return self._manifest.identity

    def geometry_at(self, row: int) -> Geometry | None:
        index, place = divmod(row, self.batch_size)
        extras = self._produced[index].extras
        return extras[place].get(GEOMETRY_KEY) if extras else None

    def _geometries(self) -> list[Geometry | None]:
        return geometries_of(self._as_produced())

    def _as_produced(self) -> Contents:
        return replace(self.contents, files=tuple(self._produced[index] for index in range(len(self))))

    def fingerprint(self, sources: Iterable[str]) -> str:
        """Hash these samples' labels, sizes and times, to tell without decoding whether one has changed."""
        records = {record.source: record for record in self._plan.records}
        return fingerprint_of([records[source] for source in sources if source in records])

    def reordered(self, rows: Sequence[int]) -> "StreamedSet":
        """Give the stream of these rows: all of them, or as many as fill some files."""
        plan = self._plan
        contents = replace(plan.contents, files=plan.contents.files[: -(-len(rows) // self.batch_size)])
        plan = replace(plan, contents=contents, records=[plan.records[row] for row in rows])
        return StreamedSet(self.path, plan, self._producer, self._run, self.origin)

    def first(self, count: int) -> "StreamedSet":
        """Give the first files, which have been read, as a set of their own."""
        part = self.reordered(range(count))
        part._produced, part._kept = self._produced, self._kept
        return part

    def _rows_of(self, index: int) -> Rows:
        [rows] = map(np.copy, self._produce(range(index, index + 1)))
        return rows

    def _regrouped(self, size: int, limit: int | None) -> Iterator[Rows]:
        rows = range(self.sample_count)[:limit]
        if limit is not None and not self._kept:
            self._kept = list(map(np.copy, self._produce(range(-(-len(rows) // self.batch_size)))))
        yield from self.portion(size, rows)

    def portion(self, size: int, wanted: range) -> Iterator[Rows]:
        """Yield the tensors of some rows that begin a file, `size` at a time. No later file is decoded."""
        total = len(wanted)
        files = self._files_in(range(wanted.start // self.batch_size, -(-wanted.stop // self.batch_size)))
        rows = np.empty(0)
        for first in range(0, total, size):
            data, filled = self._empty(min(size, total - first)), 0
            while filled < len(data):
                rows = rows if len(rows) else next(files)
                taken, rows = rows[: len(data) - filled], rows[len(data) - filled :]
                data[filled : filled + len(taken)] = taken
                filled += len(taken)
            yield data

    def _files_in(self, indices: range) -> Iterator[Rows]:
        kept = self._kept[indices.start : indices.stop]
        produced = self._produce(indices[len(kept) :])
        # Workers are forked while the reader waits, since a fork can hang a model that is running.
        yield from chain(kept, list(islice(produced, 1)), produced)

    def _produce(self, indices: range) -> Generator[Rows, None, None]:
        """Yield the real rows of these files, in order. Each array is overwritten after the next is taken."""
        if not indices:
            return
        settings = self._settings
        each_bytes = worker_bytes(settings, self._producer) + settings.batch_size * settings.row_bytes
        workers = workers_that_fit(min(len(indices), usable_cores()), each_bytes)
        ring = _Ring(settings, self._producer, min(len(indices), workers + _SPARE_SLOTS))
        tasks = [
            BatchTask(place, self._files[index], self._plan.records_of(index))
            for place, index in enumerate(indices)
        ]
        outcomes: queue.SimpleQueue[tuple[int, BatchFile] | BaseException] = queue.SimpleQueue()

        def serve() -> None:
            try:
                for_many_cores(self._run, workers)(ring.fill, tasks, workers=workers, collect=outcomes.put)
            except BaseException as error:
                outcomes.put(error)

        threading.Thread(target=serve, daemon=True).start()
        ready: dict[int, BatchFile] = {}
        try:
            for place, index in enumerate(indices):
                while place not in ready:
                    if isinstance(outcome := outcomes.get(), BaseException):
                        raise outcome
                    ready[outcome[0]] = outcome[1]
                file = ready.pop(place)
                if self._produced.setdefault(index, file).checksum != file.checksum:
                    raise BinfeedError(
                        f"{self._plan.records_of(index)[0].source}, or a sample just after it, gave other "
                        "bytes when it was read again. Leave --stream out, so that it is decoded once."
                    )
                yield ring.rows(place)[: file.rows]
                ring.read_count.value = place + 1
        except FillError as error:
            raise UnusableSamplesError(
                f"{error.sample.source} cannot be read: {error.sample.reason}. verify-dataset checks every "
                "sample. Fix them, or preprocess with --on-error skip and give that set, without --stream."
            ) from error
        finally:
            ring.read_count.value = _ABANDONED


class _AbandonedError(Exception):
    """Ends a worker whose files nobody will read."""


class _Ring:
    """Memory for a few files, which threads and forked processes share with the reader."""

    def __init__(self, settings: Settings, producer: Producer, slots: int) -> None:
        self._settings, self._producer = settings, producer
        shape = (slots, settings.batch_size, *settings.sample_shape)
        memory = mmap.mmap(-1, slots * settings.batch_size * settings.row_bytes)
        self._slots = np.frombuffer(memory, settings.stored_dtype).reshape(shape)
        self.read_count = ctypes.c_int64.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int64)))

    def rows(self, place: int) -> Rows:
        return np.asarray(self._slots[place % len(self._slots)])

    def fill(self, task: BatchTask) -> tuple[int, BatchFile]:
        """Make a file in its slot, once the one before it there has been read."""
        while (ahead := task.position - len(self._slots) + 1 - self._read_so_far()) > 0:
            time.sleep(ahead * _POLL_S)
        rows, checksum = self.rows(task.position), new_checksum()
        unfilled = rows.reshape(-1).view(np.uint8)

        def write(chunk: memoryview) -> None:
            nonlocal unfilled
            self._read_so_far()
            checksum.update(chunk)
            unfilled[: chunk.nbytes] = np.frombuffer(chunk, np.uint8)  # free, if it was filled in place
            unfilled = unfilled[chunk.nbytes :]

        extras = produce_file(self._settings, self._producer, task, write, rows)
        return task.position, task.file._replace(checksum=checksum.hexdigest(), extras=extras)

    def _read_so_far(self) -> int:
        stop_if_cancelled()
        if (files := self.read_count.value) == _ABANDONED:
            raise _AbandonedError
        return files
