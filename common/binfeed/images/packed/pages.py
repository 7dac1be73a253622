"""Reads single values from a parquet column of bytes, without holding the pages around them.

pyarrow holds about three copies of a page, and by default it writes 1,024 pictures into one.
"""

import os
import threading
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate
from typing import IO, Any, NamedTuple

from binfeed.core.errors import first_line
from binfeed.core.progress import warn

CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD"}
ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _RLE, _BY_DICTIONARY = 0, 3, (2, 8)
_BLOCK, _MOST_PACKED_BLOCK = 1 << 16, 76_500  # snappy's compressor begins afresh with each block
_LEAST_PACKED_SHARE = 0.9  # a page that shrank more has too many snappy elements to step through
_TOO_MANY_LOADS, _LARGE_BYTES = 10, 4 << 20

_thread = threading.local()


class Chunk(NamedTuple):
    """One row group's part of a column. A row with a value has the definition level `level`."""

    start: int
    rows: int
    codec: str
    level: int


class Shared:
    """Something large that threads share. It lives while it is the last that one of them has used."""

    def __init__(self) -> None:
        self._value: Callable[[], Any] = lambda: None
        self._fault: str | None = None
        self._loads = 0
        self._lock = threading.Lock()

    def get(self, load: Callable[[], Any], size: int) -> Any:
        """Raises ValueError if `load` fails, and from then on without trying again."""
        from pyarrow import ArrowException

        with self._lock:
            if (value := self._value()) is None and self._fault is None:
                _thread.last, self._loads = None, self._loads + 1
                if self._loads == _TOO_MANY_LOADS and size > _LARGE_BYTES:
                    warn(
                        "Parquet's pages are decompressed again and again, which is slow. If --labels "
                        "gives the order, sort that list as the rows are stored."
                    )
                try:
                    self._value = weakref.ref(value := load())
                except MemoryError:
                    raise
                except (ArrowException, OSError) as error:
                    self._fault = first_line(error)
            if self._fault is not None:
                raise ValueError(self._fault)
            _thread.last = value
            return value


