import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from binfeed.core import progress as module
from binfeed.core.progress import captured_warnings, note, progress, warn, without_repeats


def test_notes_and_warnings_are_plain_text_on_standard_error(capsys):
    note("a\x1b[2J")
    warn("two\nlines")
    assert capsys.readouterr() == ("", "Note: a\\x1b[2J\nWarning: two\nlines\n")


def test_a_remark_is_said_once_across_threads_and_nested_blocks(capsys):
    with without_repeats():
        note("outer")
        with without_repeats(), ThreadPoolExecutor(4) as pool:
            list(pool.map(note, ["outer", "inner"] * 20))
        note("inner")
    assert capsys.readouterr().err == "Note: outer\nNote: inner\n"
    with without_repeats():
        note("outer")
    note("outer")
    assert capsys.readouterr().err == "Note: outer\n" * 2


def test_captured_warnings_are_kept_whole_and_not_shown(capsys):
    with captured_warnings() as warnings:
        warn("two\nlines")
    warn("after")
    assert (warnings, capsys.readouterr().err) == (["two\nlines"], "Warning: after\n")


def test_a_log_gets_ever_fewer_lines(monkeypatch, capsys):
    seconds = iter(range(100))
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    with progress("Writing", 3000, "images") as advance:
        for _ in range(30):
            advance(100)
    assert capsys.readouterr().err.splitlines() == [
        "Writing: 500/3,000 images, 100/s, 25 s left",
        "Writing: 1,000/3,000 images, 100/s, 20 s left",
        "Writing: 2,000/3,000 images, 100/s, 10 s left",
    ]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "TTY_COMPATIBLE": "1"}.items():
        monkeypatch.setenv(name, value)
    with progress("Writing [a]", 3000, "images") as advance:
        advance(1500)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(part in err for part in ("Writing [a]", "1,500/3,000", "images/s"))
