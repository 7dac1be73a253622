"""A list file's text, and its lines with their numbers."""

import codecs
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.text import byte_size, printable

MAX_LIST_BYTES = 1_000_000_000

Line = tuple[int, str]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BEGINNING_BYTES = 4096


class _Lines(Sequence[Line]):
    """Lines cut from the text on demand. A million of them as objects would take four times its memory."""

    def __init__(self, text: str, not_comments: tuple[str, ...]) -> None:
        self._text = text if text.endswith("\n") else f"{text}\n"
        self._numbers, self._starts = array("I"), array("I")
        start, number = 0, 1
        while (end := self._text.find("\n", start)) >= 0:
            if (bare := text[start:end].lstrip()) and (bare[0] != "#" or bare.startswith(not_comments)):
                self._numbers.append(number)
                self._starts.append(start)
            start, number = end + 1, number + 1

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Line]:
        return map(self._line, self._numbers, self._starts)

    @overload
    def __getitem__(self, index: int) -> Line: ...
    @overload
    def __getitem__(self, index: slice) -> list[Line]: ...
    def __getitem__(self, index: int | slice) -> Line | list[Line]:
        if isinstance(index, slice):
            return list(map(self._line, self._numbers[index], self._starts[index]))
        return self._line(self._numbers[index], self._starts[index])

    def _line(self, number: int, start: int) -> Line:
        return number, self._text[start : self._text.index("\n", start)]


def read_lines(path: Path, *, not_comments: tuple[str, ...] = ()) -> Sequence[Line]:
    return lines_of(read_text(path), not_comments=not_comments)


def lines_of(text: str, *, not_comments: tuple[str, ...] = ()) -> Sequence[Line]:
    """The lines that are neither blank nor comments. `not_comments` are real names that begin with #."""
    return _Lines(text, not_comments)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with every kind of line end as a line feed."""
    try:
        if path.stat().st_size > MAX_LIST_BYTES:
            raise _not_a_list(path, f"is over the limit of {byte_size(MAX_LIST_BYTES)} for a list")
        with path.open("rb") as file:
            beginning = file.read(_BEGINNING_BYTES)
            encoding = _encoding(path, beginning)
            data = beginning + file.read(MAX_LIST_BYTES)
    except OSError as error:
        raise BinfeedError(f"Cannot read {printable(path)}: {describe_os_error(error)}") from error
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise _not_a_list(path, f"is damaged {encoding.upper()} text") from error
        text = "".join(map(_legacy_line, data.splitlines(keepends=True)))
    if "\0" in text:
        raise _not_a_list(path, "is not text")
    # Joined files have marks in the middle, and DOS ended a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(path: Path, beginning: bytes) -> str:
    if beginning.startswith(_WORKBOOKS):
        raise _not_a_list(path, "is a spreadsheet or an archive")
    for mark, encoding in _MARKS:
        if beginning.startswith(mark):
            return encoding
    if b"\0" not in beginning:
        return "utf-8"
    even, odd = beginning[::2].count(0), beginning[1::2].count(0)
    if max(even, odd) <= max(10 * min(even, odd), len(beginning) // 8):
        raise _not_a_list(path, "is not text")
    return "utf-16-be" if even > odd else "utf-16-le"


def _legacy_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "surrogateescape")


def _not_a_list(path: Path, cause: str) -> BinfeedError:
    return BinfeedError(f"{printable(path)} {cause}. Give a text or CSV file.")
