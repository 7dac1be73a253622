import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from binfeed.core import text


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("café 猫.jpg", "café 猫.jpg"),
        ("é\x1b[31m\r\n", r"é\x1b[31m\r\n"),
        ("a\u202egpj", r"a\u202egpj"),
        ("caf\udce9", r"caf\udce9"),
    ],
)
def test_printable(raw, shown):
    assert text.printable(raw) == shown


@given(st.text(st.characters(exclude_categories=())))
def test_printable_text_is_one_encodable_line(raw):
    shown = text.printable(raw)
    assert len(shown.splitlines()) <= 1
    assert min(shown.encode(), default=32) >= 32


def test_printable_lines_keeps_only_line_feeds():
    assert text.printable_lines("a\r\nb") == "a\\r\nb"


def test_markdown_text():
    assert text.markdown_text("a|b_<i>[x]`\n") == r"a\|b\_\<i\>\[x\]\`\\n"


@pytest.mark.parametrize("word", ["plain", "two words", "it's $HOME; *", ""])
def test_a_shell_word_is_one_word(word):
    assert shlex.split(text.shell_word(word)) == [word]


def test_numbers():
    assert [text.counted(count, "image") for count in (0, 1, 50_000)] == [
        "0 images",
        "1 image",
        "50,000 images",
    ]
    assert text.counted(2, "batch", "batches") == "2 batches"
    sizes = [text.byte_size(count) for count in (1, 999, 1000, 30_105_600_000)]
    assert sizes == ["1 byte", "999 bytes", "1.0 kB", "30.1 GB"]
    assert text.tensor_type("float32", (16, 3)) == "float32[16,3]"


def test_long_lists_are_cut_off_and_say_so():
    assert text.some_names("abc") == "a, b, c"
    assert text.some_names("abcde") == "a, b, c and 2 more"
    rows = [("a\n", "odd"), ("long", "fine"), ("c", "unseen")]
    assert text.reason_table(rows, limit=2) == "  a\\n   odd\n  long  fine\n  ... and 1 more"
