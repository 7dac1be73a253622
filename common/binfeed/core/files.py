"""Files that appear whole or not at all, and the folder for caches."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from binfeed.core.errors import BinfeedError, describe_os_error

_DRAFT = ".binfeed-{}.draft"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an operating system error into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise BinfeedError(f"Cannot write {path}: {describe_os_error(error)}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` when the block ends well. Links are followed."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise BinfeedError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    target = Path(os.path.realpath(path)) if os.path.islink(path) else path
    draft = target.parent / _DRAFT.format(os.urandom(6).hex())
    try:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def abandoned_drafts(folder: Path) -> list[Path]:
    """List what a killed `replacing` left in a folder. The caller must be the only writer."""
    return list(folder.glob(_DRAFT.format("*")))


def sync_folder(folder: Path) -> None:
    """Make the renames and deletions in a folder outlast a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write a UTF-8 text file atomically. Undecodable bytes in file names are written back as they were."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="surrogateescape") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=1, allow_nan=False)])


def files_sha256(paths: Iterable[Path]) -> str:
    """Hash the files' bytes, one file after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def cache_folder(name: str) -> Path:
    """Make a writable cache folder: in $BINFEED_CACHE, else the user's cache, else the temporary folder."""
    if chosen := os.environ.get("BINFEED_CACHE"):
        folder = Path(chosen, name)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "binfeed", name)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = _private_temporary_folder() / name
    folder.mkdir(exist_ok=True)
    return folder


def _private_temporary_folder() -> Path:
    """Make a temporary folder that no other user could have prepared, since caches hold compiled code."""
    folder = Path(tempfile.gettempdir(), f"binfeed-{os.getuid()}")
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise BinfeedError(f"Others can write to {folder}. Set BINFEED_CACHE to a folder of your own.")
    return folder
