"""Keeps other libraries' chatter out of binfeed's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_CAUSE = 400


@contextmanager
def library_logs_hidden() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def first_line(error: BaseException) -> str:
    """The gist of an error whose message may run to pages."""
    line = str(error).strip().partition("\n")[0].rstrip(". ")
    return line[:_LONGEST_CAUSE] or type(error).__name__
