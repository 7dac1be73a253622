"""Lists and reads the members of a tar archive in place, and holds what zip archives share with it."""

import os
import posixpath
import tarfile
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from binfeed.batches.class_names import is_wnid
from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.data.images.file import opened, require_small, truncated
from binfeed.data.images.packed.room import ENTRY_BYTES, Room, require_room

FOLDER, NOWHERE = -1, -2
"""The places of a folder, and of a link that leads to no file in the archive."""

_END = bytes(tarfile.BLOCKSIZE)
_MOST_HEADER_BYTES, _MOST_PADDING_BYTES = 1 << 20, 4 << 20
_GZIP_MAGIC, _GZIP_WINDOW = b"\x1f\x8b", 31
_MOST_LINK_HOPS = 8

_thread = threading.local()


Member = tuple[str, int, int]
"""A name, a size and a place."""

Read = Callable[[int, int], bytes]
"""Gives the bytes at a place, of a size."""


def tidy_name(name: str) -> str:
    """Give a member the relative name that unpacking would."""
    name = name.partition("\0")[0]
    if "/." in (framed := f"/{name}/") or "//" in framed:
        return posixpath.normpath(f"/{name.lstrip('/')}")[1:]
    return name


def linked_members(links: Mapping[str, str], files: Mapping[str, Member]) -> Iterator[Member]:
    """Yield each link as the file that it leads to, or as one that is `NOWHERE`."""
    for name in links:
        target = name
        for _ in range(_MOST_LINK_HOPS):
            target = links.get(target, target)
        yield name, *files.get(target, (name, 0, NOWHERE))[1:]


def require_readable(place: int, size: int, archive: Record) -> None:
    """Refuse a dead link, and a member that would take too much memory."""
    if place == NOWHERE:
        raise BrokenSampleError("missing", "missing: a link to nothing in its archive")
    require_small(size)
    require_room("it", size, archive.size, "If you trust the archive, unpack it")


@dataclass
class Tar:
    """The tar archive `file` under `root`, plain or gzipped. A member's place is the offset of its bytes.

    A gzipped one can be entered about every `spacing` bytes.
    """

    root: Path
    file: Record
    spacing: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Tar, (self.root, self.file, self.spacing)

    @cached_property
    def _gzip(self) -> "_Gzip | None":
        with opened(self.root, self.file) as descriptor:
            return _Gzip(self.spacing) if os.pread(descriptor, 2, 0) == _GZIP_MAGIC else None

    def _bytes(self, descriptor: int, offset: int, size: int) -> bytes:
        return (self._gzip.pread if self._gzip else os.pread)(descriptor, size, offset)

    def read(self, place: int, size: int) -> bytes:
        require_readable(place, size, self.file)
        with opened(self.root, self.file) as descriptor:
            data = self._bytes(descriptor, place, size)
        if len(data) < size:
            raise truncated(len(data))
        return data

    @contextmanager
    def listing(self, room: Room) -> Iterator[tuple[Iterator[Member], Read]]:
        """Give the members, which raise BrokenSampleError at damage, and a quick way to read them."""
        with opened(self.root, self.file) as descriptor:
            read = partial(self._bytes, descriptor)
            yield _tar_members(read, room), read


def _tar_members(
    read: Read, room: Room, offset: int = 0, folder: str = "", stop: int | None = None
) -> Iterator[Member]:
    """Yield the members from `offset` on. `folder` stands for an inner tar, which ends at `stop`."""
    files: dict[str, Member] = {}
    links: dict[str, str] = {}
    stream = _HeaderStream(read, offset)
    for info in stream.headers():
        if info.issparse():
            raise BrokenSampleError("unreadable", "has sparse files: pack it again without --sparse")
        name = folder + tidy_name(info.name)
        room.take(ENTRY_BYTES + len(name))
        if info.issym() or info.islnk():
            start = posixpath.dirname(name) if info.issym() else folder
            target = tidy_name(posixpath.join(start, info.linkname))
            if target in files:
                yield name, *files.setdefault(name, files[target])[1:]
            else:
                room.take(len(target))
                links[name] = target
        elif info.isdir():
            yield name, 0, FOLDER
        elif name.endswith(".tar") and not folder and is_wnid(posixpath.basename(name)[:-4]):
            # ImageNet's training set
            yield from _tar_members(
                read, room, info.offset_data, f"{name[:-4]}/", info.offset_data + info.size
            )
        else:
            files[name] = member = name, info.size, info.offset_data
            yield member
    yield from linked_members(links, files)
    _require_only_padding(read, stream.tell(), folder, stop)


