"""Doubts about labels that an option settles. They stop a command, and verify-dataset collects them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from binfeed.core.doubts import DoubtError

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def unsettled(message: str) -> None:
    """Stop the command with a message that names the option, unless doubts are being collected."""
    if (messages := _collected.get()) is None:
        raise DoubtError(message)
    messages.append(message)


@contextmanager
def collecting_unsettled() -> Iterator[list[str]]:
    """Yield a list that gets the messages. If it gets any, the labels that were listed must not be used."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)
