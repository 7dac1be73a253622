"""Single rows from parquet's pages, against what pyarrow was given to write."""

import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest

from binfeed.commands.sources import open_source
from binfeed.core.errors import BrokenSampleError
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


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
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
    options = {**options, "compression": codec}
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