class _HeaderStream:
    """The file that tarfile reads headers from, which keeps it from reading a huge one into memory.

    tarfile stops without a word at a damaged header, or where an archive is cut between two members. Only
    the last block that it read tells those from the archive's end.
    """

    def __init__(self, read: Read, offset: int) -> None:
        self._read, self._position = read, offset
        self._bytes_left = _MOST_HEADER_BYTES
        self._last_offset, self._last_block = offset, b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._bytes_left:
            raise BrokenSampleError("damaged", f"damaged at byte {self._position:,}: a header is too long")
        self._bytes_left -= size
        data = self._read(self._position, size)
        self._last_offset, self._last_block = self._position, data[: tarfile.BLOCKSIZE]
        self._position += len(data)
        return data

    def headers(self) -> Iterator[tarfile.TarInfo]:
        """Yield each member's header, and keep none. Raises BrokenSampleError unless the end is reached."""
        name = ""
        try:
            with tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8") as archive:
                while (info := archive.next()) and 0 <= info.size < 1 << 50:
                    archive.members.clear()  # type: ignore[attr-defined]
                    archive.pax_headers = {}
                    self._bytes_left = _MOST_HEADER_BYTES
                    name = info.name
                    yield info
        except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
            raise self._damage(name) from error
        if self._last_block != _END:
            raise self._damage(name)

    def _damage(self, previous: str) -> BrokenSampleError:
        offset, block = self._last_offset, self._last_block
        if block and not offset:
            beginning = repr(block[:32].split(b"\n")[0].rstrip(b"\0"))[2:-1]
            return BrokenSampleError(
                "unreadable", f'not a plain or gzipped tar archive (begins "{beginning}")'
            )
        if block == _END:
            return _stray_zeros(offset)
        if len(block) < len(_END):
            return BrokenSampleError("truncated", f"cut short, at {previous or 'its first member'}")
        return BrokenSampleError(
            "damaged", f"damaged at byte {offset:,}, after {previous or 'its first header'}"
        )


def _require_only_padding(read: Read, offset: int, folder: str, stop: int | None) -> None:
    """Refuse anything but a few more zeros after the first block of them, which ends at `offset`."""
    if stop is not None and offset > stop:
        raise BrokenSampleError("truncated", f"holds {folder[:-1]}.tar, which is cut short")
    rest = read(offset, min(_MOST_PADDING_BYTES, stop - offset) if stop else _MOST_PADDING_BYTES)
    if len(rest) == _MOST_PADDING_BYTES or rest.strip(b"\0"):
        raise _stray_zeros(offset - len(_END))


def _stray_zeros(offset: int) -> BrokenSampleError:
    cause = "zeros stand where a member should begin, as in an unfinished download or joined archives"
    return BrokenSampleError("damaged", f"damaged at byte {offset:,}: {cause}")


class _Position(NamedTuple):
    """A place in a gzip stream: `offset` in what it holds, and `packed` in the file."""

    offset: int
    packed: int
    inflater: "zlib._Decompress"


class _Gzip:
    """Reads a gzip file at any offset, by inflating from the nearest of the states that it has kept."""

    def __init__(self, spacing: int) -> None:
        self._spacing = spacing
        self._kept = [_Position(0, 0, zlib.decompressobj(_GZIP_WINDOW))]
        self._keeping = threading.Lock()

    def pread(self, descriptor: int, size: int, offset: int) -> bytes:
        kept = self._kept[bisect_right(self._kept, offset, key=lambda position: position.offset) - 1]
        owner, last = getattr(_thread, "last", (None, kept))
        _thread.last = None, kept
        is_nearer = owner is self and kept.offset <= last.offset <= offset
        at, packed, inflater = last if is_nearer else kept._replace(inflater=kept.inflater.copy())
        parts = []
        while at < offset + size:
            data = os.pread(descriptor, 1 << 14, packed)
            if inflater.eof:
                if not data.startswith(_GZIP_MAGIC):  # streams may be joined
                    break
                inflater = zlib.decompressobj(_GZIP_WINDOW)
            try:
                part = inflater.decompress(
                    data, min(offset - at, 1 << 20) if at < offset else offset + size - at
                )
            except zlib.error as error:
                raise BrokenSampleError("damaged", f"damaged before byte {packed + len(data):,}") from error
            if not (data or part):
                raise BrokenSampleError("truncated", f"cut short after {packed:,} bytes")
            if at >= offset:
                parts.append(part)
            at += len(part)
            packed += len(data) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            with self._keeping:
                if packed >= self._kept[-1].packed + self._spacing:
                    self._kept.append(_Position(at, packed, inflater.copy()))
        _thread.last = self, _Position(at, packed, inflater)
        return b"".join(parts)