class ChunkReader:
    """Finds rows by their pages' headers. Several threads may read at once, and damage raises ValueError."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._firsts: list[int] = []
        self._pages: list[_Page] = []
        self._dictionary: _Page | None = None
        self._lock = threading.Lock()

    def value(self, descriptor: int, row: int) -> bytes:
        """Give a row's value, which is empty for a null."""
        try:
            with self._lock:
                if not self._pages:
                    self._read_headers(descriptor)
                index = bisect_right(self._firsts, row) - 1
                page = self._pages[index]
                if (number := page.numbers(descriptor)[row - self._firsts[index]]) < 0:
                    return b""
                if page.encoding != _PLAIN:
                    if self._dictionary is None or page.encoding not in _BY_DICTIONARY:
                        raise ValueError("a page has an unknown encoding")
                    page = self._dictionary
                offset, size = page.find(descriptor, number)
            return page.content.read(descriptor, offset, size)
        except (LookupError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError("a page does not hold what its header says") from error

    def _read_headers(self, descriptor: int) -> None:
        firsts, pages = [0], []
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(self._chunk.start)
            while firsts[-1] < self._chunk.rows:
                header = _thrift_struct(file)
                page = _Page(self._chunk, header, file.tell())
                if header[1] == _DICTIONARY:
                    self._dictionary = page
                else:
                    pages.append(page)
                    firsts.append(firsts[-1] + page.count)
                file.seek(header[3], os.SEEK_CUR)
        if firsts[-1] != self._chunk.rows:
            raise ValueError("the pages have more rows than their row group")
        self._firsts, self._pages = firsts, pages


class _Page:
    """A page whose `header` ends at `start`. The header's keys are the field numbers of parquet.thrift."""

    def __init__(self, chunk: Chunk, header: dict[int, Any], start: int) -> None:
        self._kind, size, self._packed = header[1], header[2], header[3]
        own = header[{_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}[self._kind]]
        self.count, self.encoding = own[1], own[4 if self._kind == _DATA_V2 else 2]
        self._start, self._level, self._crc = start, chunk.level, header.get(4)
        # Version 2 keeps its levels in front of the compressed part.
        skip, is_packed = (own[5], own.get(7, True)) if self._kind == _DATA_V2 else (0, True)
        has_old_levels = self._kind == _DATA and chunk.level and own[3] != _RLE
        if min(self.count, skip, size - skip, self._packed - skip) < 0 or size >> 31 or has_old_levels:
            raise ValueError("a page's header cannot be read")
        codec = chunk.codec if is_packed else "UNCOMPRESSED"
        self.content = _Content(start + skip, self._packed - skip, size - skip, codec)
        self._numbers: array[int] | None = None
        self._offsets = array("q", [0])
        self._is_sound: bool | None = None if self._crc is not None else True

    def numbers(self, descriptor: int) -> "array[int]":
        """Give each row's number among the page's values, or the dictionary's. A null has -1."""
        if self._numbers is None:
            self._require_checksum(descriptor)
            levels, offset = os.pread(descriptor, self.content.start - self._start, self._start), 0
            if self._level and self._kind == _DATA:
                offset = 4 + int.from_bytes(self.content.read(descriptor, 0, 4), "little")
                levels = self.content.read(descriptor, 4, offset - 4)
            present = [True] * self.count
            if self._level:
                present = [one == self._level for one in _runs(levels, self._level.bit_length(), self.count)]
            values: Any = range(sum(present))
            if values and self.encoding != _PLAIN:
                indices = self.content.read(descriptor, offset, self.content.size - offset)
                values = list(_runs(indices[1:], indices[0], len(values)))
            self._offsets[0] = offset
            pairs = zip(present, accumulate(present), strict=True)
            self._numbers = array("i", [values[seen - 1] if is_there else -1 for is_there, seen in pairs])
        return self._numbers

    def find(self, descriptor: int, number: int) -> tuple[int, int]:
        """Give the offset and size of a plain value. Each follows its length, which leads to the next."""
        self._require_checksum(descriptor)
        offsets = self._offsets
        if number >= self.count:
            raise IndexError(number)
        while len(offsets) < number + 2:
            size = int.from_bytes(self.content.read(descriptor, offsets[-1], 4), "little")
            offsets.append(offsets[-1] + 4 + size)
        return offsets[number] + 4, offsets[number + 1] - offsets[number] - 4

    def _require_checksum(self, descriptor: int) -> None:
        if self._is_sound is None:
            crc, end = 0, self._start + self._packed
            for offset in range(self._start, end, _BLOCK):
                crc = zlib.crc32(os.pread(descriptor, min(_BLOCK, end - offset), offset), crc)
            self._is_sound = crc == (self._crc or 0) % (1 << 32)
        if not self._is_sound:
            raise ValueError("a page's checksum is wrong")


@dataclass
class _Content:
    """The `packed` bytes from `start` in the file, which decompress to `size`."""

    start: int
    packed: int
    size: int
    codec: str

    def __post_init__(self) -> None:
        self._whole = Shared()
        self._blocks = array("q")  # where they begin in the file
        self._lock = threading.Lock()

    def read(self, descriptor: int, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise IndexError(offset + size)
        if self.codec == "UNCOMPRESSED" or not size:
            return os.pread(descriptor, size, self.start + offset)
        if self.codec == "SNAPPY" and self.packed > _LEAST_PACKED_SHARE * self.size:
            with suppress(OSError, IndexError):  # a compressor may refer to earlier blocks
                return self._from_blocks(descriptor, offset, size)
        return bytes(
            self._whole.get(lambda: self._decompressed(descriptor), self.size)[offset : offset + size]
        )

    def _decompressed(self, descriptor: int) -> Any:
        import pyarrow

        if self.codec == "SNAPPY":
            return _snappy(os.pread(descriptor, self.packed, self.start), self.size)
        with open(descriptor, "rb", closefd=False) as file:
            packed = pyarrow.PythonFile(file).get_stream(self.start, self.packed)
            return pyarrow.CompressedInputStream(packed, self.codec).read_buffer(self.size)

    def _from_blocks(self, descriptor: int, offset: int, size: int) -> bytes:
        first, stop, blocks = offset // _BLOCK, (offset + size - 1) // _BLOCK + 1, self._blocks
        with self._lock:
            if not blocks:
                blocks.append(self.start + len(_to_varint(self.size)))
            while len(blocks) <= stop:
                wanted = min(_BLOCK, self.size - _BLOCK * (len(blocks) - 1))
                data = os.pread(descriptor, _MOST_PACKED_BLOCK, blocks[-1])
                blocks.append(blocks[-1] + _snappy_length(data, wanted))
        total = min(stop * _BLOCK, self.size) - first * _BLOCK
        data = _to_varint(total) + os.pread(descriptor, blocks[stop] - blocks[first], blocks[first])
        return bytes(memoryview(_snappy(data, total))[offset % _BLOCK :][:size])


def _snappy(data: bytes, size: int) -> Any:
    import pyarrow

    return pyarrow.decompress(data, size, "snappy")


def _snappy_length(data: bytes, size: int) -> int:
    """Count the bytes of the snappy elements that give `size`. Raises IndexError if none ends there."""
    at = 0
    while size > 0:
        kind, length = data[at] & 3, (data[at] >> 2) + 1
        if kind == 1:  # a short copy
            at, length = at + 2, (length - 1) % 8 + 4
        elif kind:  # a copy with an offset of 2 or 4 bytes
            at += 2 * kind - 1
        else:  # a literal
            extra = max(length - 60, 0)
            length = int.from_bytes(data[at + 1 : at + 1 + extra], "little") + 1 if extra else length
            at += 1 + extra + length
        size -= length
    if size:
        raise IndexError(at)
    return at


def _runs(data: bytes, width: int, count: int) -> Iterator[int]:
    """Decode `count` numbers of `width` bits from parquet's mix of repeated and bit-packed runs."""
    stream = BytesIO(data)
    while count:
        length, is_packed = divmod(_varint(stream), 2)
        taken = min(count, 8 * length if is_packed else length)
        if not is_packed:
            yield from [int.from_bytes(stream.read((width + 7) // 8), "little")] * taken
        for first in range(0, taken * is_packed, 8):
            bits = int.from_bytes(stream.read(width), "little")
            yield from (bits >> width * place & (1 << width) - 1 for place in range(min(8, taken - first)))
        count -= taken


def _thrift_struct(file: IO[bytes]) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol. Its strings, which are statistics, are passed over."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _varint(file) >> 1
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = (zigzag := _varint(file)) >> 1 ^ -(zigzag & 1)
        elif kind == 8:
            file.seek(_varint(file), os.SEEK_CUR)
        elif kind == 12:
            fields[number] = _thrift_struct(file)
        else:
            raise ValueError("a page's header cannot be read")
    return fields


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            return value
    raise OverflowError(value)


def _to_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _to_varint(value >> 7)
