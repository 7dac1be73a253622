"""Lists and reads the members of a zip archive in place, alike on every Python."""

import bz2
import copy
import errno
import lzma
import os
import posixpath
import stat
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, cast

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError, first_line
from binfeed.data.images.file import opened
from binfeed.data.images.packed.members import (
    FOLDER,
    Member,
    Read,
    linked_members,
    require_readable,
    tidy_name,
)
from binfeed.data.images.packed.room import Room

_UTF_8_FLAG = 0x800
_UNICODE_PATH = 0x7075  # APPNOTE 4.6.9, which zipfile reads only from Python 3.12
_LONGEST_LINK = 4096


class _ThreadsOwnFile(threading.local):
    """Stands for the file that the calling thread has open, so that threads can share a ZipFile.

    Python 3.12.3's zipfile seeks from the file's current position, which no other thread may move.
    """

    descriptor = size = position = 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset lies before its start")
        self.position = position
        return position

    def read(self, count: int = -1) -> bytes:
        left = max(0, self.size - self.position)
        data = os.pread(self.descriptor, left if count < 0 else min(count, left), self.position)
        self.position += len(data)
        return data


_own = _ThreadsOwnFile()


@lru_cache(maxsize=200)
def _directory(root: Path, file: Record) -> zipfile.ZipFile:
    """Read the directory of the archive that this thread has open. The arguments are the cache's key."""
    return zipfile.ZipFile(cast(IO[bytes], _own))


@dataclass
class Zip:
    """The zip archive `file` under `root`. A member's place is its index.

    Listing it fills `dos_names` with the folders' names that are in some code page, and so may be misread.
    """

    root: Path
    file: Record
    dos_names: set[str] = field(default_factory=set)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        with opened(self.root, self.file) as descriptor:
            _own.descriptor, _own.size = descriptor, self.file.size
            yield _directory(self.root.absolute(), self.file)

    @contextmanager
    def listing(self, room: Room) -> Iterator[tuple[Iterator[Member], Read]]:
        yield self._members(room), self.read

    def _members(self, room: Room) -> Iterator[Member]:
        try:
            with self._opened() as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            cause = f"cut short, damaged or no zip archive ({first_line(error)})"
            raise BrokenSampleError("damaged", cause) from error
        files: dict[str, Member] = {}
        links: dict[str, str] = {}
        for index, info in enumerate(infos):
            unicode_name = _unicode_name(info)
            path = (unicode_name or info.orig_filename).partition("\0")[0].replace("\\", "/")
            if not unicode_name:
                self.dos_names.update(folder for folder in path.split("/")[:-1] if not folder.isascii())
            name = tidy_name(path)
            if path.endswith("/"):
                yield name, 0, FOLDER
            elif stat.S_ISLNK(info.external_attr >> 16) and info.file_size <= _LONGEST_LINK:
                room.take(info.file_size)
                target = os.fsdecode(self.read(index, info.file_size))
                links[name] = tidy_name(posixpath.join(posixpath.dirname(name), target))
            else:
                files[name] = member = name, info.file_size, index
                yield member
        yield from linked_members(links, files)

    def read(self, place: int, size: int) -> bytes:
        require_readable(place, size, self.file)
        with self._opened() as archive:
            try:
                return _unpack(archive, archive.infolist()[place])
            except MemoryError:
                raise
            except RuntimeError as error:
                cause = "is encrypted, or compressed in a way that binfeed cannot read: unpack the archive"
                raise BrokenSampleError("unreadable", cause) from error
            except Exception as error:  # each method of compression has errors of its own
                raise BrokenSampleError("damaged", f"damaged in its archive: {first_line(error)}") from error


def _unicode_name(info: zipfile.ZipInfo) -> str | None:
    """Give a member's name, or None if it is stored only in a code page, which zip does not name."""
    if info.flag_bits & _UTF_8_FLAG:
        return info.orig_filename
    stored, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        # The field counts only while it holds the checksum of the stored name.
        if kind == _UNICODE_PATH and length > 5 and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(stored)):
            stored = extra[9 : 4 + length]
        extra = extra[4 + length :]
    with suppress(UnicodeError):
        return stored.decode()  # macOS and Linux write UTF-8 without saying so
    return None


def _unpack(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """Unpack no more than a member's stated size. zipfile sets no such limit for bzip2 and LZMA."""
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(info) as member:
            return member.read(info.file_size)
    as_stored = copy.copy(info)
    as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del as_stored.CRC  # which is of the unpacked bytes
    packed = _unpack(archive, as_stored)
    if info.compress_type == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(packed, info.file_size)
    elif info.compress_type == zipfile.ZIP_LZMA:
        # A .lzma file has the same five bytes of settings, and then a size, here "unknown".
        stream = packed[4:9] + b"\xff" * 8 + packed[9:]
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(stream, info.file_size)
    else:
        raise NotImplementedError(info.compress_type)
    if zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile("its checksum is wrong")
    return data
