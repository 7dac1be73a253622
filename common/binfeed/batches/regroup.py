"""A finished set as the producer of another's rows."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from binfeed.batches.format import BatchFile, Contents, Record, SampleExtras, new_checksum
from binfeed.batches.manifest import REPAIR, WRONG_CHECKSUM, content_fault
from binfeed.batches.producer import Write
from binfeed.core.errors import BinfeedError, describe_os_error

_CHUNK_BYTES = 1 << 19  # still in the core's cache when it is checksummed and written


class StoredRows:
    """Copies rows out of the set in `folder`. No new file is finished before its sources' checksums hold.

    `samples` has each row's record and facts, in order. It is for threads, not processes.
    """

    def __init__(
        self, folder: Path, contents: Contents, samples: Sequence[tuple[Record, SampleExtras]]
    ) -> None:
        self._folder, self._settings, self._files = folder, contents.settings, contents.files
        self._rows = {record.source: row for row, (record, _) in enumerate(samples)}
        self._facts = [facts for _, facts in samples]
        self._checking = [threading.Lock() for _ in self._files]
        self._sound: set[int] = set()

    def prepare(self, sample_count: int) -> None:
        """A copy needs nothing."""

    def check(self, record: Record) -> None:
        """A stored row is never a broken sample: a damaged file stops the copy instead."""

    def stream_batch(self, records: Sequence[Record], write: Write) -> Sequence[SampleExtras]:
        first = self._rows[records[0].source]
        row, end = first, first + len(records)
        while row < end:
            index, start = divmod(row, self._settings.batch_size)
            file = self._files[index]
            count = min(file.rows - start, end - row)
            if count < file.rows:
                self._check_once(index)
            try:
                self._copy(file, start, count, write)
            except OSError as error:
                path = self._folder / file.name
                raise BinfeedError(f"Cannot read {path}: {describe_os_error(error)}") from error
            row += count
        return self._facts[first:end]

    def _check_once(self, index: int) -> None:
        """For a file that several new ones share, since none of them sees all of it."""
        file = self._files[index]
        with self._checking[index]:
            if index not in self._sound:
                if fault := content_fault(self._folder, self._settings, file):
                    raise self._bad(file, str(fault))
                self._sound.add(index)

    def _copy(self, file: BatchFile, start: int, count: int, write: Write) -> None:
        """A file that is copied whole is checked on the way, padding included."""
        row_bytes = self._settings.row_bytes
        checksum = new_checksum() if count == file.rows else None
        wanted = count * row_bytes
        unread = wanted if checksum is None else self._settings.file_bytes(file)
        buffer = np.empty(min(unread, _CHUNK_BYTES), np.uint8).data
        with (self._folder / file.name).open("rb", buffering=0) as stream:
            stream.seek(start * row_bytes)
            while unread:
                chunk = buffer[: stream.readinto(buffer[:unread])]
                if not chunk:
                    raise self._bad(file, "truncated")
                if checksum is not None:
                    checksum.update(chunk)
                write(chunk[:wanted])
                unread, wanted = unread - len(chunk), max(0, wanted - len(chunk))
        if checksum is not None and checksum.hexdigest() != file.checksum:
            raise self._bad(file, f"damaged: {WRONG_CHECKSUM}")

    def _bad(self, file: BatchFile, fault: str) -> BinfeedError:
        return BinfeedError(f"{self._folder / file.name} is {fault}. {REPAIR}")
