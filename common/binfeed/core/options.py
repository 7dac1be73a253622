"""How an option is declared, once for the shell and for Python, and how its value is checked.

A group of options is a TypedDict whose annotations carry an `Option`. The keyword `max_drop` is the flag
--max-drop. A parser takes the shell's text, a Python value or its own result, and raises ValueError.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from binfeed.core.errors import UsageError

Parser = Callable[[Any], Any]

SETTING = re.compile(r"[^-=/\s][^=/\s]*=")


def text(value: object) -> str:
    words = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)
    if "\0" in words:
        raise ValueError(f"{words!r} holds a null character, which no path or option can.")
    return words


def path(value: object) -> Path:
    return Path(text(value))


def listed(value: object) -> str:
    """Write a Python caller's sequence as the shell takes it, with commas."""
    return ",".join(map(text, _items(value)))


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def number(kind: Callable[[str], Any], is_valid: Callable[[Any], bool], description: str) -> Parser:
    """Make a parser of one int or float. `description` follows "Give" in its error."""

    def parse(value: object) -> Any:
        with suppress(ValueError):
            if is_valid(parsed := kind(listed(value))):
                return parsed
        raise ValueError(f"{value!r}. Give {description}.")

    return parse


def whole_number(low: int, high: float = math.inf) -> Parser:
    upper = f"to {high}" if high < math.inf else "up"
    return number(int, lambda value: low <= value <= high, f"a whole number from {low} {upper}")


def numbers(kind: type, are_valid: Callable[[tuple[Any, ...]], bool], description: str) -> Parser:
    """Make a parser of several numbers, such as 1,8,64 or 3x224x224."""
    return number(
        lambda words: tuple(map(kind, re.split(r"[\s,xX]+", words.strip("[](), ")))), are_valid, description
    )


def setting(example: str) -> Parser:
    def parse(value: object) -> str:
        if not SETTING.match(words := text(value)):
            raise ValueError(f"{words!r} is not KEY=VALUE, such as {example}.")
        return words

    return parse


@dataclass(frozen=True)
class Option:
    """One option. A Literal annotation gives its `choices`, and a bool makes it a switch.

    Attributes:
        shown_default: What the help says applies without it, where that is no `default` value.
        many: Whether its flag may be repeated. Python gives a sequence, a mapping of settings, or one value.
        short: Another flag, such as -o.
    """

    help: str = ""
    metavar: str | None = None
    parse: Parser = text
    default: Any = None
    shown_default: str | None = None
    choices: Collection[str] = ()
    many: bool = False
    is_switch: bool = False
    is_required: bool = False
    short: str | None = None

    def read(self, value: Any) -> Any:
        """Check and convert a value. None is as if it were left out."""
        if value is None:
            return () if self.many else self.default
        if self.is_switch != isinstance(value, bool):
            raise ValueError(f"{value!r}. Give {'True or False' if self.is_switch else 'a value'}.")
        if self.choices and str(value).lower() not in self.choices:
            raise ValueError(f"{value!r} is not one of {', '.join(self.choices)}.")
        if self.is_switch or self.choices:
            return value if self.is_switch else str(value).lower()
        if not self.many:
            return self.parse(value)
        if isinstance(value, Mapping):
            value = [f"{key}={each}" for key, each in value.items()]
        return tuple(map(self.parse, _items(value)))


def declared(keywords: type) -> dict[str, Option]:
    """Give the options of a TypedDict, by keyword."""
    options = {}
    for name, annotation in keywords.__annotations__.items():
        if hasattr(annotation, "__metadata__"):  # Annotated
            kind, option = get_args(annotation)
            if get_origin(kind) is Literal:
                option = replace(option, choices=get_args(kind))
            elif kind is bool:
                option = replace(option, is_switch=True, default=bool(option.default))
            options[name] = option
    return options


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def read_options(keywords: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check what a command was given, and give a value for each of its options."""
    options, values = declared(keywords), {}
    for name in given.keys() - options.keys():
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, options, n=1))
        raise UsageError(f"There is no option {name}.{hint} help() lists them all.")
    for name, option in options.items():
        try:
            values[name] = option.read(given.get(name))
        except ValueError as error:
            raise UsageError(f"Invalid value for {name}: {error}") from None
    return values
