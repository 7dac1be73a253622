"""Failures that are expected, and so are shown without a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from binfeed.core.text import printable

MISSING = "missing"
"""The kind of a BrokenSampleError for a file that is not there."""

_LONGEST_CAUSE = 400


class BinfeedError(Exception):
    """Bad data or a failed run. The message names the thing, the cause and the way out."""


class UsageError(BinfeedError):
    """Options that are wrong whatever the data."""


class UnusableSamplesError(BinfeedError):
    """Some samples or list entries are broken, and --on-error or --exclude could leave them out."""


class NoSpaceError(BinfeedError):
    """A batch set would not fit on its disk."""


class SetExistsError(BinfeedError):
    """The output folder holds another set, which --overwrite would replace."""


class BrokenSampleError(BinfeedError):
    """One sample cannot be used. `kind` is a word for programs, and the message is the reason for people."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind = kind
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


_FREE_SPACE = "Free some space, or choose another output folder."
_WAYS_OUT = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the file size limit, or use a smaller batch size.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EPERM: "Change its permissions, or choose another path.",
}


def describe_os_error(error: OSError) -> str:
    """Give the cause of an operating system error, and the way out."""
    return f"{error.strerror or error}. {_WAYS_OUT.get(error.errno or 0, 'Check the path.')}"


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """Raise a fault of the disk, or a lack of memory, as a BinfeedError with a way out."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise BinfeedError(subject + describe_os_error(error)) from error
    except MemoryError as error:
        raise BinfeedError("Out of memory. Use a smaller batch or fewer workers.") from error


def first_line(error: BaseException) -> str:
    """Give the gist of another library's error, whose message may run to pages."""
    line = str(error).strip().partition("\n")[0].rstrip(". ")
    return line[:_LONGEST_CAUSE] or type(error).__name__


def library_fault(error: BaseException) -> str:
    """Describe in one line an error from another library, or from a user's code: `Type: gist`."""
    kind = type(error).__name__
    if isinstance(error, KeyError) and error.args:
        error = LookupError(error.args[0])  # a KeyError would show its message in quotes
    return printable(f"{kind}: {first_line(error)}" if str(error).strip() else kind)


def require_file(path: Path, what: str, way_out: str) -> None:
    """Refuse a path that is not a regular file. `what` begins the sentence: "The checkpoint"."""
    if not path.is_file():
        raise BinfeedError(
            f"{what} {path} {'is not a file' if path.exists() else 'does not exist'}. {way_out}"
        )
