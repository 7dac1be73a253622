"""Doubts, which stop a command unless they are accepted, and the caveats that results then carry.

A doubt is anything that could make a sample, a label, a figure or a verdict wrong. One that an option can
settle, such as --class-map, is an error that names the option. `doubt` is for the others.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note

LEFT_OUT = "left-out"
BLANK_PICTURES = "blank-pictures"
UNREAD_OUTPUTS = "unread-outputs"

_Value = TypeVar("_Value")
_accepted: ContextVar[tuple[str, ...]] = ContextVar("accepted", default=())
_gathering: ContextVar[tuple[list["Caveat"], ...]] = ContextVar("gathering", default=())
_unsettled: ContextVar[list[str] | None] = ContextVar("unsettled", default=None)


@dataclass(frozen=True)
class Caveat:
    """A doubt that was accepted, by its name for --accept, or something `LEFT_OUT`. `text` says what."""

    name: str
    text: str

    def __str__(self) -> str:
        return self.text if self.name == LEFT_OUT else f"Accepted {self.name}: {self.text}"


class DoubtError(BinfeedError):
    """A doubt that was not accepted. It has a `name` if --accept would let it pass."""

    name: str | None = None


def doubt(name: str, finding: str, way_out: str) -> Caveat:
    """Stop the command, unless it was given `--accept name`. Call it on the command's own thread.

    Args:
        name: A few words with hyphens, such as "missing-shards". docs/doubts.md lists them all.
        finding: Whole sentences on what was found. Reports show them beside the verdict.
        way_out: How to mend it, without a full stop: "Download them again".
    """
    if name not in _accepted.get():
        error = DoubtError(f"{finding} {way_out}, or pass --accept {name} to go on.")
        error.name = name
        raise error
    return _keep(Caveat(name, finding))


def unsettled(message: str) -> None:
    """Stop the command at a doubt about labels, whose message names the option that settles it.

    verify-dataset collects these instead, and goes on.
    """
    if (messages := _unsettled.get()) is None:
        raise DoubtError(message)
    messages.append(message)


def left_out(finding: str) -> Caveat:
    """Say what was rightly left out of a dataset, and keep that for its set and reports."""
    return _keep(Caveat(LEFT_OUT, finding))


def _keep(caveat: Caveat) -> Caveat:
    note(str(caveat))
    for caveats in _gathering.get():
        if caveat not in caveats:
            caveats.append(caveat)
    return caveat


def accepted() -> tuple[str, ...]:
    """Give the names that --accept was given."""
    return _accepted.get()


def accept_flags() -> list[str]:
    """Give the words that accept the same doubts, for a command that is printed to be repeated."""
    return [word for name in accepted() for word in ("--accept", name)]


@contextmanager
def accepting(names: Iterable[str]) -> Iterator[None]:
    """Let the doubts of these names pass in the block, besides those that are accepted already."""
    with _set_within(_accepted, tuple(dict.fromkeys([*accepted(), *names]))):
        yield


@contextmanager
def gathering_caveats() -> Iterator[list[Caveat]]:
    """Yield a list that gets each caveat of the block."""
    with _set_within(_gathering, (*_gathering.get(), [])) as lists:
        yield lists[-1]


@contextmanager
def collecting_unsettled() -> Iterator[list[str]]:
    """Yield a list that gets the `unsettled` messages. With any, the listed labels must not be used."""
    messages: list[str] = []
    with _set_within(_unsettled, messages):
        yield messages


@contextmanager
def _set_within(variable: ContextVar[_Value], value: _Value) -> Iterator[_Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
