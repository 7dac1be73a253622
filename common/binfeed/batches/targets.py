"""A set's own copies of its masks or target pictures, by which it is scored without its dataset."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from binfeed.batches.batch_file import sync_files
from binfeed.batches.format import TARGETS, Record
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.files import replacing, writing
from binfeed.core.sample import CHECKSUM, Target, TargetFile
from binfeed.core.target_files import target_bytes


def in_set(folder: Path, target: Target | None) -> Target | None:
    """Point a target that is a file at the copy in the set at `folder`."""
    if isinstance(target, TargetFile):
        return replace(target, path=folder.absolute() / TARGETS / target.checksum)
    return target


def store_targets(folder: Path, records: Iterable[Record]) -> None:
    """Copy the targets' files that the set lacks, and wait until they are on the disk."""
    names = []
    for source, target, *_ in records:
        if isinstance(target, TargetFile) and not (path := folder / TARGETS / target.checksum).exists():
            try:
                data = target_bytes(target)
            except BrokenSampleError as error:
                raise BinfeedError(f"{source}: {error.reason}. Put it back, and repeat this.") from error
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(data)
            names.append(path.name)
    if names:
        sync_files(folder / TARGETS, names)


def stored_targets(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in (folder / TARGETS).iterdir() if re.fullmatch(CHECKSUM, path.name)]
    return []
