"""Options as the words that give them on a command line, for messages and for commands to repeat."""

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


def option(flag: str, default: Value) -> Value:
    """Declare a dataclass field that `flag` sets. A sequence repeats its flag, and a bool is its flag."""
    return field(default=default, metadata={"flag": flag})


def from_keywords(kind: type[Value], values: Mapping[str, Any]) -> Value:
    """Make a dataclass from the values that a command has for its `option`s, by their keywords."""
    flags = {each.name: each.metadata["flag"] for each in fields(cast(Any, kind)) if each.metadata}
    keywords = {name: flag[2:].removeprefix("no-").replace("-", "_") for name, flag in flags.items()}
    return kind(**{name: values[keyword] for name, keyword in keywords.items() if keyword in values})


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
