"""The reader of list files, with sources that are not images."""

import os
import tracemalloc
import unicodedata
from pathlib import Path

import pytest

from binfeed.core.doubts import DoubtError, accepting
from binfeed.core.errors import BinfeedError
from binfeed.core.names import decode_text
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.table import parse_table
from binfeed.data.labels.text import read_lines
from binfeed.data.sources.selection import read_exclusions

LIST = Path("list.txt")
SOURCES = ["cat/Café 1.avi", "cat/1.avi", "dog/1.avi", "dog/x.avi", "dog/X.avi", "dog/v1.2.avi", "#1.avi"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_lines_keep_their_numbers_in_any_encoding(encoding, end):
    LIST.write_bytes(end.join(["# note", "café 1", " ", "b 2", "\x1a"]).encode(encoding))
    assert list(read_lines(LIST)) == [(2, "café 1"), (4, "b 2")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04..", "spreadsheet"),
        (bytes(64), "not text"),
        ("ab".encode("utf-16")[:-1], "Save it as UTF-8"),
        ("a.png 1".encode("utf-16-le"), "byte order mark"),
    ],
)
def test_what_is_not_text_is_refused(data, cause):
    LIST.write_bytes(data)
    with pytest.raises(BinfeedError, match=cause):
        read_lines(LIST)


@pytest.mark.parametrize("text", ["", "é\nè\n", "0,鸟\r\n", "“x”\n", '<?xml encoding="koi8-r"?>\nÉTÉ\n'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-32"])
def test_unicode_is_never_read_as_anything_else(text, encoding):
    assert decode_text(text.encode(encoding)) == text


def test_a_list_over_the_limit_is_refused():
    LIST.touch()
    os.truncate(LIST, 1_000_000_001)
    with pytest.raises(BinfeedError, match="over the limit"):
        read_lines(LIST)


def test_names_with_spaces_before_two_numbers():
    lines = list(enumerate(["a 30 0", "take  2 31 1", "gone away 32 2", "b 33 3"], 1))
    table = parse_table(LIST, lines, {"a", "b", "take", "take  2"}.__contains__)
    assert table.column(0) == ["a", "take  2", "gone away", "b"]
    assert (table.column(1), table.column(2)) == (["30", "31", "32", "33"], ["0", "1", "2", "3"])


def test_a_long_table_is_whole_and_costs_little_more_than_its_names():
    names = [f"n01440764_{number}.JPEG" for number in range(51_000)]
    lines = [(number, f"{name} {number % 100}") for number, name in enumerate(names, 1)]
    tracemalloc.start()
    try:
        table = parse_table(LIST, lines, set(names[:200]).__contains__)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (table.column(0), table.column(1)[-1], table.lines[-1]) == (names, "0", len(names))
    assert peak < 220 * len(names)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        (".\\cat\\1.avi", ["cat/1.avi"]),
        ("CAT//1.AVI", ["cat/1.avi"]),
        ("cat/1", ["cat/1.avi"]),
        ("v1.2", ["dog/v1.2.avi"]),
        ("val/dog/1.avi", ["dog/1.avi"]),
        ("D:\\data\\val\\dog\\1.avi", ["dog/1.avi"]),
        (unicodedata.normalize("NFD", "café 1"), ["cat/Café 1.avi"]),
        ("X.avi", ["dog/X.avi"]),
        ("1.avi", ["cat/1.avi", "dog/1.avi"]),
        ("dog/x.AVI", ["dog/x.avi", "dog/X.avi"]),
        ("train/dog/1.avi", []),
        ("cat/x.avi", []),
        ("cat/1.mp4", []),
    ],
)
def test_a_name_finds_the_sources_that_fit(name, meant):
    assert SourceMatcher(Path("data/val"), SOURCES).matches(name) == meant


def test_a_file_name_in_legacy_bytes_is_found():
    source = os.fsdecode(b"caf\xe9.avi")
    assert SourceMatcher(Path(), [source]).matches("café.avi") == [source]


def excluded(text):
    LIST.write_text(text)
    return read_exclusions(LIST, Path("my data/val"), SOURCES, (".avi",))


@pytest.mark.parametrize("root", ["", "my data/val/", "../my data/val/", "{here}/my data/val/", "/mnt/val/"])
def test_exclusions_may_begin_with_any_spelling_of_the_root(root):
    names = {"cat/Café 1.avi", "dog/1.avi", "#1.avi"}
    assert excluded("".join(f"{root.format(here=Path.cwd())}{name}\n" for name in sorted(names))) == names


def test_exclusions_from_another_folder_are_a_doubt():
    text = "/mnt/a, b/dog/1.avi\n"
    with pytest.raises(DoubtError, match="--accept other-exclusions"):
        excluded(text)
    with accepting(["other-exclusions"]):
        assert excluded(text) == {"dog/1.avi"}


def test_a_backslash_may_be_part_of_a_name():
    assert SourceMatcher(Path("val"), ["a\\b.avi", "a/b.avi"]).matches("val/a\\b.avi") == ["a\\b.avi"]


def test_exclusions_that_are_empty_unknown_or_ambiguous():
    assert excluded("") == set()
    assert excluded("cat/1.avi 0\ncat/9.avi 0\n") == {"cat/1.avi", "cat/9.avi"}
    with pytest.raises(BinfeedError, match="line 2: fits cat/1"):
        excluded("cat/1.avi\n1.avi\n")
