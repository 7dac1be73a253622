"""Finds CIFAR's files in a folder or a tar archive. An archive is read in place."""

import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, cast, get_args

from binfeed.batches.format import Record
from binfeed.core.errors import BinfeedError, BrokenSampleError, UsageError, require_file
from binfeed.core.text import byte_size, printable, some_names
from binfeed.data.images.packed.members import FOLDER, Tar
from binfeed.data.images.packed.room import Room
from binfeed.data.labels.tree import IMAGE_SUFFIXES
from binfeed.data.sources.options import Split

MAX_BYTES = 2_000_000_000
"""Of all the files together. The official archives hold under 200 MB."""

DOWNLOAD_AGAIN = "Download or copy it again."

_MOST_MEMBERS = 1000
_GZIP_SPACING = 1 << 22
_DATA = re.compile(r"(data_batch_(?:0|[1-9][0-9]{0,5})|test_batch|train|test)(\.bin|\.pkl|)")
_NAMES = re.compile(r"batches\.meta(\.txt)?|meta|(fine|coarse)_label_names\.txt")
_SUFFIXES_BY_RANK = ("", ".bin", ".pkl")
_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_FOLDERS = ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-100-python", "cifar-100-binary")
_CIFAR_100_STEMS = ("train", "test")


@dataclass(frozen=True)
class CifarFile:
    """One of CIFAR's files, in a folder or inside an archive."""

    name: str
    size: int
    mtime_ns: int
    open: Callable[[], IO[bytes]]

    @cached_property
    def stem(self) -> str:
        return self.name.partition(".")[0]

    @property
    def split(self) -> Split:
        return "test" if self.name.startswith("test") else "train"

    @property
    def number(self) -> int | None:
        """The N of `data_batch_N`, or None for any other file."""
        return int(self.stem.rpartition("_")[2]) if self.name.startswith("data_batch_") else None


@dataclass(frozen=True)
class CifarArchive:
    """The CIFAR files of one folder or tar archive.

    `data` are the files of images, in order, and `names` those of class names.
    """

    root: Path
    data: list[CifarFile]
    names: dict[str, CifarFile]
    other_files: int

    @property
    def named_as_cifar_100(self) -> bool:
        return self.data[0].stem in _CIFAR_100_STEMS


def cifar_split(name: str | None) -> Split | None:
    if name not in (None, *get_args(Split)):
        raise UsageError(f"CIFAR has no split {printable(name)}. Give --split train or --split test.")
    return cast(Split | None, name)


def is_cifar(path: Path) -> bool:
    """Whether `path` is CIFAR, by file names. In a tar archive, the first image says that it is not."""
    if not os.path.isdir(path):
        return (
            path.name.lower().endswith(_ARCHIVE_SUFFIXES) and os.path.isfile(path) and _begins_as_cifar(path)
        )
    try:
        entries = _entries(_inner_folder(path))
    except OSError:
        return False  # whoever lists it next reports that
    stems = {match[1] for entry in entries if (match := _DATA.fullmatch(entry.name)) and not entry.is_dir()}
    if stems - set(_CIFAR_100_STEMS):
        return True
    # A folder of images may well hold a file called test or train.pkl.
    known = [bool(_NAMES.fullmatch(entry.name)) for entry in entries if not _DATA.fullmatch(entry.name)]
    return bool(stems) and (any(known) or not (known or any(entry.is_dir() for entry in entries)))


def _tar_with_room(path: Path) -> tuple[Tar, Room]:
    status = path.stat()
    file = Record(path.name, None, status.st_size, status.st_mtime_ns)
    return Tar(path.parent, file, _GZIP_SPACING), Room(path, file.size)


def _begins_as_cifar(path: Path) -> bool:
    tar, room = _tar_with_room(path)
    with suppress(BinfeedError), tar.listing(room) as (members, _):  # the source of archives reports damage
        for name, _, place in islice(members, _MOST_MEMBERS):
            if place != FOLDER and name.lower().endswith((*IMAGE_SUFFIXES, ".tar")):
                return False
            if place != FOLDER and _is_cifar_name(name.rpartition("/")[2]):
                return True
    return False


