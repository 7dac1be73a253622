"""Keeps other libraries' chatter out of binfeed's output."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def library_logs_hidden() -> Iterator[None]:
    """Hide logs and warnings. What a library or a user's config prints goes to standard error."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
