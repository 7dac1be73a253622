"""Lists and reads the members of a tar archive in place, and holds what zip archives share with it.

Tar headers are parsed here. `tarfile` takes as long for one as it takes to decode a small picture, and it
stops without a word at a damaged header, or where an archive is cut between two members.
"""

import os
import posixpath
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.images.file import opened, require_small, truncated
from binfeed.images.packed.room import ENTRY_BYTES, Room, require_room
from binfeed.labels.imagenet import is_wnid

FOLDER, NOWHERE = -1, -2
"""The places of a folder, and of a link that leads to no file in the archive."""

_BLOCK = 512
_END = bytes(_BLOCK)
_MOST_METADATA_BYTES = _MOST_PADDING_BYTES = 4 << 20
_GZIP_MAGIC, _GZIP_WINDOW = b"\x1f\x8b", 31
_MOST_LINK_HOPS = 8
_PAX_KEYS = (b"path", b"linkpath", b"size", b"GNU.sparse.major", b"GNU.sparse.size")
_ADLER_MODULUS = 65521
_FILE, _HARD_LINK, _SOFT_LINK, _DIRECTORY = b"0125"
_NEAR_BYTES, _NEAR_AHEAD, _FAR_AHEAD = 1 << 12, 1 << 16, 1 << 11

_thread = threading.local()


Member = tuple[str, int, int]
"""A name, a size and a place."""

Read = Callable[[int, int], bytes]
"""Gives the bytes at a place, of a size."""


def tidy_name(name: str) -> str:
    """Give a member the relative name that unpacking would."""
    if "/." in (framed := f"/{name}/") or "//" in framed:
        return posixpath.normpath(f"/{name.lstrip('/')}")[1:]
    return name


def member_text(field: bytes) -> str:
    """Read a name as the file system would after unpacking."""
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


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
        """Give the members, which raise BrokenSampleError at damage, and a quick way to read the latest."""
        with opened(self.root, self.file) as descriptor:
            read = _reading_ahead(partial(self._bytes, descriptor))
            yield _tar_members(read, room), read


def _reading_ahead(read: Read) -> Read:
    """Serve the reads of small members and their headers from one larger read."""
    start, data = 0, b""

    def buffered(offset: int, size: int) -> bytes:
        nonlocal start, data
        at = offset - start
        if at < 0 or at + size > len(data):
            kept = data[at:] if at >= 0 else b""
            ahead = _NEAR_AHEAD if at < len(data) + _NEAR_BYTES else _FAR_AHEAD
            start, at, data = offset, 0, kept + read(offset + len(kept), size + ahead)
        return data[at : at + size]

    return buffered


def _tar_members(
    read: Read, room: Room, offset: int = 0, folder: str = "", stop: int | None = None
) -> Iterator[Member]:
    """Yield the members from `offset` on. `folder` stands for an inner tar, which ends at `stop`."""
    files: dict[str, Member] = {}
    links: dict[str, str] = {}
    extended: dict[bytes, bytes] = {}
    name = ""
    while (header := read(offset, _BLOCK)) != _END:
        try:
            # Adler-32's lower half is the sum of the bytes, in a tenth of the time of sum().
            if len(header) < _BLOCK or zlib.adler32(header, 0) & 0xFFFF != _sum_for(header[148:156]):
                raise ValueError("checksum")
            kind, size = header[156], _size(header[124:136])
            offset += _BLOCK
            if kind != _FILE or extended:
                if kind in b"xgLK":
                    data = read(offset, min(size, _MOST_METADATA_BYTES))
                    extended |= _extended_header(header[156:157], data) if len(data) == size else {}
                    offset += size + -size % _BLOCK
                    continue
                if kind in b"S" or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
                    raise BrokenSampleError("unreadable", "has sparse files: pack it again without --sparse")
                size = 0 if kind in b"123456" else int(extended.get(b"size", size))
            if not 0 <= size < 1 << 50:
                raise ValueError(size)
        except ValueError:
            raise _bad_header(header, offset, name) from None
        path = header[:100]
        if header[345] and header[257:263] == b"ustar\0":
            path = header[345:500].partition(b"\0")[0] + b"/" + path
        name = folder + tidy_name(member_text(extended.get(b"path") or path))
        room.take(ENTRY_BYTES + len(name))
        if kind in (_HARD_LINK, _SOFT_LINK):
            start = posixpath.dirname(name) if kind == _SOFT_LINK else folder
            link = member_text(extended.get(b"linkpath") or header[157:257])
            target = tidy_name(posixpath.join(start, link))
            if target in files:
                yield name, *files.setdefault(name, files[target])[1:]
            else:
                room.take(len(target))
                links[name] = target
        elif kind == _DIRECTORY:
            yield name, 0, FOLDER
        elif name.endswith(".tar") and not folder and is_wnid(posixpath.basename(name)[:-4]):
            # ImageNet's training set
            yield from _tar_members(read, room, offset, f"{name[:-4]}/", offset + size)
        else:
            files[name] = member = name, size, offset
            yield member
        offset += size + -size % _BLOCK
        extended = {}
    yield from linked_members(links, files)
    if stop is not None and offset + _BLOCK > stop:
        raise BrokenSampleError("truncated", f"holds {folder[:-1]}.tar, which is cut short")
    rest = read(offset, min(_MOST_PADDING_BYTES, stop - offset) if stop else _MOST_PADDING_BYTES)
    if len(rest) == _MOST_PADDING_BYTES or rest.strip(b"\0"):
        cause = "zeros stand where a member should begin, as in an unfinished download or joined archives"
        raise BrokenSampleError("damaged", f"damaged at byte {offset:,}: {cause}")


@lru_cache(maxsize=1 << 12)
def _sum_for(checksum: bytes) -> int:
    """Give the sum of a sound header's bytes. The checksum counts its own field as spaces."""
    return (int(checksum.partition(b"\0")[0], 8) + sum(checksum) - sum(b" " * 8)) % _ADLER_MODULUS


@lru_cache(maxsize=1 << 12)
def _size(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else abs(int(field.strip(b" \0") or b"0", 8))


def _extended_header(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    """Read GNU's long name, or pax's records of `LENGTH key=value`, which apply to the next member."""
    if kind != b"x":
        return {} if kind == b"g" else {b"path" if kind == b"L" else b"linkpath": data}
    records, start = {}, 0
    while start < len(data):
        space = data.index(b" ", start)
        start = max(start + int(data[start:space]), space + 1)
        key, _, records[key] = data[space + 1 : start - 1].partition(b"=")
    return {key: records[key] for key in _PAX_KEYS if key in records}


def _bad_header(header: bytes, offset: int, previous: str) -> BrokenSampleError:
    if not offset and header:
        beginning = repr(header[:32].split(b"\n")[0].rstrip(b"\0"))[2:-1]
        return BrokenSampleError("unreadable", f'not a plain or gzipped tar archive (begins "{beginning}")')
    if len(header) < _BLOCK:
        return BrokenSampleError("truncated", f"cut short, at {previous or 'its first member'}")
    return BrokenSampleError("damaged", f"damaged at byte {offset:,}, after {previous or 'its first header'}")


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
            parts += [part] if at >= offset else []
            at += len(part)
            packed += len(data) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            with self._keeping:
                if packed >= self._kept[-1].packed + self._spacing:
                    self._kept.append(_Position(at, packed, inflater.copy()))
        _thread.last = self, _Position(at, packed, inflater)
        return b"".join(parts)
