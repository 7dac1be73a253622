"""Whether a batch file on disk is the one that was written."""

import stat
from pathlib import Path

from binfeed.batches.format import BatchFile, Settings, new_checksum
from binfeed.errors import BrokenSampleError
from binfeed.execution import stop_if_cancelled

_READ_BYTES = 1 << 20

WRONG_CHECKSUM = "its checksum is not the one that was written"
REPAIR = "Copy the set again, or delete the bad files and repeat the command that made it."


def size_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    try:
        status = (folder / file.name).lstat()
    except FileNotFoundError:
        return BrokenSampleError("missing", "missing")
    except OSError as error:
        return _unreadable(error)
    if not stat.S_ISREG(status.st_mode):  # a link could lead out of the set
        return BrokenSampleError("damaged", "damaged: a link or a folder, not a plain file")
    size, expected = status.st_size, settings.file_bytes(file)
    if size == expected:
        return None
    kind = "truncated" if size < expected else "damaged"
    return BrokenSampleError(kind, f"{kind}: {size:,} bytes, not {expected:,}")


def content_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    """`size_fault`, and then the checksum."""
    if fault := size_fault(folder, settings, file):
        return fault
    try:
        checksum = file_checksum(folder / file.name)
    except OSError as error:
        return _unreadable(error)
    return None if checksum == file.checksum else BrokenSampleError("damaged", f"damaged: {WRONG_CHECKSUM}")


def file_checksum(path: Path) -> str:
    checksum = new_checksum()
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(_READ_BYTES):
            stop_if_cancelled()
            checksum.update(block)
    return checksum.hexdigest()


def _unreadable(error: OSError) -> BrokenSampleError:
    return BrokenSampleError("unreadable", f"unreadable: {error.strerror}")
