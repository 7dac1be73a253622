"""timm's order of classes and paths: 1, 2, 10, apple, Zebra."""

import re
from functools import lru_cache

_DIGITS = re.compile(r"(\d+)")


def natural_key(text: str) -> str:
    """Sorts as timm's list of texts and numbers does, with ties in plain order, in a fraction of the memory.

    NUL, which no path holds, ends each text; a number then follows its length.
    """
    parts = _DIGITS.split(text.lower())
    parts[1::2] = map(_sortable_number, parts[1::2])
    return f"{''.join(parts)}\0\0{text}"


@lru_cache(maxsize=1 << 15)
def _sortable_number(digits: str) -> str:
    number = str(int(digits))
    return f"\0{chr(len(number))}{number}"
