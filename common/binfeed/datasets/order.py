"""timm's order of classes and paths: 1, 2, 10, apple, Zebra."""

import re

_DIGITS = re.compile(r"\d+")


def natural_key(text: str) -> str:
    """Sorts as timm's list of texts and numbers does, with ties in plain order, in a fraction of the memory.

    NUL, which no path holds, ends each text; a number then follows its length.
    """
    return f"{_DIGITS.sub(_sortable_number, text.lower())}\0\0{text}"


def _sortable_number(digits: re.Match[str]) -> str:
    number = str(int(digits[0]))
    return f"\0{chr(len(number))}{number}"
