"""Zip archives, which must be read alike on every Python. Run this file with 3.12.3 too, the image's."""

import stat
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from binfeed.commands.sources import open_source
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from tests.support.packed import photo, write_archive

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
TIME_FIELD = struct.pack("<HHBI", 0x5455, 5, 1, 0)  # the zip program gives one to every member


def member(name, **values):
    info = zipfile.ZipInfo(name)
    for key, value in values.items():
        setattr(info, key, value)
    return info


def contents(path):
    source = open_source(path)
    return {record.source: source.store.read(record) for record in source.dataset.records}


def test_another_thread_never_moves_the_place_that_zipfile_reads_at(monkeypatch):
    pictures = [photo(0), photo(1)]
    source = open_source(write_archive("a.zip", {"0.jpg": pictures[0], "1.jpg": pictures[1]}))
    mine, theirs = source.dataset.records
    read, others = zipfile._SharedFile.read, []

    def read_and_be_interrupted(file, size):
        data = read(file, size)
        if data == b"0.jpg":
            with ThreadPoolExecutor(1) as pool:
                others.append(pool.submit(source.store.read, theirs).result(timeout=10))
            file.seek(0, 1)  # as Python 3.12.3 skips the extra field that follows a name
        return data

    monkeypatch.setattr(zipfile._SharedFile, "read", read_and_be_interrupted)
    assert [source.store.read(mine), *others] == pictures


def test_many_threads_read_members_with_extra_fields():
    members = [(member(f"{n}.jpg", extra=TIME_FIELD), b"%d" % n * 3000) for n in range(1000)]
    source = open_source(write_archive("a.zip", members))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(source.store.read, source.dataset.records)) == [data for _, data in members]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_read_and_its_checksum_checked(method):
    picture = photo(0) * 30
    data = write_archive("a.zip", [(member("0.jpg", compress_type=method), picture)]).read_bytes()
    assert contents("a.zip") == {"0.jpg": picture}
    Path("b.zip").write_bytes(data.replace(struct.pack("<I", zlib.crc32(picture)), bytes(4)))
    with pytest.raises(BrokenSampleError, match="damaged in its archive"):
        contents("b.zip")


def test_links_are_followed_within_the_archive():
    def link(name):
        return member(name, external_attr=(stat.S_IFLNK | 0o777) << 16)

    members = [(link("b/2.jpg"), "1.jpg"), (link("b/1.jpg"), "../a/1.jpg"), ("a/1.jpg", photo(0))]
    names = ["a/1.jpg", "b/1.jpg", "b/2.jpg"]
    assert contents(write_archive("a.zip", members)) == dict.fromkeys(names, photo(0))
    with pytest.raises(BrokenSampleError, match="a link to nothing"):
        contents(write_archive("b.zip", [*members, (link("b/loop.jpg"), "loop.jpg")]))


def with_folder_named(stored, extra=b""):
    """Write a class folder under the bytes `stored`, without the flag for UTF-8."""
    stand_in = "X" * len(stored)
    members = [(member(f"{stand_in}/1.jpg", extra=extra), photo(0)), ("b\\1.jpg", photo(1))]
    path = write_archive("a.zip", members)
    path.write_bytes(path.read_bytes().replace(f"{stand_in}/".encode(), stored + b"/"))
    return path


def unicode_path(name, stored):
    return struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(stored)) + name.encode()


def test_a_zip_from_macos_has_utf_8_names_without_saying_so():
    assert open_source(with_folder_named("éa".encode())).dataset.class_names == ("b", "éa")


def test_the_unicode_path_field_gives_the_name_unless_it_is_of_an_earlier_one():
    stored = "猫".encode("gbk")
    field = TIME_FIELD + unicode_path("猫/1.jpg", stored + b"/1.jpg")
    assert contents(with_folder_named(stored, field)) == {"b/1.jpg": photo(1), "猫/1.jpg": photo(0)}
    assert open_source(with_folder_named(b"cat", field)).dataset.class_names == ("b", "cat")


def test_classes_in_a_code_page_are_numbered_only_on_request():
    path = with_folder_named("Möwe".encode("cp437"))
    with pytest.raises(BinfeedError, match="--class-map folders"):
        contents(path)
    confirmed = SourceOptions(labelling=Labelling(class_map="folders"))
    assert open_source(path, confirmed).dataset.class_names == ("b", "Möwe")
    of_a_model = SourceOptions(labelling=Labelling(model_classes=("Möwe", "b")))
    assert open_source(path, of_a_model).dataset.class_names == ("Möwe", "b")
