"""The --out-path file: a broken file's path a line, and no file when all is well."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from binfeed.batches.format import new_checksum
from binfeed.batches.manifest import file_checksum
from binfeed.core.errors import BinfeedError
from binfeed.core.files import cache_folder, write_lines, writing
from binfeed.core.progress import warn
from binfeed.core.text import counted, some_names
from binfeed.labels.dataset import Dataset
from binfeed.labels.tree import IMAGE_SUFFIXES
from binfeed.video.entries import VIDEO_SUFFIXES

DEFAULT = Path("brokenfiles.log")

_LISTED_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".bin")
_LONGEST_LINE = 4096


class OutPath:
    """Whatever would keep the list from being written is found before the work."""

    def __init__(self, given: Path | None, inputs: Iterable[Path]) -> None:
        self._is_default = given is None
        self._path = given or DEFAULT
        self._real = Path(os.path.realpath(self._path))
        self._is_wanted = self._real != Path(os.devnull)
        self._obstacle: str | None = None
        if not self._is_wanted:
            return
        if not self._real.parent.is_dir():
            raise BinfeedError(
                f"Cannot write {self._path}: its folder does not exist. Make the folder first."
            )
        if self._path.exists() and not self._path.is_file():
            self._refuse("it is a folder or a device")
        elif str(self._real) in map(os.path.realpath, inputs):
            self._refuse("it is one of this command's inputs")
        elif not os.access(self._real.parent, os.W_OK):
            self._refuse("its folder cannot be written to")

    def keep_clear_of(self, dataset: Dataset, *, whole_root: bool) -> None:
        """Without `whole_root`, the root may be as wide as `/`, and only the samples' folders count."""
        if not self._is_wanted:
            return
        in_root = whole_root and self._real.is_relative_to(os.path.realpath(dataset.root))
        if in_root or str(self._real.parent) in _sample_folders(dataset):
            self._refuse("it would lie inside the dataset, which verify-dataset never changes")
        elif self._real.is_file() and not _is_earlier_list(self._real, dataset.root):
            self._refuse("a file is there that verify-dataset is not known to have written")

    def _refuse(self, obstacle: str) -> None:
        """A default that nobody chose is no reason to leave the dataset unchecked."""
        if not self._is_default:
            raise BinfeedError(f"Cannot write {self._path}: {obstacle}. Give another --out-path.")
        self._obstacle = self._obstacle or obstacle

    def store(self, paths: Sequence[str]) -> Path | None:
        """Returns the file, if there now is one."""
        if self._obstacle and paths:
            warn(f"{self._path} was not written: {self._obstacle}. Give another --out-path.")
        if self._obstacle or not self._is_wanted:
            return None
        if unfit := [path for path in paths if not _fits_a_line(path)]:
            names = f"{counted(len(unfit), 'name')} with a line break: {some_names(unfit)}"
            warn(f"{self._path} cannot hold {names}. --json gives every name.")
        if not (lines := list(filter(_fits_a_line, paths))):
            with writing(self._path):
                self._real.unlink(missing_ok=True)
            return None
        write_lines(self._path, lines)
        with suppress(OSError, BinfeedError):
            _receipt(self._real).write_text(file_checksum(self._real))
        return self._path


def _fits_a_line(path: str) -> bool:
    return "\n" not in path and "\r" not in path


def _sample_folders(dataset: Dataset) -> set[str]:
    """The folders that hold samples, wherever links lead, and the one that holds them all."""
    names = {os.path.dirname(record.source) for record in dataset.records}
    folders = {os.path.realpath(dataset.root / name) for name in names}
    return folders | {os.path.commonpath(list(folders))} if folders else folders


def _receipt(path: Path) -> Path:
    """The list's form leaves no room for a mark, and a user's own list of images can look just like it."""
    return cache_folder("verify") / new_checksum(os.fsencode(path)).hexdigest()


def _is_earlier_list(path: Path, root: Path) -> bool:
    with suppress(OSError, BinfeedError):
        if _receipt(path).read_text() == file_checksum(path):
            return True
    if path.suffix != DEFAULT.suffix:
        return path.stat().st_size == 0
    # mmpretrain's script leaves no receipt, nor does a run in a container.
    with suppress(OSError), path.open(encoding="utf-8", errors="surrogateescape") as file:
        return _are_sample_paths(iter(lambda: file.readline(_LONGEST_LINE), ""), root)
    return False


def _are_sample_paths(lines: Iterable[str], root: Path) -> bool:
    for line in lines:
        path = Path(line.rstrip("\n"))
        if path.suffix.lower() in _LISTED_SUFFIXES and len(path.parts) > 1:
            continue
        if not (root.name and path.is_relative_to(root) and not any(map(str.isspace, path.name))):
            return False
    return True
