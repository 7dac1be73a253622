"""Writes one batch file, the unit of work, with little memory and little of the kernel's page cache."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import (
    GEOMETRY_KEY,
    PARTIAL,
    BatchFile,
    Record,
    SampleExtras,
    Settings,
    Skipped,
    new_checksum,
)
from binfeed.batches.producer import (
    BatchProducer,
    HeavyProducer,
    Producer,
    RowProducer,
    StreamProducer,
    Write,
)
from binfeed.core.errors import BinfeedError, BrokenSampleError, SetExistsError
from binfeed.core.execution.sample_timeout import timeout_paused
from binfeed.core.execution.threads import run_in_threads, stop_if_cancelled
from binfeed.core.files import sync_folder, writing
from binfeed.core.sample import Geometry
from binfeed.recipes.placement import KEPT_SIZES

FROM_SET_BYTES = 1 << 30
"""The size from which `write_behind` frees pages. Most of a smaller set stays for the next command."""

_LAG_BYTES = 128 << 20
_LARGE_FILE_BYTES = 64 << 20
_POLL_S = 0.05
_SYNCS_AT_ONCE = 32  # a journalling file system commits them together
_BUFFER_BYTES = 2 << 20  # still in the core's cache when it is checksummed and written
_INTERMEDIATE_ROWS = 2
_DECODING_BYTES = 64 << 20  # a photo of 12 megapixels, and its resizing

_thread = threading.local()


class FillError(BinfeedError):
    """A planned sample turned out to be broken."""

    def __init__(self, sample: Skipped) -> None:
        super().__init__(sample)
        self.sample = sample


class BatchTask(NamedTuple):
    """One file's share of the plan. If `file` has a checksum, the set is under repair, and it must be met."""

    position: int
    file: BatchFile
    records: Sequence[Record]

    @property
    def name(self) -> str:
        return self.file.name


@dataclass(frozen=True)
class BatchFileWriter:
    """Writes any file of a set, from any thread, process or node. It can be pickled if its producer can.

    With `synced`, a file is on the disk, and out of the cache, before it takes its name.
    """

    folder: Path
    settings: Settings
    producer: Producer
    synced: bool = False

    def __call__(self, task: BatchTask) -> BatchFile:
        """Write the file, which takes its name only when it is whole. Returns it with its checksum."""
        file = task.file
        path = self.folder / file.name
        partial = self.folder / PARTIAL / f"{task.position}-{os.urandom(6).hex()}.part"
        checksum = new_checksum()

        def write(chunk: memoryview) -> None:
            stop_if_cancelled()
            checksum.update(chunk)
            with timeout_paused(), writing(path):
                stream.write(chunk)

        try:
            with writing(path):
                with partial.open("xb") as stream:
                    extras = produce_file(self.settings, self.producer, task, write)
                    if self.synced:
                        stream.flush()
                        os.fsync(stream.fileno())
                        _drop_from_cache(partial)
                if file.checksum and file.checksum != checksum.hexdigest():
                    raise SetExistsError(
                        f"{path} cannot be restored: its sources now give other bytes than the manifest "
                        "records. Pass --overwrite to write the whole set again."
                    )
                stop_if_cancelled()
                partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        return file._replace(checksum=checksum.hexdigest(), extras=extras)


def produce_file(
    settings: Settings, producer: Producer, task: BatchTask, write: Write, buffer: NDArray[Any] | None = None
) -> tuple[SampleExtras, ...]:
    """Pass a file's bytes to `write` in order, padding included, and give its samples' extras.

    A producer that fills rows does so in `buffer`, if there is one.
    """
    records = task.records
    stored_rows = settings.stored_rows(task.file)
    if header := settings.header(task.file):
        write(memoryview(header))
    if isinstance(producer, BatchProducer):
        extras = tuple(producer.stream_batch(records, write))
    elif isinstance(producer, StreamProducer):
        extras = tuple(_stream_row(producer, record, settings.row_bytes, write) for record in records)
    else:
        rows = _buffer(settings) if buffer is None else buffer
        geometries = _fill_rows(producer, records, stored_rows, rows, write)
        return tuple(map(_extras_of, geometries)) if any(geometries) else ()
    _write_zeros((stored_rows - len(records)) * settings.row_bytes, write)
    return extras if any(extras) else ()


@lru_cache(KEPT_SIZES)  # pictures of one size share theirs, since a set holds every sample's until it ends
def _extras_of(geometry: Geometry | None) -> SampleExtras:
    return {GEOMETRY_KEY: geometry}


