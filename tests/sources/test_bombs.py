"""Small files that unpack to much, under a room of 1 MB, so that the tests can be small too."""

import json
import pickle
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from binfeed.commands.sources import open_source
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.data.images.packed import parquet, room
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from tests.support import cifar
from tests.support.packed import photo, write_archive

MB = 1_000_000
JPEG = photo(0)


@pytest.fixture(autouse=True)
def _small_room(monkeypatch):
    monkeypatch.setattr(room, "_LEAST_ROOM", MB)
    monkeypatch.setattr(parquet, "_WAITING_BYTES", MB)


@contextmanager
def within(most_bytes):
    """Check the peak of what Python allocates."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def read_all(path):
    source = open_source(path)
    return [len(source.store.read(record)) for record in source.dataset.records]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_is_unpacked_no_further_than_it_claims(method):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        archive.writestr("0.jpg", bytes(20 * MB))
        archive.infolist()[0].file_size = 5000
    with within(12 * MB), pytest.raises(BrokenSampleError, match="damaged"):  # LZMA's window has 8 MB
        read_all("a.zip")


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_a_member_that_dwarfs_its_archive_is_a_broken_sample(name):
    write_archive(name, {"0.jpg": bytes(20 * MB)})
    with within(10 * MB), pytest.raises(BrokenSampleError, match=r"may unpack to 20\.0 MB"):
        read_all(name)


def test_a_large_member_of_a_plain_tar_is_read():
    assert read_all(write_archive("a.tar", {"0.jpg": bytes(2 * MB)})) == [2 * MB]


def link(target):
    info = tarfile.TarInfo()
    info.type, info.linkname = tarfile.SYMTYPE, target
    return info


LISTINGS = {
    "names": lambda n: {f"{n}{'a' * 100_000}.jpg": JPEG},
    "links": lambda n: {f"{n}.jpg": link("a" * 100_000)},
    "labels": lambda n: {f"{n}.jpg": JPEG, f"{n}.json": json.dumps({"label": f"{n}{'a' * 100_000}"})},
    "keys": lambda n: {f"{n}.jpg": JPEG, f"{n}.json": json.dumps({f"{n}{'a' * 100_000}": 0})},
    "cifar": lambda n: {f"data_batch_{n}.bin": bytes(3073 * 30)},
}


@pytest.mark.parametrize("kind", LISTINGS)
def test_an_archive_whose_listing_dwarfs_it_is_refused(kind):
    write_archive("a.tgz", [pair for n in range(1, 120) for pair in LISTINGS[kind](n).items()])
    with within(6 * MB), pytest.raises(BinfeedError, match="listing it would take over"):
        open_source("a.tgz").dataset  # noqa: B018


def test_a_huge_header_is_not_read_to_tell_whether_an_archive_is_cifar():
    write_archive("a.tgz", {"a" * 30 * MB: JPEG})
    with within(20 * MB):
        assert open_source("a.tgz").kind == "an archive of images"
        with pytest.raises(BinfeedError, match="a header is too long"):
            read_all("a.tgz")


def repeated_text():
    """Pickle many of numpy's texts that share their bytes."""
    make, arguments = np.str_("a" * 9000).__reduce__()

    class Text:
        def __reduce__(self):
            return make, arguments

    return pickle.dumps([Text() for _ in range(5000)], 4)


CIFAR_FILES = {
    "objects": ("test_batch", lambda: b"\x80\x02" + pickle.EMPTY_LIST * 900_000, "too many small objects"),
    "texts": ("test_batch", repeated_text, "is damaged"),
    "names": ("batches.meta", lambda: pickle.dumps({"label_names": [b"a" * 99_000] * 999}), "longer names"),
    "lines": ("batches.meta.txt", lambda: b"ab\n" * 400_000, "too large for a list"),
}


@pytest.mark.parametrize("kind", CIFAR_FILES)
def test_a_file_of_cifar_takes_little_more_memory_than_its_size(kind):
    name, contents, words = CIFAR_FILES[kind]
    folder = cifar.write_pickles(Path("ten"), cifar.cifar10_files())
    (folder / "batches.meta").unlink()
    (folder / name).write_bytes(contents())
    with within(25 * MB), pytest.raises(BinfeedError, match=words):
        open_source(folder).dataset  # noqa: B018


def repeated(value, rows):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * rows, "int32"), pyarrow.array([value]))


def write_table(**columns):
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet", **options)
    return "a.parquet"


def test_rows_that_all_name_one_large_picture_are_read_a_few_at_a_time():
    source = open_source(write_table(image=repeated(bytes(MB // 2), 60)))
    records = source.dataset.records
    with within(5 * MB):
        for row in (0, 59, 58, 57, 56, 55, 54, 53, 1):  # each step back begins the row group again
            assert len(source.store.read(records[row])) == MB // 2


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (lambda: {"image": [bytes(2 * MB)]}, "column image may unpack to 2.0 MB"),
        (lambda: {"image": repeated(JPEG, 100_000)}, "listing it would take"),
        (lambda: {"image": [JPEG] * 100, "label": repeated("a" * 400_000, 100)}, "listing it would take"),
        (lambda: {"image": [JPEG], "label": ["a" * 2 * MB]}, "smaller row groups"),
    ],
)
def test_parquet_that_dwarfs_its_file_is_refused(columns, words):
    path = write_table(**columns())
    assert Path(path).stat().st_size < 50_000
    with within(5 * MB), pytest.raises(BinfeedError, match=words):
        read_all(path)


@pytest.mark.parametrize("tags", [["a" * 100_000] * 100, [0] * MB], ids=["texts", "numbers"])
def test_large_lists_are_left_unread_and_are_faults_only_as_labels(tags):
    path = write_table(image=[JPEG], labels=[tags], digit=[7])
    with within(5 * MB):
        assert "is a list" in open_source(path).dataset.faults[0].reason
        chosen = open_source(path, SourceOptions(labelling=Labelling(label_column="digit"))).dataset
    assert ([record.label for record in chosen.records], list(chosen.faults)) == ([7], [])
