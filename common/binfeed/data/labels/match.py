"""Finds the source that a listed name means."""

import os
import posixpath
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from binfeed.core.names import folded


class _Index:
    """Sources by the folded stem of a `part` of each. Few share one, so only those cost a list."""

    def __init__(self, sources: Iterable[str], part: Callable[[str], str]) -> None:
        self._part = part
        self._first: dict[str, str] = {}
        self._shared: dict[str, list[str]] = {}
        for source in sources:
            stem = _stem(folded(part(source)))
            if (first := self._first.setdefault(stem, source)) != source:
                self._shared.setdefault(stem, [first]).append(source)

    def find(self, stem: str) -> list[str]:
        return self._shared.get(stem) or ([self._first[stem]] if stem in self._first else [])

    def lookup(self, name: str) -> list[str]:
        """Find a name with its extension, or else without. Of several, prefer the same letter case."""
        key, part = folded(name), self._part
        found = [source for source in self.find(_stem(key)) if folded(part(source)) == key] or self.find(key)
        if len(found) > 1:
            return [source for source in found if name in (part(source), _stem(part(source)))] or found
        return found


class SourceMatcher:
    """Finds listed names among `sources`, which are POSIX paths under `root`.

    With `any_root`, a listed path may begin with any folders.
    """

    noun = "file"

    def __init__(self, root: Path, sources: Iterable[str], *, any_root: bool = False) -> None:
        self.root = root
        self._sources = dict.fromkeys(sources)
        self._any_root = any_root
        spellings = (root, Path(os.path.abspath(root)), root.resolve())
        self._prefixes = tuple(f"{path.as_posix().rstrip('/')}/" for path in spellings)
        self._root_names = {folded(path.name) for path in spellings if path.name}

    @cached_property
    def hash_names(self) -> tuple[str, ...]:
        """The beginnings of lines that name a source and look like comments."""
        names = (name for source in self._sources if "#" in source for name in (source, _file_name(source)))
        return tuple({_stem(name) for name in names if name.startswith("#")})

    def matches(self, name: str) -> list[str]:
        """Find the sources that fit best. The name is usable only if there is exactly one."""
        if name in self._sources:
            return [name]
        if "\\" in name:  # a Linux name may hold one
            for prefix in self._prefixes:
                if (path := name.removeprefix(prefix)) in self._sources:
                    return [path]
        paths = self._readings(name) if "/" in name or "\\" in name else [name]
        for path in paths:
            if path in self._sources:
                return [path]
        if "/" not in paths[0]:
            found = self._by_file_name.lookup(paths[0])
            return found if len(found) < 2 else [source for source in found if "/" not in source] or found
        return next((found for path in paths if (found := self._by_path.lookup(path))), [])

    def source_for(self, name: str) -> str:
        """Name a listed file that is not among the sources."""
        path = _tidy(name)
        return next((path[len(prefix) :] for prefix in self._prefixes if path.startswith(prefix)), path)

    def namesakes(self, name: str) -> list[str]:
        """Find the sources with this file name, in any folder and with any extension."""
        return self._by_file_name.find(_stem(folded(_file_name(_tidy(name)))))

    def rate(self, cell: str, suffixes: tuple[str, ...]) -> int:
        """Rate how surely a cell names a file. A number may fit one by chance, so a suffix counts too."""
        rating = 2 if cell and self.matches(cell) else 0
        return rating + 1 if cell.lower().endswith(suffixes) else rating

    def _readings(self, name: str) -> list[str]:
        """List the sources that a path may mean. Under `val`, `val/cat/1.jpg` may mean `cat/1.jpg`."""
        path = _tidy(name)
        if "/" not in path:
            return [path]
        readings = [path, *(path[len(prefix) :] for prefix in self._prefixes if path.startswith(prefix))]
        parts = path.split("/")
        for index, part in enumerate(parts[:-1], 1):
            if self._any_root or not part or folded(part) in self._root_names:
                readings.append("/".join(parts[index:]))
        return readings

    @cached_property
    def _by_path(self) -> _Index:
        return _Index(self._sources, str)

    @cached_property
    def _by_file_name(self) -> _Index:
        return _Index(self._sources, _file_name)


def _tidy(name: str) -> str:
    path = name.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _stem(path: str) -> str:
    stem, dot, suffix = path.rpartition(".")
    return stem if dot and "/" not in suffix else path
