"""Keeps binfeed from replacing a file that it did not write, and from writing among its own inputs."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.text import some_names


class ForeignFileError(BinfeedError):
    """Something that binfeed did not write lies where it would write."""


def require_replaceable(
    paths: Iterable[Path], is_own: Callable[[Path], object], *, what: str, way_out: str
) -> list[Path]:
    """Return those of `paths` that exist, once each is known to be a file that binfeed may replace.

    `is_own` sees only regular files, and gives the format's own proof, such as a mark or a checksum. A file
    that it cannot read is not binfeed's. `what` names one such file: "a contact sheet of binfeed's".
    """
    present = [path for path in paths if os.path.lexists(path)]
    if foreign := [path for path in present if not _is_own_file(path, is_own)]:
        if len(foreign) == 1:
            raise ForeignFileError(f"{foreign[0]} exists, and is not {what}, so it is left alone. {way_out}")
        raise ForeignFileError(
            f"{some_names(foreign)} exist, and none is {what}, so they are left alone. {way_out}"
        )
    return present


def _is_own_file(path: Path, is_own: Callable[[Path], object]) -> bool:
    try:
        return path.is_file() and bool(is_own(path))
    except (OSError, BinfeedError):
        return False


def require_outside(source: Path, output: Path, flag: str) -> None:
    """Refuse an `output` inside `source`. `flag` is the option that chooses the output."""
    if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(source)):
        raise BinfeedError(
            f"{output} lies inside {source}, where what binfeed writes would be taken for input. "
            f"Give {flag} a folder outside it."
        )
