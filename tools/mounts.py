"""What a container must have mounted for each of the host's paths to mean the same inside it."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SYSTEM_FOLDERS = ("bin", "etc", "lib", "lib64", "sbin", "usr")
_MOST_LINKS = 40  # as in Linux


class Mounts:
    """A container's bind mounts. Each is at its path on the host, so printed paths are true of both."""

    def __init__(self) -> None:
        self._read_only: dict[Path, bool] = {}

    def write(self, folder: Path) -> None:
        """Mount an output folder, writable."""
        folder.mkdir(parents=True, exist_ok=True)  # else Docker would make it, as root
        self._read_only[folder.absolute()] = False

    def read(self, path: Path) -> None:
        """Mount an input read-only, after all calls of `write`. A missing one is the command's to report."""
        if not os.path.exists(path):
            return
        if path.resolve() in self._written():
            raise ValueError(
                f"{path} would be both read-only and written to. Give the input a folder of its own."
            )
        self._read_only[path.absolute()] = True
        if path.is_dir():
            for link in _linked_folders(path.absolute(), depth=2):
                self._read_only[link] = link.resolve() not in self._written()
        else:
            for file in (path.absolute(), path.resolve()):
                if not self.is_written(file.parent):
                    self._read_only.update(dict.fromkeys(_mounted_with(file), True))

    def is_written(self, path: Path) -> bool:
        return any(map(Path(os.path.realpath(path)).is_relative_to, self._written()))

    def _written(self) -> list[Path]:
        return [path.resolve() for path, read_only in self._read_only.items() if not read_only]

    def options(self) -> list[str]:
        """The options for `docker run`."""
        mounts = {path.resolve(): (path.resolve(), read_only) for path, read_only in self._read_only.items()}
        folders = list(mounts)
        for path, read_only in self._read_only.items():
            # A link within a mounted folder works inside too. At the first that is not, a mount stands in.
            for link, spelling in _links_on_the_way(path):
                if not any(map(link.is_relative_to, folders)):
                    mounts[spelling] = (path.resolve(), read_only)
                    break
        return [
            mount_option(source, target, read_only) for target, (source, read_only) in sorted(mounts.items())
        ]


def mount_option(source: Path, target: Path, read_only: bool) -> str:
    """Docker's `--mount` option. It is a row of CSV, so unlike `--volume` it takes any path."""
    row = io.StringIO()
    csv.writer(row).writerow(["type=bind", f"source={source}", f"target={target}", *["readonly"] * read_only])
    return "--mount=" + row.getvalue().removesuffix("\r\n")


def _mounted_with(file: Path) -> list[Path]:
    """What to mount with a file, since weights and base configs lie beside it.

    That is its folder; or, in a home, top-level or system folder, the files that start with its name.
    """
    folder = file.parent.resolve()
    if len(folder.parts) > 2 and folder.parts[1] not in _SYSTEM_FOLDERS and folder != Path.home().resolve():
        return [file.parent]
    with suppress(OSError):
        return [
            other for other in file.parent.iterdir() if other.name.startswith(file.stem) and other.is_file()
        ]
    return []


def _linked_folders(folder: Path, depth: int) -> Iterator[Path]:
    """The links to folders within `folder`, such as data/imagenet/val or the classes of a subset."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_linked = entry.is_symlink() and os.path.isdir(entry)
            if is_linked and not folder.resolve().is_relative_to(Path(entry).resolve()):
                yield Path(entry)
            if depth > 1 and entry.is_dir():
                yield from _linked_folders(Path(entry), depth - 1)


def _links_on_the_way(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each link that opening `path` follows, with the whole path as it is spelled at that point."""
    for _ in range(_MOST_LINKS):
        reached = Path("/")
        for index, part in enumerate(path.parts):
            reached = Path(os.path.normpath(reached / part))
            if reached.is_symlink():
                rest = path.parts[index + 1 :]
                yield reached, Path(os.path.normpath(reached.joinpath(*rest)))
                path = reached.parent.joinpath(os.readlink(reached), *rest)
                break
        else:
            return
