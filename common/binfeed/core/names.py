"""Decodes users' text files, and compares and sorts the names of their files and classes."""

import logging
import os
import re
import unicodedata
from functools import lru_cache

_UNDECODED = re.compile(r"[\udc80-\udcff]+")
_DIGITS = re.compile(r"(\d+)")
# Control characters that are no white space, and Unicode's default-ignorable ones.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0e-\x1b\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)


def decode_text(data: bytes) -> str:
    return decode(data)[0]


def decode(data: bytes) -> tuple[str, str | None]:
    """Decode bytes as their byte order mark says, else as UTF-8, else as Windows-1252. It never fails.

    Returns the text, and the encoding that was guessed if the bytes are not sound Unicode.
    """
    from bs4 import UnicodeDammit

    logging.getLogger("bs4.dammit").disabled = True  # it logs an empty file as undecodable
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding)
    is_unicode = encoding.startswith("utf-") and not decoded.contains_replacement_characters
    return text, encoding if text and not is_unicode else None


def visible(text: str) -> str:
    """Remove what shows as nothing, such as a zero-width space, and make no-break spaces plain."""
    return _INVISIBLE.sub("", text).replace("\xa0", " ").strip()


def folded(text: str) -> str:
    """Give a name without letter case, Unicode normal form and invisible characters, to compare it.

    A file name's bytes that are not UTF-8 are decoded as they would be in a list, such as verify-dataset's.
    """
    if text.isascii():
        return text.lower()
    text = _UNDECODED.sub(lambda run: decode_text(os.fsencode(run[0])), text)
    return unicodedata.normalize("NFKC", visible(text)).casefold()


def natural_key(text: str) -> str:
    """Give a key that sorts as timm's does, with ties in plain order, in a fraction of the memory.

    NUL, which no path holds, ends each text; a number then follows its length.
    """
    parts = _DIGITS.split(text.lower())
    parts[1::2] = map(_sortable_number, parts[1::2])
    return f"{''.join(parts)}\0\0{text}"


@lru_cache(maxsize=1 << 15)
def _sortable_number(digits: str) -> str:
    number = str(int(digits))
    return f"\0{chr(len(number))}{number}"
