"""Finds the image or video files under a folder, in timm's order. Opens no file."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.format import METADATA, Record
from binfeed.core.doubts import doubt, left_out
from binfeed.core.errors import BinfeedError, describe_os_error
from binfeed.core.names import natural_key
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, shell_word, some_names
from binfeed.data.labels.dataset import Dataset

IMAGE_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif", ".avifs"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    "ICO": (".ico",),
    "PSD": (".psd",),
}
"""The formats that are decoded, by Pillow's names. Its EPS reader, for one, runs another program."""
IMAGE_SUFFIXES = tuple(suffix for suffixes in IMAGE_FORMATS.values() for suffix in suffixes)
ARCHIVE_SUFFIXES, PARQUET_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip"), (".parquet",)
DEMO_MARKER = ".binfeed-demo.txt"

_UNREAD_PICTURES = (
    ".heic",
    ".heif",
    ".jxl",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".dcm",
    ".exr",
    ".hdr",
    ".tga",
    ".svg",
)
_MOST_SHARD_RATIO = 2  # the archive that a folder was unpacked from may still lie in it
_MEMBER_BYTES = 2048  # a tar's headers and padding outweigh a small picture
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "lost+found", "$recycle.bin", "system volume information"}
# What binfeed writes may lie inside the dataset, and a run holds a picture.
_OWN_OUTPUTS = {"batch set": {METADATA}, "bench run": {"report.json", "samples.jsonl"}}


@dataclass(frozen=True)
class FileTree:
    """The files of a dataset, as unlabelled records in timm's order. `noun` says what they are.

    `folders` are those directly in `root`, even if empty. `root` may be a folder inside `archive`.
    With `in_shards`, a source begins with its shard's name, which is no class.
    """

    root: Path
    files: Sequence[Record]
    folders: Sequence[str]
    ignored: Mapping[str, int]
    demo: bool
    noun: str = "image"
    archive: Path | None = None
    in_shards: bool = False

    def unlabelled(self) -> Dataset:
        return Dataset(self.root, self.files, (), self.ignored, self.demo)

    def folder_of(self, source: str) -> str:
        """Give the outermost folder, which may be the source's class, or ""."""
        return source.partition("/")[0] if "/" in source and not self.in_shards else ""

    def way_to(self, folder: Path) -> str:
        """Say what to put on a command line to read only this folder."""
        return (
            f"--split {shell_word(folder.relative_to(self.archive))}" if self.archive else shell_word(folder)
        )


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def holds_no_images(root: Path, ignored: Mapping[str, int]) -> BinfeedError:
    found = ", ".join(counted(count, phrase) for phrase, count in ignored.items())
    return BinfeedError(
        f"{printable(root)} holds no images{f' (only {found})' if found else ''}. "
        f"Give a folder or an archive of {', '.join(IMAGE_FORMATS)} files."
    )


class _Folder(NamedTuple):
    prefix: str  # its path under the root, ready for a name to be added
    ancestors: frozenset[tuple[int, int]]


def walk_images(root: Path) -> FileTree:
    """Find every image file under `root`, of which there must be one. Follows links."""
    if not root.is_dir():
        fault = "is not a folder" if root.exists() else "does not exist"
        raise BinfeedError(f"{printable(root)} {fault}. Give a folder of images.")
    walk = _Walk(root, IMAGE_SUFFIXES)
    if walk.root_output and not walk.images:
        raise BinfeedError(f"{printable(root)} is a {walk.root_output}. Give a folder of images.")
    if not walk.images:
        raise holds_no_images(root, walk.ignored)
    walk.account_for_links("images")
    if walk.hides_shards():
        doubt(
            "unread-archives",
            f"Only the dataset's {counted(len(walk.images), 'loose image')} can be read, and not "
            f"{some_names(sorted(walk.shards))}.",
            "To read those, name one or give them a folder with no loose image",
        )
    elif walk.shards:
        archives = counted(len(walk.shards), "archive")
        left_out(f"Left out {archives} beside the loose images: {some_names(sorted(walk.shards))}.")
    if unread := sorted(walk.unread_pictures):
        pictures = counted(len(unread), "picture")
        left_out(f"Left out {pictures} in a format that is not read: {some_names(unread)}.")
    if walk.demo:
        note(
            "This is only a demonstration: the sample photos are few, and their labels are model-labelled. "
            "Use your own data for an accuracy that means something."
        )
    return walk.tree()


def has_images(root: Path) -> bool:
    """Whether there is an image file under `root`. It says nothing."""
    return bool(_Walk(root, IMAGE_SUFFIXES).images)


def walk_files(root: Path, suffixes: tuple[str, ...], noun: str = "file") -> FileTree:
    """Find the files with these suffixes under `root`, as `walk_images` does. There may be none."""
    walk = _Walk(root, suffixes)
    walk.account_for_links(f"{noun}s")
    return walk.tree(noun)


