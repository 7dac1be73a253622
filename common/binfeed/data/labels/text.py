"""A list file's text, and its lines with their numbers."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.names import decode, visible
from binfeed.core.progress import note
from binfeed.core.text import byte_size, printable

MAX_LIST_BYTES = 1_000_000_000
MAX_LINE_CHARACTERS = 500_000

Line = tuple[int, str]
"""A line's number, from 1, and its text."""

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class NumberedLines(Sequence[Line]):
    """The lines that are neither blank nor comments. `not_comments` are real names that begin with #.

    They are cut from the text on demand, as a million objects would take four times its memory.
    """

    def __init__(self, path: Path, text: str, *, not_comments: tuple[str, ...] = ()) -> None:
        self._text = text if text.endswith("\n") else f"{text}\n"
        self._numbers, self._starts = array("I"), array("I")
        start, number = 0, 1
        while (end := self._text.find("\n", start)) >= 0:
            if end - start > MAX_LINE_CHARACTERS:
                cause = f"has over {MAX_LINE_CHARACTERS:,} characters in line {number:,}"
                raise BinfeedError(f"{printable(path)} {cause}. Give a text file with a line for each entry.")
            bare = text[start:end].lstrip()
            if not bare[:1].isalnum():
                bare = visible(bare)
            if bare and (bare[0] != "#" or bare.startswith(not_comments)):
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
    return NumberedLines(path, read_text(path), not_comments=not_comments)


def read_list_bytes(path: Path, what: str = "") -> bytes:
    """Read a file that is small enough to be a list, and is no spreadsheet."""
    try:
        if path.stat().st_size > MAX_LIST_BYTES:
            raise _not_a_list(path, f"is over the limit of {byte_size(MAX_LIST_BYTES)} for a list")
        with path.open("rb") as file:
            data = file.read(MAX_LIST_BYTES)
    except OSError as error:
        raise BinfeedError(f"Cannot read {what}{printable(path)}: {describe_os_error(error)}") from error
    if data.startswith(_WORKBOOKS):
        raise _not_a_list(path, "is a spreadsheet or an archive")
    return data


def read_text(path: Path) -> str:
    return read_list_text(path)[0]


def read_list_text(path: Path) -> tuple[str, bool]:
    """Read a list or a class map, with every kind of line end as a line feed.

    Returns the text, and whether the file is Unicode. If not, its characters beyond ASCII are a guess.
    """
    text, guess = decode(read_list_bytes(path))
    if "\0" in text or (guess and "\ufffd" in text):
        raise BinfeedError(
            f"{printable(path)} is not text in UTF-8, in Windows-1252, or with a byte order mark. "
            "Save it as UTF-8."
        )
    if guess:
        note(f"{printable(path)} is not Unicode, and is read as {guess}.")
    text = text.replace("\ufeff", "")  # files that were joined have byte order marks in the middle
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"), not guess


def _not_a_list(path: Path, cause: str) -> BinfeedError:
    return BinfeedError(f"{printable(path)} {cause}. Give a text or CSV file.")
