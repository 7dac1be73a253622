"""Parquet files as a source, with the columns and class names that the Hugging Face Hub gives them."""

import json
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError, BrokenSampleError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.names import decode_text
from binfeed.core.progress import warn
from binfeed.core.text import printable, some_names
from binfeed.data.images.file import opened
from binfeed.data.images.packed.room import ENTRY_BYTES, Room, require_room, room_for
from binfeed.data.images.packed.shards import Contents, PackedImages, Shard, Shards, is_named
from binfeed.data.labels.columns import entries_of, may_matter
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.table import Table, cell_text
from binfeed.data.labels.tree import PARQUET_SUFFIXES, FileTree, holds_no_images

_PICTURES_AT_ONCE, _CELLS_AT_ONCE, _LAST_ROWS = 16, 4096, 64
_BATCH_COPIES = 4  # pyarrow's growing buffer, the batch before it, and Python's objects
_NUMBER_BYTES = 32  # as a Python object
_WAITING_BYTES = 64 << 20
# Many ordinary lists of tags may seem too large. As a cell, this is a fault only if it is taken as a label.
_UNREAD_LIST = '["a list"]'

_thread = threading.local()


@contextmanager
def _parquet_file(root: Path, file: Record) -> Iterator[Any]:
    """Open a file to be read a page at a time. Raises BrokenSampleError, for the block's errors too."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own keeps freed pages for each thread
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with opened(root, file):
        try:
            path = os.path.abspath(root / file.source)  # a relative one could pass for a URL
            with ParquetFile(
                path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
            ) as parquet:
                yield parquet
        except MemoryError:
            raise
        except (ArrowException, OSError, UnicodeError) as error:
            cause = f"cut short, damaged or no parquet file ({first_line(error)})"
            raise BrokenSampleError("damaged", cause) from error


def _column_values(
    parquet: Any, file: Record, group: int, leaves: Sequence[int], most_rows: int
) -> Iterator[Any]:
    """Yield a row group's values of one column, which has these `leaves`, in bounded memory.

    Any value may be as large as its whole chunk, since every row can name the same entry of a dictionary.
    Reading pictures takes about three times those of the row group, or of its first 1,024 rows.
    """
    stored, row_bytes = parquet.metadata.row_group(group), 1
    for chunk in map(stored.column, leaves):
        value_bytes = chunk.total_uncompressed_size if "BYTE_ARRAY" in chunk.physical_type else _NUMBER_BYTES
        row_bytes += value_bytes * max(1, chunk.num_values - stored.num_rows + 1)  # of a list
        what, size = f"column {chunk.path_in_schema}", max(row_bytes, chunk.total_uncompressed_size)
        require_room(what, size, file.size, "Write it again with smaller row groups")
    rows = max(1, min(most_rows, room_for(file.size) // (_BATCH_COPIES * row_bytes)))
    for batch in parquet.reader.iter_batches(rows, [group], leaves, use_threads=False):
        yield from batch.column(0).to_pylist()


def _only_value(value: Any) -> Any:
    """Take the one value out of the structs and lists around it."""
    while isinstance(value, dict | list):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return value


class _RowGroup:
    """One pass over a row group's pictures, which threads share, since parquet cannot be read by the row.

    Rows wait to be taken, up to a size that doubles whenever the pass begins again, to `most_bytes`.
    """

    def __init__(self, begin: Callable[[], Iterator[bytes]], rows: int, most_bytes: int) -> None:
        self._begin, self._rows, self._most_bytes = begin, rows, most_bytes
        self._pictures = begin()
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = self._next_row = 0
        self._room = _WAITING_BYTES
        self._fault = "damaged", "its row group ends early"
        self._lock = threading.Lock()

    def take(self, row: int) -> bytes:
        with self._lock:
            if row < self._next_row and row not in self._waiting:
                self._room = min(2 * self._room, self._most_bytes)
                self._pictures, self._waiting = self._begin(), {}
                self._waiting_bytes = self._next_row = 0
            # Reading the last rows ahead frees this group's pages before the next group's are read.
            last = self._rows - 1 if self._rows - row <= _LAST_ROWS else row
            self._read_to(last, keeping=row)
            if row not in self._waiting:
                raise BrokenSampleError(*self._fault)
            return self._pop(row)

    def _read_to(self, last: int, keeping: int) -> None:
        try:
            for picture in islice(self._pictures, max(0, last + 1 - self._next_row)):
                while self._next_row <= keeping and self._waiting_bytes > self._room:
                    self._pop(next(iter(self._waiting)))
                self._waiting[self._next_row] = picture
                self._waiting_bytes += len(picture)
                self._next_row += 1
                if self._next_row > keeping and self._waiting_bytes > self._most_bytes:
                    break
            if self._next_row == self._rows:
                self._pictures = iter(())
        except BrokenSampleError as error:
            self._fault = error.kind, error.reason

    def _pop(self, row: int) -> bytes:
        self._waiting_bytes -= len(picture := self._waiting.pop(row))
        return picture


@dataclass
class _ParquetShard:
    """The pictures in one `leaf` column of a file. A place is a row, and `starts` bound the row groups."""

    root: Path
    file: Record
    leaf: int
    starts: Sequence[int]
    _groups: WeakValueDictionary[int, _RowGroup] = field(default_factory=WeakValueDictionary)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ParquetShard, (self.root, self.file, self.leaf, self.starts)

    def read(self, place: int, size: int) -> bytes:
        index = bisect_right(self.starts, place) - 1
        first, stop = self.starts[index : index + 2]
        if (group := self._groups.get(index)) is None:
            begun = _RowGroup(partial(self._pictures, index), stop - first, room_for(self.file.size))
            group = self._groups.setdefault(index, begun)
        _thread.group = group  # it lives for as long as it is the last that some thread has read from
        if not (picture := group.take(place - first)):
            raise BrokenSampleError("missing", "missing: its row holds no bytes, at most a path")
        return picture

    def _pictures(self, index: int) -> Iterator[bytes]:
        with _parquet_file(self.root, self.file) as parquet:
            for value in _column_values(parquet, self.file, index, [self.leaf], _PICTURES_AT_ONCE):
                yield _only_value(value) or b""


class ParquetSource(PackedImages):
    """A sample is named by its picture's path, if the file gives each another, and else by its row from 0."""

    kind = "a parquet dataset"
    shard_suffixes = PARQUET_SUFFIXES

    def read_contents(self, shards: FileTree, split: str | None) -> Contents:
        require_extra("parquet", "Reading parquet")
        labelling, several = self.options.labelling, len(shards.files) > 1
        base = shards.root if several else shards.root / shards.files[0].source
        if split and not all(is_named(file.source, split) for file in shards.files):
            raise UsageError(f"{printable(self.path)} has no split {printable(split)}. Leave --split out.")
        # With a list, the options are for its columns.
        own_labelling = Labelling() if labelling.labels else labelling
        places: dict[str, tuple[Shard, int]] = {}
        files: list[Record] = []
        whole: Table | None = None
        room = Room(self.path, sum(file.size for file in shards.files))
        for file in shards.files:
            try:
                shard, table = _read_table(shards.root, file, own_labelling, room)
            except BrokenSampleError as error:
                self.damaged.append(Skipped(file.source, error.kind, error.reason))
                continue
            names = table.column(table.name_columns[0])
            names[:] = [f"{file.source}/{name}" for name in names] if several else names
            places |= {name: (shard, row) for row, name in enumerate(names)}
            files += (Record(name, None, file.size, file.mtime_ns) for name in names)
            if whole is None:
                whole = table
            elif (table.header, table.class_names) != (whole.header, whole.class_names):
                raise BinfeedError(
                    f"{printable(shards.root / file.source)} has other columns or classes than the files "
                    "before it. Give each dataset a folder of its own."
                )
            else:
                for column, more in zip(whole.columns, table.columns, strict=True):
                    column += more
        self.refuse_damaged(found_images=bool(files))
        if not (whole and files):
            raise holds_no_images(self.path, {})
        whole = replace(whole, lines=range(1, len(files) + 1))
        entries = None if labelling.labels else entries_of(base, whole, replace(labelling, file_column=None))
        tree = FileTree(base, files, (), shards.ignored, shards.demo, archive=base, in_shards=True)
        return Contents(tree, Shards(places), entries)

    def list_samples(self) -> Dataset:
        dataset = super().list_samples()
        if labels := self.options.labelling.labels:
            places = filter(None, (self.store.places.get(record.source) for record in dataset.records))
            groups = (
                (id(shard), bisect_right(cast(_ParquetShard, shard).starts, row)) for shard, row in places
            )
            visits = [group for group, _ in groupby(groups)]
            if len(visits) > 2 * len(set(visits)):
                warn(
                    f"{printable(labels)} is in another order than the parquet rows, so each row group is "
                    f"read about {len(visits) / len(set(visits)):,.0f} times, which is slow. Sort the list "
                    "as the rows are stored, or leave --labels out to use their own labels."
                )
        return dataset


