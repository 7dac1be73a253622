"""Options as the words that give them on a command line, for messages and for commands to repeat."""

from dataclasses import field, fields
from typing import Any, TypeVar

Value = TypeVar("Value")


def option(flag: str, default: Value) -> Value:
    """Declare a dataclass field that `flag` sets. A sequence repeats its flag, and a bool is its flag."""
    return field(default=default, metadata={"flag": flag})


def given_flags(options: Any) -> dict[str, list[str]]:
    """Give the words for each `option` of a dataclass that is not at its default, by the field's name."""
    given = {}
    for each in fields(options):
        flag, value = each.metadata.get("flag"), getattr(options, each.name)
        values = list(value) if isinstance(value, list | tuple) else [value]
        if flag and values and value != each.default:
            words = [word for item in values for word in (flag, str(item))]
            given[each.name] = [flag] if isinstance(value, bool) else words
    return given


def flag_words(options: Any) -> list[str]:
    return [word for words in given_flags(options).values() for word in words]
