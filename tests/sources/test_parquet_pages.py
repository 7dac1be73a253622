"""Single rows from parquet's pages, against what pyarrow was given to write."""

import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet
import pytest

from binfeed.core.errors import BrokenSampleError
from binfeed.images.packed import pages
from binfeed.tasks.sources import open_source
from tests.support.packed import write_parquet


def values(count, seed=0):
    """Noise of many sizes, with stretches that snappy shortens, repeats and nulls."""
    rng = random.Random(seed)
    sizes = [rng.choice([1, 59, 61, 300, 5_000, 70_000, 140_000]) for _ in range(count)]
    some = [b"JFIF" * rng.randrange(30) + rng.randbytes(size) for size in sizes]
    return [rng.choices([each, rng.choice(some), None], [8, 1, 1])[0] for each in some]


def reader(path):
    source = open_source(path)

    def read(row):
        try:
            return source.store.read(source.files.files[row])
        except BrokenSampleError as error:
            if error.kind != "missing":
                raise

    assert source.files.files
    return read


SMALL_PAGES = {"write_batch_size": 7, "data_page_size": 100_000, "dictionary_pagesize_limit": 300_000}


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {**SMALL_PAGES, "write_page_checksum": True},
        {**SMALL_PAGES, "data_page_version": "2.0", "write_page_checksum": True},
        {"use_dictionary": False, "version": "1.0"},
        {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_rows_come_in_any_order_from_every_kind_of_page(codec, options):
    pictures = values(40) + [None] * 20 + [bytes(70_000), b"a"] * 10
    options = {**options, "compression": codec, "compression_level": 1 if codec == "brotli" else None}
    read = reader(write_parquet("a.parquet", pictures, rows_in_group=55, options=options))
    rows = random.Random(0).sample(range(80), 80)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, rows)) == [pictures[row] for row in rows]


@pytest.mark.parametrize("nullable", [False, True])
def test_a_column_of_bare_bytes(nullable):
    pictures = [each for each in values(30) if each or nullable]
    schema = pyarrow.schema([pyarrow.field("image", pyarrow.large_binary(), nullable)])
    pyarrow.parquet.write_table(pyarrow.table([pictures], schema), "a.parquet")
    assert list(map(reader("a.parquet"), range(len(pictures)))) == pictures


def test_a_large_page_is_never_held():
    pictures = values(200)
    read = reader(write_parquet("a.parquet", pictures, rows_in_group=200))
    assert Path("a.parquet").stat().st_size > 4_000_000
    tracemalloc.start()
    try:
        assert all(read(row) == pictures[row] for row in range(200))
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()


def test_snappy_whose_blocks_are_not_where_they_are_sought(monkeypatch):
    monkeypatch.setattr(pages, "_BLOCK", 1000)
    pictures = values(30)
    assert list(map(reader(write_parquet("a.parquet", pictures, rows_in_group=30)), range(30))) == pictures


@pytest.mark.parametrize(("rows", "is_warned"), [(range(40), False), ([0, 20] * 20, True)])
def test_jumping_between_large_compressed_pages_draws_a_warning(rows, is_warned, capsys):
    pictures = [bytes([row]) * 250_000 for row in range(40)]
    read = reader(write_parquet("a.parquet", pictures, rows_in_group=20, options={"compression": "zstd"}))
    assert all(read(row) == pictures[row] for row in rows)
    assert ("sort that list" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_any_damaged_byte_gives_bytes_or_a_broken_sample(codec, version):
    pictures = [random.Random(row).randbytes(30) for row in range(3)]
    options = {"compression": codec, "data_page_version": version, "write_statistics": False}
    path = write_parquet("a.parquet", [*pictures, None], rows_in_group=4, options=options)
    data, chunk = path.read_bytes(), pyarrow.parquet.read_metadata(path).row_group(0).column(0)
    place_of_pages = pages.Chunk(4, 4, chunk.compression, 2)
    refused = 0
    with path.open("r+b") as file:
        for place in range(4, 4 + chunk.total_compressed_size):
            for byte in (0, 0xFF, data[place] ^ 1):
                os.pwrite(file.fileno(), data[:place] + bytes([byte]), 0)
                refused += 1
                with suppress(ValueError):
                    column = pages.ChunkReader(place_of_pages)
                    assert all(isinstance(column.value(file.fileno(), row), bytes) for row in range(4))
                    refused -= 1
    assert refused > 30
