"""Whether a batch file on disk is the one that was written."""

from pathlib import Path

from binfeed.batches.format import BatchFile, Settings, new_checksum
from binfeed.errors import BrokenSampleError
from binfeed.execution import stop_if_cancelled

_READ_BYTES = 1 << 20

WRONG_CHECKSUM = "its checksum is not the one that was written"
REPAIR = "Copy the set again, or delete the bad files and repeat the command that made it."


def size_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    try:
        size = (folder / file.name).stat().st_size
    except FileNotFoundError:
        return BrokenSampleError("missing", "missing")
    except OSError as error:
        return _unreadable(error)
    expected = settings.file_bytes(file)
    if size == expected:
        return None
    kind = "truncated" if size < expected else "damaged"
    return BrokenSampleError(kind, f"{kind}: {size:,} bytes, not {expected:,}")


def content_fault(folder: Path, settings: Settings, file: BatchFile) -> BrokenSampleError | None:
    """`size_fault`, and then the checksum."""
    if fault := size_fault(folder, settings, file):
        return fault
    checksum = new_checksum()
    try:
        with (folder / file.name).open("rb", buffering=0) as stream:
            while block := stream.read(_READ_BYTES):
                stop_if_cancelled()
                checksum.update(block)
    except OSError as error:
        return _unreadable(error)
    if checksum.hexdigest() != file.checksum:
        return BrokenSampleError("damaged", f"damaged: {WRONG_CHECKSUM}")
    return None


def _unreadable(error: OSError) -> BrokenSampleError:
    return BrokenSampleError("unreadable", f"unreadable: {error.strerror}")
