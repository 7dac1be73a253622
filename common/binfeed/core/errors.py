"""Failures that are expected, and so are shown without a traceback."""

import errno


class BinfeedError(Exception):
    """Bad data or a failed run. The message names the thing, the cause and the way out."""


class UsageError(BinfeedError):
    """Options that are wrong whatever the data."""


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
    """The cause of an operating system error, and the way out."""
    return f"{error.strerror or error}. {_WAYS_OUT.get(error.errno or 0, 'Check the path.')}"
