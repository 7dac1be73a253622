"""Words and numbers for people, and users' text kept as text wherever it is written."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from os import PathLike

_UNPRINTABLE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~#!$]")


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, leaving one line that cannot steer a terminal."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE_CATEGORIES else char for char in plain
    )


def printable_lines(text: object) -> str:
    """Make each line of a message `printable`."""
    return "\n".join(printable(line) for line in str(text).split("\n"))


def markdown_text(text: object) -> str:
    """Escape text so that Markdown shows it as it is, in a table cell too."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def shell_word(word: str | PathLike[str]) -> str:
    """Quote a word to paste into a shell. A path is kept from passing for an option."""
    text = os.fspath(word)
    if isinstance(word, PathLike) and text.startswith("-"):
        text = f"./{text}"
    if printable(text) == text:
        return shlex.quote(text)
    escaped = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(escaped)}'"


def shell_command(words: Iterable[str | PathLike[str]]) -> str:
    return " ".join(map(shell_word, words))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Write a count with its noun: `1 image`, `50,000 images`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def byte_size(count: float) -> str:
    """Write a size in powers of 1,000: `30.1 GB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return counted(int(count), "byte")


def tensor_type(dtype: object, shape: Iterable[object]) -> str:
    """Write a type with its shape: `float32[16,3,224,224]`."""
    return f"{dtype}[{','.join(map(str, shape))}]"


def some_names(names: Sequence[object], limit: int = 3) -> str:
    """List the first few names: `a, b, c and 7 more`."""
    shown = ", ".join(printable(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def reason_table(rows: Sequence[tuple[object, object]], limit: int = 20) -> str:
    """Lay out indented lines of a name and its reason, cut off after `limit`."""
    shown = [(printable(name), printable(reason)) for name, reason in rows[:limit]]
    width = min(max((len(name) for name, _ in shown), default=0), 60)
    lines = [f"  {name:<{width}}  {reason}" for name, reason in shown]
    if len(rows) > limit:
        lines.append(f"  ... and {len(rows) - limit:,} more")
    return "\n".join(lines)
