"""Since when a set's bytes exist. Outputs from before then cannot be for it.

The time is a file's contents, which a copy keeps, and is not in the manifest, which is the same wherever and
whenever a set is made.
"""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from binfeed.batches.format import CREATED
from binfeed.core.errors import BinfeedError
from binfeed.core.files import cache_folder, write_lines


def write_created(folder: Path, identity: str) -> None:
    """Record the present time, or the first one of a set that is made again with the same bytes.

    The folder's own record tells that. Once the folder is deleted, the cache's does.
    """
    created = _read(folder / CREATED, identity) or datetime.now(UTC)
    with suppress(BinfeedError, OSError):  # a set needs no cache
        cached = cache_folder("sets") / identity
        if not (folder / CREATED).exists():
            created = _read(cached, identity) or created
        _write(cached, identity, created)
    _write(folder / CREATED, identity, created)


def read_created(folder: Path, identity: str) -> datetime | None:
    """Give the time that the set of this identity records, if it does."""
    return _read(folder / CREATED, identity)


def _write(path: Path, identity: str, created: datetime) -> None:
    write_lines(path, [f"{identity} {created.isoformat(timespec='seconds')}"])


def _read(path: Path, identity: str) -> datetime | None:
    with suppress(OSError, ValueError):
        stored, created = path.read_text("ascii").split()
        if stored == identity:
            return datetime.fromisoformat(created)
    return None
