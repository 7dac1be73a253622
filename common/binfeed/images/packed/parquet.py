"""Parquet files as a source, with the columns and class names that the Hugging Face Hub gives them."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError, BrokenSampleError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.text import printable, some_names
from binfeed.images.file import opened
from binfeed.images.packed.pages import CODECS, ENCODINGS, Chunk, ChunkReader, Shared
from binfeed.images.packed.shards import Contents, PackedImages, Shard, Shards, is_named
from binfeed.labels.columns import entries_of, may_matter
from binfeed.labels.listing import Labelling
from binfeed.labels.table import Table, cell_text
from binfeed.labels.tree import PARQUET_SUFFIXES, FileTree, holds_no_images

_BINARY = ("binary", "large_binary", "binary_view")


@contextmanager
def _parquet_file(root: Path, file: Record) -> Iterator[Any]:
    """Open a file with pyarrow. Raises BrokenSampleError, for the block's errors too."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own keeps freed pages for each thread
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with opened(root, file):
        try:
            path = os.path.abspath(root / file.source)  # a relative one could pass for a URL
            with ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as parquet:
                yield parquet
        except MemoryError:
            raise
        except (ArrowException, OSError, UnicodeError) as error:
            cause = f"cut short, damaged or no parquet file ({first_line(error)})"
            raise BrokenSampleError("damaged", cause) from error


@dataclass
class _ParquetShard:
    """The pictures in one `column` of a file. A place is a row, and `starts` bound the row groups.

    `chunks` has None for a row group in a rare encoding, which pyarrow reads whole.
    """

    root: Path
    file: Record
    column: str
    starts: Sequence[int]
    chunks: Sequence[Chunk | None]

    def __post_init__(self) -> None:
        self._groups = [ChunkReader(chunk) if chunk else Shared() for chunk in self.chunks]

    def __reduce__(self) -> tuple[Any, ...]:
        return _ParquetShard, (self.root, self.file, self.column, self.starts, self.chunks)

    def read(self, place: int, size: int) -> bytes:
        index = bisect_right(self.starts, place) - 1
        group, row = self._groups[index], place - self.starts[index]
        with opened(self.root, self.file) as descriptor:
            try:
                if isinstance(group, ChunkReader):
                    picture = group.value(descriptor, row)
                else:
                    picture = group.get(partial(self._whole_group, index), self.file.size)[row].as_py()
            except (ValueError, IndexError) as error:
                raise BrokenSampleError("damaged", f"damaged in its parquet file: {error}") from error
        if not picture:
            raise BrokenSampleError("missing", "missing: its row holds no bytes, at most a path")
        return picture

    def _whole_group(self, index: int) -> Any:
        with _parquet_file(self.root, self.file) as parquet:
            return _leaf(parquet.read_row_group(index, [self.column], use_threads=False).column(0))


def _chunk(metadata: Any, group: int, leaf: int) -> Chunk | None:
    column, schema = metadata.row_group(group).column(leaf), metadata.schema.column(leaf)
    is_common = column.compression in CODECS and set(column.encodings) <= ENCODINGS
    if not is_common or schema.physical_type != "BYTE_ARRAY" or schema.max_repetition_level:
        return None
    start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0)
    return Chunk(start, metadata.row_group(group).num_rows, column.compression, schema.max_definition_level)


def _leaf(column: Any) -> Any:
    """Of a struct, give the one field that was read."""
    return column.flatten()[0] if str(column.type).startswith("struct") else column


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


def _read_table(root: Path, file: Record, asked: Labelling) -> tuple[_ParquetShard, Table]:
    """Read the columns that may matter, and leave the others blank. The pictures' column gets their names."""
    with _parquet_file(root, file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        leaves = {metadata.schema.column(index).path: index for index in range(metadata.num_columns)}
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
            return list((column if path in titles else _leaf(column)).to_pylist())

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
        groups = range(metadata.num_row_groups)
        starts = [0, *accumulate(metadata.row_group(group).num_rows for group in groups)]
        chunks = [_chunk(metadata, group, leaves[pictures[title]]) for group in groups]
        shard = _ParquetShard(root, file, pictures[title], starts, chunks)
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