def _read_table(root: Path, file: Record, labelling: Labelling, room: Room) -> tuple[_ParquetShard, Table]:
    """Read the columns that may matter, and leave the others blank. The pictures' column gets their names."""
    with _parquet_file(root, file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        titles, starts = schema.names, [0, *accumulate(group.num_rows for group in groups)]
        rows, paths = starts[-1], parquet.reader.column_paths
        room.take(rows * (ENTRY_BYTES + _NUMBER_BYTES * len(titles)))
        pictures = _picture_leaves(parquet, labelling.file_column)
        title = _picture_column(root / file.source, titles, list(pictures), labelling.file_column)
        if any(group.column(pictures[title]).num_values > group.num_rows for group in groups):
            raise BinfeedError(
                f"{printable(root / file.source)} has rows with several pictures in {printable(title)}, and "
                "a sample is one picture. Write it again with a row for each."
            )
        class_names = _class_names(schema)

        def read(path: Sequence[str], to_text: Callable[[Any], str]) -> list[str]:
            leaves = [leaf for leaf, each in enumerate(paths) if each[: len(path)] == path]
            cells = []
            for group in range(len(groups) if leaves else 0):
                for value in _column_values(parquet, file, group, leaves, _CELLS_AT_ONCE):
                    cells.append(text := to_text(value))
                    room.take(len(text))
            return cells

        def read_labels(title: str) -> list[str]:
            try:
                return read([title], cell_text)
            except BrokenSampleError as error:
                if error.kind != "too-large" or "list<" not in str(schema.types[titles.index(title)]):
                    raise
                return [_UNREAD_LIST] * rows

        columns = [
            read_labels(each)
            if each not in pictures
            and (index in class_names or each == "cls" or may_matter(each, index + 1, labelling))
            else [""] * rows
            for index, each in enumerate(titles)
        ]
        names = (
            read([*paths[pictures[title]][:-1], "path"], _file_name)
            if len(paths[pictures[title]]) > 1
            else []
        )
        columns[titles.index(title)] = (
            names if len(set(names) - {""}) == rows else list(map(str, range(rows)))
        )
        shard = _ParquetShard(root, file, pictures[title], starts)
    return shard, Table(
        titles, (), columns, {}, [titles.index(title)], class_names=class_names, unit="sample"
    )


def _file_name(path: Any) -> str:
    return str(_only_value(path) or "").replace("\\", "/").rpartition("/")[2]


def _picture_leaves(parquet: Any, file_column: str | None) -> dict[str, int]:
    """Find the leaf that holds the bytes in each column of pictures. Lists count if named, or alone."""
    single: dict[str, int] = {}
    listed: dict[str, int] = {}
    for leaf, path in enumerate(parquet.reader.column_paths):
        column = parquet.schema.column(leaf)
        is_bytes = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        if is_bytes and column.max_repetition_level and path[-1] in ("bytes", "element", "item"):
            listed[path[0]] = leaf
        elif is_bytes and path[1:] in ([], ["bytes"]):
            single[path[0]] = leaf
    return single | listed if file_column or not single else single


def _picture_column(
    path: Path, titles: Sequence[str], pictures: Sequence[str], file_column: str | None
) -> str:
    if not pictures:
        raise BinfeedError(
            f"{printable(path)} has no column of pictures' bytes, only {some_names(titles, 8)}. "
            "If it lists files, save it as CSV, and give their folder with that as --labels."
        )
    found = [title for title in pictures if file_column in (None, title, str(titles.index(title) + 1))]
    if len(found) != 1:
        fault = (
            f"no pictures in a column {printable(file_column)}"
            if file_column
            else "several columns of pictures"
        )
        raise BinfeedError(
            f"{printable(path)} has {fault}. Give --file-column one of {some_names(pictures, 8)}."
        )
    return found[0]


def _class_names(schema: Any) -> dict[int, Sequence[str]]:
    """Give the names of each column's classes, which the Hub's ClassLabel keeps in the file's metadata."""
    found: dict[int, Sequence[str]] = {}
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        features = json.loads(decode_text(schema.metadata[b"huggingface"]))["info"]["features"]
        for index, title in enumerate(schema.names):
            with suppress(LookupError, TypeError):
                found[index] = [str(name) for name in features[title]["names"]]
    return found