def _fill_rows(
    producer: RowProducer, records: Sequence[Record], stored_rows: int, buffer: NDArray[Any], write: Write
) -> list[Geometry | None]:
    geometries = []
    for first in range(0, stored_rows, len(buffer)):
        rows = buffer[: stored_rows - first]
        real = records[first : first + len(rows)]
        for position, record in enumerate(real):
            stop_if_cancelled()
            try:
                geometries.append(producer.fill(record, rows[position, ...]))
            except (BrokenSampleError, OSError) as error:
                raise _sample_error(record, error) from error
        rows[len(real) :] = 0
        write(rows.data.cast("B"))
    return geometries


def _buffer(settings: Settings) -> NDArray[Any]:
    """Give this thread's array of rows, which is reused from file to file."""
    kind = (_buffer_rows(settings), *settings.sample_shape), settings.stored_dtype
    if getattr(_thread, "kind", None) != kind:
        _thread.buffer, _thread.kind = np.empty(*kind), kind
    buffer: NDArray[Any] = _thread.buffer
    return buffer


def _stream_row(producer: StreamProducer, record: Record, row_bytes: int, write: Write) -> SampleExtras:
    written = 0

    def count(chunk: memoryview) -> None:
        nonlocal written
        written += chunk.nbytes
        write(chunk)

    try:
        extras = producer.stream(record, count)
    except (BrokenSampleError, OSError) as error:
        raise _sample_error(record, error) from error
    if written != row_bytes:  # every later row would shift
        raise BinfeedError(
            f"{record.source} gave {written:,} bytes, and its shape needs {row_bytes:,}. This is a bug."
        )
    return extras


def _write_zeros(count: int, write: Write) -> None:
    zeros = memoryview(bytes(min(count, _BUFFER_BYTES)))
    for left in range(count, 0, -_BUFFER_BYTES):
        write(zeros[:left])


def _sample_error(record: Record, error: BrokenSampleError | OSError) -> BinfeedError:
    """Name the sample in a producer's error. A bare OSError would be reported as a failure to write."""
    if isinstance(error, BrokenSampleError):
        return FillError(Skipped(record.source, error.kind, error.reason))
    return BinfeedError(
        f"Cannot read {record.source}: {error.strerror or error}. Repeat the command to resume."
    )


def _buffer_rows(settings: Settings) -> int:
    return max(1, min(settings.batch_size, _BUFFER_BYTES // settings.row_bytes))


def worker_bytes(settings: Settings, producer: Producer) -> int:
    """Estimate each worker's memory. It does not grow with the batch size."""
    if isinstance(producer, HeavyProducer):
        return producer.working_bytes
    if isinstance(producer, StreamProducer | BatchProducer):
        return _BUFFER_BYTES
    return (
        _buffer_rows(settings) * settings.row_bytes
        + _INTERMEDIATE_ROWS * settings.row_bytes
        + _DECODING_BYTES
    )


@contextmanager
def write_behind(set_bytes: int, file_bytes: int, growing: Path) -> Iterator[Callable[[Path], None]]:
    """Yield a function that takes each finished file, and starts it on its way to the disk. It never waits.

    That leaves little for `sync_files` to wait for. A large set is then dropped from the page cache: left
    alone, the kernel takes fresh pages for every byte and evicts the dataset to find them. Reusing the same
    pages costs a fraction of that time, above all in a virtual machine. Its large files are dropped as they
    grow, too, in the folder `growing`.
    """
    if not set_bytes or not hasattr(os, "posix_fadvise"):
        yield lambda _path: None
        return
    finished: queue.SimpleQueue[Path] = queue.SimpleQueue()
    ended = threading.Event()
    is_large = set_bytes >= FROM_SET_BYTES

    def serve() -> None:
        being_flushed: deque[Path] = deque()
        while not ended.is_set():
            for unfinished in growing.glob("*") if is_large and file_bytes > _LARGE_FILE_BYTES else ():
                _drop_from_cache(unfinished)
            try:
                path = finished.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            _drop_from_cache(path)
            being_flushed.append(path)
            if is_large and (len(being_flushed) - 1) * file_bytes > _LAG_BYTES:
                _drop_from_cache(being_flushed.popleft())

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield finished.put
    finally:
        ended.set()


def sync_files(folder: Path, names: Sequence[str]) -> None:
    """Wait until these files are on the disk, with their names and the folder's own."""

    def sync(name: str) -> None:
        with writing(folder / name), (folder / name).open("rb", buffering=0) as file:
            os.fsync(file.fileno())

    run_in_threads(sync, names, workers=_SYNCS_AT_ONCE, collect=lambda _: None)
    for each in (folder, *folder.absolute().parents):
        sync_folder(each)


def _drop_from_cache(path: Path) -> None:
    """Start writing the pages that are not on the disk yet, and free those that are. Not on macOS."""
    with suppress(OSError, AttributeError), path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