class _Walk:
    def __init__(self, root: Path, suffixes: tuple[str, ...]) -> None:
        self.root = root
        self._suffixes = suffixes
        self.images: list[Record] = []
        self.ignored: Counter[str] = Counter()
        self.top_folders: set[str] = set()
        self.image_holders: set[str] = set()
        self.output_holders: set[str] = set()
        self.dead_links: list[str] = []
        self.inner_links: list[str] = []
        self.unread_pictures: list[str] = []
        self.repeats: list[str] = []
        self.shards: dict[str, int] = {}  # their sizes
        self.demo = False
        self.root_output: str | None = None
        self._first_seen: dict[tuple[int, int], str] = {}
        # A link to a folder above the root is a loop too, and is not worth walking to find out.
        above = (parent for parent in root.resolve().parents if os.path.exists(parent))
        self._waiting = [_Folder("", frozenset(map(_identity, above)))]
        while self._waiting:
            self._visit(self._waiting.pop())

    def tree(self, noun: str = "image") -> FileTree:
        images = sorted(self.images, key=lambda image: natural_key(image.source))
        folders = sorted(self.top_folders - (self.output_holders - self.image_holders), key=natural_key)
        return FileTree(self.root, images, folders, dict(sorted(self.ignored.items())), self.demo, noun)

    def hides_shards(self) -> bool:
        """Whether the archives hold far more than the loose images, which may then be only previews."""
        packed_bytes = sum(image.size + _MEMBER_BYTES for image in self.images)
        outweigh = sum(self.shards.values()) > _MOST_SHARD_RATIO * packed_bytes
        return outweigh or len(self.shards) >= len(self.images)

    def account_for_links(self, things: str) -> None:
        if dead := sorted(self.dead_links):
            left_out(f"Left out {counted(len(dead), 'broken link')}: {some_names(dead)}.")
        if inner := sorted(self.inner_links):
            links = counted(len(inner), "link")
            left_out(f"Left out {links} to a folder that is read under its own name: {some_names(inner)}.")
        if repeats := sorted(self.repeats):
            finding = f"Links lead to one folder twice, so its {things} count twice: {some_names(repeats)}."
            doubt("repeated-folder", finding, "Remove one of the links")

    def _visit(self, folder: _Folder) -> None:
        path = self.root / folder.prefix
        try:
            identity = _identity(path)
            if identity in folder.ancestors:
                raise self._loop(folder.prefix)
            with os.scandir(path) as listing:
                entries = list(listing)
        except OSError as error:
            raise BinfeedError(f"Cannot list {printable(path)}: {describe_os_error(error)}") from error
        if self._is_own_output(folder.prefix, {entry.name for entry in entries}):
            return
        images_before = len(self.images)
        ancestors = folder.ancestors | {identity}
        for entry in entries:
            self._add(entry, folder.prefix, ancestors)
        if len(self.images) > images_before:
            self.image_holders.add(folder.prefix.partition("/")[0])
            if (first := self._first_seen.setdefault(identity, folder.prefix)) != folder.prefix:
                self.repeats.append(" = ".join(sorted((first, folder.prefix))))

    def _is_own_output(self, prefix: str, names: set[str]) -> bool:
        for phrase, telltales in _OWN_OUTPUTS.items():
            if telltales <= names:
                if not prefix:
                    self.root_output = phrase
                    return phrase != "batch set"  # by default, preprocess-volo writes among the images
                self.ignored[phrase] += 1
                self.output_holders.add(prefix.partition("/")[0])
                return True
        return False

    def _add(self, entry: os.DirEntry[str], prefix: str, ancestors: frozenset[tuple[int, int]]) -> None:
        source = prefix + entry.name
        name = entry.name.lower()
        if source == DEMO_MARKER:
            self.demo = True
            return
        if is_hidden(name):
            self.ignored["hidden or system file"] += 1
            return
        try:
            status = entry.stat()
        except OSError as error:
            self._add_unreachable(source, error)
            return
        if stat.S_ISREG(status.st_mode) and name.endswith(self._suffixes):
            self.images.append(Record(source, None, status.st_size, status.st_mtime_ns))
        elif entry.is_symlink() and self._is_walked(entry, ancestors):
            self.inner_links.append(source)
        elif stat.S_ISDIR(status.st_mode):
            self._waiting.append(_Folder(f"{source}/", ancestors))
            if not prefix:
                self.top_folders.add(source)
        else:
            self.ignored["image" if name.endswith(IMAGE_SUFFIXES) and entry.is_file() else "other file"] += 1
            if name.endswith(ARCHIVE_SUFFIXES + PARQUET_SUFFIXES):
                self.shards[source] = status.st_size
            elif name.endswith(_UNREAD_PICTURES):
                self.unread_pictures.append(source)

    def _is_walked(self, link: os.DirEntry[str], ancestors: frozenset[tuple[int, int]]) -> bool:
        """Whether a link leads to a folder that the walk reaches without it. A loop is refused later."""
        if not link.is_dir() or _identity(target := Path(link.path).resolve()) in ancestors:
            return False
        root = self.root.resolve()
        return target.is_relative_to(root) and not any(map(is_hidden, target.relative_to(root).parts))

    def _add_unreachable(self, source: str, error: OSError) -> None:
        if source.lower().endswith(self._suffixes):
            # Still a sample, so that reading it reports it as broken.
            self.images.append(Record(source, None, 0, 0))
        elif error.errno == errno.ELOOP:
            raise self._loop(source) from error
        elif error.errno in (errno.ENOENT, errno.ENOTDIR):
            self.ignored["broken link"] += 1
            self.dead_links.append(source)
            if "/" not in source and "." not in source:
                self.top_folders.add(source)  # perhaps a class, on a disk that is not mounted
        else:
            path = printable(self.root / source)
            raise BinfeedError(f"Cannot list {path}: {describe_os_error(error)}") from error

    def _loop(self, source: str) -> BinfeedError:
        path = printable(self.root / source)
        return BinfeedError(f"{path} is a link loop: it leads back to where it lies. Remove the link.")


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
