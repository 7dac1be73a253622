"""What a node must have in common with the machine that planned the work."""

import os
import platform
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Self, TypeVar

import xxhash

_Item = TypeVar("_Item")

_SPOT_CHECKS = 32
_FOLDER = "a folder"


@dataclass(frozen=True)
class NodeRequirements:
    """What work needs of a node: the same `paths`, the same answer from `versions()`, a `writable` folder."""

    paths: Sequence[Path] = ()
    versions: Callable[[], Mapping[str, str]] = dict
    writable: Path | None = None


NO_REQUIREMENTS = NodeRequirements()


def spot_checks(items: Sequence[_Item]) -> Sequence[_Item]:
    """Choose a few items from all over, and the last, which an unfinished copy would lack."""
    return [*items[:: max(1, len(items) // _SPOT_CHECKS)], *items[-1:]]


@dataclass(frozen=True)
class Expectation:
    """The requirements, with the paths' states and the versions as the planning machine found them."""

    needs: NodeRequirements
    working_folder: str
    states: Mapping[Path, str]
    versions: Mapping[str, str]

    @classmethod
    def of(cls, needs: NodeRequirements) -> Self:
        states = {}
        for path in needs.paths:
            try:
                states[path] = _state(path)
            except OSError:  # a broken sample, which the work will name
                continue
        return cls(needs, os.getcwd(), states, _versions(needs))

    def check_node(self) -> str | None:
        """Enter the working folder, so that relative paths hold. Returns what is wrong with this node."""
        try:
            os.chdir(self.working_folder)
        except OSError as error:
            if not all(path.is_absolute() for path in self.states):
                return f"cannot enter {self.working_folder} ({error.strerror}), where relative paths start"
        return self._path_fault() or self._version_fault()

    def _path_fault(self) -> str | None:
        for path, expected in self.states.items():
            try:
                if _state(path) != expected:
                    return f"sees another {path}: its size or time differs"
            except OSError as error:
                return f"cannot see {path} ({error.strerror})"
        if folder := self.needs.writable:
            try:
                tempfile.TemporaryFile(dir=folder, prefix=".").close()
            except OSError as error:
                return f"cannot write to {folder} ({error.strerror})"
        return None

    def _version_fault(self) -> str | None:
        found = _versions(self.needs)
        differences = [
            f"{name} {found.get(name, 'missing')}, not {self.versions.get(name, 'missing')}"
            for name in {**self.versions, **found}
            if found.get(name) != self.versions.get(name)
        ]
        return f"has {'; '.join(differences)}" if differences else None


def _state(path: Path) -> str:
    """Read a file's size and time. Opening it proves the permission, and makes NFS ask its server."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return _FOLDER if stat.S_ISDIR(status.st_mode) else f"{status.st_size} {status.st_mtime_ns}"


def _versions(needs: NodeRequirements) -> dict[str, str]:
    """Give the versions to compare, with a hash of binfeed's code, as two checkouts have one number."""
    package = Path(str(files("binfeed")))
    sources = sorted(package.rglob("*.py"))
    code = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources))[:8]
    ours = {"binfeed": f"{version('binfeed')}+{code}", "numpy": version("numpy"), "CPU": platform.machine()}
    return ours | dict(needs.versions())
