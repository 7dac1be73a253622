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
from binfeed.core.progress import warn
from binfeed.core.text import printable, some_names
from binfeed.images.file import opened
from binfeed.images.packed.shards import Contents, PackedImages, Shard, Shards, is_named
from binfeed.labels.columns import entries_of, may_matter
from binfeed.labels.dataset import Dataset
from binfeed.labels.listing import Labelling
from binfeed.labels.table import Table, cell_text
from binfeed.labels.tree import PARQUET_SUFFIXES, FileTree, holds_no_images

_ROWS_AT_ONCE, _LAST_ROWS = 16, 64
_WAITING_BYTES = 64 << 20
_BINARY = ("binary", "large_binary", "binary_view")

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


class _RowGroup:
    """One pass over a row group's pictures, which threads share, since parquet cannot be read by the row.

    Rows wait until they are taken, up to a size that doubles whenever the pass has to begin again.
    """

    def __init__(self, begin: Callable[[], Iterator[bytes]], rows: int) -> None:
        self._begin, self._rows = begin, rows
        self._pictures = begin()
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = self._next_row = 0
        self._room = _WAITING_BYTES
        self._fault = "damaged", "its row group ends early"
        self._lock = threading.Lock()

    def take(self, row: int) -> bytes:
        with self._lock:
            if row < self._next_row and row not in self._waiting:
                self._room *= 2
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
            if self._next_row == self._rows:
                self._pictures = iter(())
        except BrokenSampleError as error:
            self._fault = error.kind, error.reason

    def _pop(self, row: int) -> bytes:
        self._waiting_bytes -= len(picture := self._waiting.pop(row))
        return picture


@dataclass
class _ParquetShard:
    """The pictures in one `column` of a file. A place is a row, and `starts` bound the row groups."""

    root: Path
    file: Record
    column: str
    starts: Sequence[int]
    _groups: WeakValueDictionary[int, _RowGroup] = field(default_factory=WeakValueDictionary)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ParquetShard, (self.root, self.file, self.column, self.starts)

    def read(self, place: int, size: int) -> bytes:
        index = bisect_right(self.starts, place) - 1
        first, stop = self.starts[index : index + 2]
        if (group := self._groups.get(index)) is None:
            group = self._groups.setdefault(index, _RowGroup(partial(self._pictures, index), stop - first))
        _thread.group = group  # it lives for as long as it is the last that some thread has read from
        if not (picture := group.take(place - first)):
            raise BrokenSampleError("missing", "missing: its row holds no bytes, at most a path")
        return picture

    def _pictures(self, index: int) -> Iterator[bytes]:
        with _parquet_file(self.root, self.file) as parquet:
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, [index], [self.column], use_threads=False):
                yield from (picture or b"" for picture in _leaf(batch.column(0)))


def _leaf(column: Any) -> list[Any]:
    """Give a column's values. Of a struct, one field was read."""
    return list((column.flatten()[0] if str(column.type).startswith("struct") else column).to_pylist())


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
        asked = Labelling() if labelling.labels else labelling
        places: dict[str, tuple[Shard, int]] = {}
        files: list[Record] = []
        whole: Table | None = None
        for file in shards.files:
            try:
                shard, table = _read_table(shards.root, file, asked)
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
        whole, asked = replace(whole, lines=range(1, len(files) + 1)), replace(asked, file_column=None)
        entries = None if labelling.labels else entries_of(base, whole, asked)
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


def _read_table(root: Path, file: Record, asked: Labelling) -> tuple[_ParquetShard, Table]:
    """Read the columns that may matter, and leave the others blank. The pictures' column gets their names."""
    with _parquet_file(root, file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        leaves = {metadata.schema.column(index).path for index in range(metadata.num_columns)}
        titles, rows = schema.names, metadata.num_rows
        pictures = {
            column.name: f"{column.name}.bytes" if f"{column.name}.bytes" in leaves else column.name
            for column in schema
            if f"{column.name}.bytes" in leaves or str(column.type) in _BINARY
        }
        title = _picture_column(root / file.source, titles, list(pictures), asked.file_column)
        class_names = _class_names(schema)

        def read(path: str) -> list[Any]:
            column = parquet.read([path], use_threads=False).column(0)
            return list(column.to_pylist()) if path in titles else _leaf(column)

        columns = [
            list(map(cell_text, read(each)))
            if each not in pictures and (index in class_names or may_matter(each, index + 1, asked))
            else [""] * rows
            for index, each in enumerate(titles)
        ]
        paths = read(f"{title}.path") if f"{title}.path" in leaves else []
        names = [str(path).replace("\\", "/").rpartition("/")[2] for path in paths if path]
        columns[titles.index(title)] = (
            names if len(set(names) - {""}) == rows else list(map(str, range(rows)))
        )
        sizes = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
        shard = _ParquetShard(root, file, pictures[title], [0, *accumulate(sizes)])
    return shard, Table(
        titles, (), columns, {}, [titles.index(title)], class_names=class_names, unit="sample"
    )


def _picture_column(path: Path, titles: Sequence[str], pictures: Sequence[str], wanted: str | None) -> str:
    if not pictures:
        raise BinfeedError(
            f"{printable(path)} has no column of pictures' bytes, only {some_names(titles, 8)}. "
            "If it lists files, save it as CSV, and give their folder with that as --labels."
        )
    found = [title for title in pictures if wanted in (None, title, str(titles.index(title) + 1))]
    if len(found) != 1:
        fault = f"no pictures in a column {printable(wanted)}" if wanted else "several columns of pictures"
        raise BinfeedError(
            f"{printable(path)} has {fault}. Give --file-column one of {some_names(pictures, 8)}."
        )
    return found[0]


def _class_names(schema: Any) -> dict[int, Sequence[str]]:
    """Give the names of each column's classes, which the Hub's ClassLabel keeps in the file's metadata."""
    found: dict[int, Sequence[str]] = {}
    for index, title in enumerate(schema.names):
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            found[index] = [str(name) for name in features[title]["names"]]
    return found