def open_archive(path: Path) -> CifarArchive:
    """Find the CIFAR files in a folder or a tar archive, and refuse one that has none or mixes two kinds."""
    if os.path.isdir(path):
        root = _inner_folder(path)
        members, file_count = _folder_members(root)
    else:
        require_file(path, "The dataset", "Give CIFAR's folder, or its .tar.gz.")
        root, (members, file_count) = path, _tar_members(path)
    names = {member.name: member for member in members if _NAMES.fullmatch(member.name)}
    # One form only, so that a subset written beside its source is not read with it.
    for suffix in _SUFFIXES_BY_RANK:
        if data := [each for each in members if each.name == each.stem + suffix and each.name not in names]:
            break
    else:
        raise BinfeedError(
            f"{printable(path)} holds no CIFAR files, such as data_batch_1, test_batch.bin or train. "
            "Give CIFAR's own folder or .tar.gz."
        )
    if len({each.stem in _CIFAR_100_STEMS for each in data}) > 1:
        raise BinfeedError(
            f"{printable(path)} mixes CIFAR-10's and CIFAR-100's files. Give each a folder of its own."
        )
    data.sort(key=lambda member: (member.split == "test", member.number or 0))
    return CifarArchive(root, data, names, file_count - len(data) - len(names))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


def _inner_folder(folder: Path) -> Path:
    """Step into the dataset's folder, if `folder` holds it alone, as torchvision's `root` does."""
    names = [entry.name for entry in _entries(folder) if not entry.name.endswith(_ARCHIVE_SUFFIXES)]
    return folder / names[0] if len(names) == 1 and names[0] in _FOLDERS else folder


def _is_cifar_name(name: str) -> bool:
    return bool(_DATA.fullmatch(name) or _NAMES.fullmatch(name))


def _open_file(path: str) -> IO[bytes]:
    return open(path, "rb")


def _folder_members(folder: Path) -> tuple[list[CifarFile], int]:
    """Give the folder's CIFAR files, and the count of all its files."""
    files = [entry for entry in _entries(folder) if not entry.is_dir()]
    members = []
    for entry in (entry for entry in files if _is_cifar_name(entry.name)):
        status = entry.stat()
        if not entry.is_file():
            raise BinfeedError(f"{printable(entry.path)} is a pipe or a device. Put the file itself there.")
        opener = partial(_open_file, entry.path)
        members.append(CifarFile(entry.name, status.st_size, status.st_mtime_ns, opener))
    _require_small(folder, (member.size for member in members))
    return members, len(files)


def _tar_members(path: Path) -> tuple[list[CifarFile], int]:
    """Read the archive's CIFAR files into memory. Gives them, and the count of all its files."""
    if not path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        raise BinfeedError(
            f"{printable(path)} is no folder or .tar.gz. Give CIFAR's whole folder or archive."
        )
    found: dict[PurePosixPath, CifarFile] = {}
    tar, room = _tar_with_room(path)
    sizes = []
    try:
        with tar.listing(room) as (members, _):
            for count, (member, size, place) in enumerate(members):
                if count == _MOST_MEMBERS:
                    raise BinfeedError(
                        f"{printable(path)} has over {count:,} files. Give CIFAR's own archive."
                    )
                name = PurePosixPath(member)
                if place == FOLDER or name.name.startswith("."):
                    continue
                sizes.append(size)
                if _is_cifar_name(name.name):
                    _require_small(path, sizes)
                    room.take(size)
                    opener = partial(io.BytesIO, tar.read(place, size))
                    found[name] = CifarFile(name.name, size, tar.file.mtime_ns, opener)
    except BrokenSampleError as error:
        raise BinfeedError(f"{printable(path)} cannot be read: {error}. {DOWNLOAD_AGAIN}") from error
    folders = sorted({name.parent for name in found if _DATA.fullmatch(name.name)})
    if len(folders) > 1:
        raise BinfeedError(
            f"{printable(path)} holds CIFAR files in several folders: {some_names(folders)}. "
            "Unpack it, and give one."
        )
    return [member for name, member in found.items() if name.parent in folders], len(sizes)


def _require_small(path: Path, sizes: Iterable[int]) -> None:
    if (total := sum(sizes)) > MAX_BYTES:
        raise BinfeedError(
            f"{printable(path)} holds {byte_size(total)} or more, and CIFAR is read into memory, up to "
            f"{byte_size(MAX_BYTES)}. Check that it is CIFAR."
        )
