"""verify-dataset's --out-path file: a broken file's path a line, and no file when all is well."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from binfeed.batches.format import new_checksum
from binfeed.batches.manifest import file_checksum
from binfeed.core.errors import BinfeedError
from binfeed.core.files import cache_folder, write_lines, writing
from binfeed.core.ownership import require_replaceable
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.tree import IMAGE_SUFFIXES
from binfeed.data.video.entries import VIDEO_SUFFIXES

BROKEN_FILES = Path("brokenfiles.log")

_LISTED_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".bin", ".npy")
_LONGEST_LINE = 4096
_WAY_OUT = "Give another --out-path."


def require_list_path(path: Path, dataset: Dataset, inputs: Iterable[Path], *, whole_root: bool) -> None:
    """Refuse a path where the list cannot be written, or would do harm.

    Without `whole_root`, the dataset's root may be as wide as `/`, and only its samples' folders count.
    """
    real = Path(os.path.realpath(path))
    in_root = whole_root and real.is_relative_to(os.path.realpath(dataset.root))
    obstacles = {
        "its folder does not exist": not real.parent.is_dir(),
        "it is a folder or a device": path.exists() and not path.is_file(),
        "it is one of this command's inputs": str(real) in map(os.path.realpath, inputs),
        "its folder cannot be written to": not os.access(real.parent, os.W_OK),
        "it would lie inside the dataset, which verify-dataset never changes": (
            in_root or str(real.parent) in _sample_folders(dataset)
        ),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise BinfeedError(f"Cannot write {path}: {obstacle}. {_WAY_OUT}")
    what = "a list that verify-dataset is known to have written"
    require_replaceable([path], lambda _: _is_earlier_list(real, dataset.root), what=what, way_out=_WAY_OUT)


def store_list(path: Path, broken: Sequence[str]) -> Path | None:
    """Write the list, or remove the earlier one if nothing is broken. Return `path` if it now exists."""
    real = Path(os.path.realpath(path))
    if unfit := [name for name in broken if not _fits_a_line(name)]:
        names = f"{counted(len(unfit), 'name')} with a line break: {some_names(unfit)}"
        note(f"{path} cannot hold {names}. --json gives every name.")
    if not (lines := list(filter(_fits_a_line, broken))):
        with writing(path):
            real.unlink(missing_ok=True)
        return None
    write_lines(path, lines)
    with suppress(OSError, BinfeedError):
        _receipt(real).write_text(file_checksum(real))
    return path


def withdraw_list(path: Path, dataset: Dataset) -> None:
    """Delete an earlier list, as a check that finds nothing would. Anyone else's file stays."""
    with suppress(BinfeedError):
        require_list_path(path, dataset, (), whole_root=False)
        store_list(path, ())


def _fits_a_line(name: str) -> bool:
    return "\n" not in name and "\r" not in name


def _sample_folders(dataset: Dataset) -> set[str]:
    """List the folders that hold samples, wherever links lead, and the one that holds them all."""
    names = {os.path.dirname(record.source) for record in dataset.records}
    folders = {os.path.realpath(dataset.root / name) for name in names}
    return folders | {os.path.commonpath(list(folders))} if folders else folders


def _receipt(path: Path) -> Path:
    """Name the cached checksum of a list. The list has no room for a mark, and a user's can look alike."""
    return cache_folder("verify") / new_checksum(os.fsencode(path)).hexdigest()


def _is_earlier_list(path: Path, root: Path) -> bool:
    with suppress(OSError, BinfeedError):
        if _receipt(path).read_text() == file_checksum(path):
            return True
    if path.suffix != BROKEN_FILES.suffix:
        return path.stat().st_size == 0
    # mmpretrain's script leaves no receipt, nor does a run in a container.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE), "")
        return all(_is_sample_path(Path(line.rstrip("\n")), root) for line in lines)


def _is_sample_path(path: Path, root: Path) -> bool:
    if path.suffix.lower() in _LISTED_SUFFIXES and len(path.parts) > 1:
        return True
    return bool(root.name) and path.is_relative_to(root) and not any(map(str.isspace, path.name))
