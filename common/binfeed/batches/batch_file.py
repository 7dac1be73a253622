"""The unit of work: one batch file, a pure function of the plan and its index."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import PARTIAL, BatchFile, Record, Settings, Skipped, new_checksum
from binfeed.batches.plan import Plan
from binfeed.batches.producer import Producer
from binfeed.errors import BinfeedError, BrokenSampleError
from binfeed.execution import stop_if_cancelled
from binfeed.files import writing

_BUFFER_BYTES = 2 << 20  # still in the core's cache when it is checksummed and written
_ALL_BUFFERS_BYTES = 1 << 30


class FillError(BinfeedError):
    """A planned sample turned out to be broken."""

    def __init__(self, sample: Skipped) -> None:
        super().__init__(sample)
        self.sample = sample


def buffer_rows(settings: Settings) -> int:
    return max(1, min(settings.batch_size, _BUFFER_BYTES // settings.row_bytes))


def affordable_workers(settings: Settings, workers: int) -> int:
    """As many of `workers` as the memory budget has buffers for."""
    return min(workers, max(1, _ALL_BUFFERS_BYTES // (buffer_rows(settings) * settings.row_bytes)))


class BatchFileWriter:
    """Writes any file of a plan, from any thread."""

    def __init__(self, folder: Path, plan: Plan, producer: Producer) -> None:
        self._folder = folder
        self._plan = plan
        self._settings = plan.contents.settings
        self._producer = producer
        self._thread = threading.local()

    def write(self, index: int, expected_checksum: str | None = None) -> BatchFile:
        """The file takes its name only when it is whole, and has the expected checksum if one is given."""
        file = self._plan.contents.files[index]
        path = self._folder / file.name
        partial = self._folder / PARTIAL / f"{index}-{os.urandom(6).hex()}.part"
        checksum = new_checksum()
        try:
            with writing(path):
                with partial.open("xb") as stream:
                    for chunk in self._chunks(index):
                        checksum.update(chunk)
                        stream.write(chunk)
                if expected_checksum not in (None, checksum.hexdigest()):
                    raise BinfeedError(
                        f"{path} cannot be restored: its sources now give other bytes than the manifest "
                        "records. Pass --overwrite to write the whole set again."
                    )
                stop_if_cancelled()
                partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        return file._replace(checksum=checksum.hexdigest())

    def _chunks(self, index: int) -> Iterator[memoryview]:
        """The file's bytes, a buffer at a time. Each chunk is overwritten by the next."""
        buffer = self._buffer()
        records = self._plan.records_of(index)
        stored_rows = self._settings.stored_rows(self._plan.contents.files[index])
        for first in range(0, stored_rows, len(buffer)):
            rows = buffer[: stored_rows - first]
            real = records[first : first + len(rows)]
            for position, record in enumerate(real):
                stop_if_cancelled()
                self._fill(record, rows[position, ...])
            rows[len(real) :] = 0
            stop_if_cancelled()
            yield rows.data.cast("B")

    def _buffer(self) -> NDArray[Any]:
        if not hasattr(self._thread, "buffer"):
            shape = (buffer_rows(self._settings), *self._settings.sample_shape)
            self._thread.buffer = np.empty(shape, self._settings.stored_dtype)
        buffer: NDArray[Any] = self._thread.buffer
        return buffer

    def _fill(self, record: Record, row: NDArray[Any]) -> None:
        try:
            self._producer.fill(record, row)
        except BrokenSampleError as error:
            raise FillError(Skipped(record.source, error.kind, error.reason)) from error
        except OSError as error:  # or it would be reported as a failure to write
            raise BinfeedError(
                f"Cannot read {record.source}: {error.strerror or error}. Repeat the command to resume."
            ) from error
