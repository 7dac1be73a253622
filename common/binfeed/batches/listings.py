"""Text files that another tool expects beside a set's files. They appear once the set is whole."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from binfeed.batches.check import file_checksum
from binfeed.batches.format import LISTINGS, new_checksum
from binfeed.batches.plan import Plan
from binfeed.files import write_json, write_lines

Lines = Mapping[str, Sequence[str]]
Listings = Callable[[Plan], Lines]
"""The lines of each file, by its name, in the order of writing."""


def no_listings(plan: Plan) -> Lines:
    return {}


def own_listings(folder: Path) -> frozenset[str]:
    """Those that are still as they were written. One that has been edited belongs to the user."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        recorded = dict(json.loads((folder / LISTINGS).read_bytes()))
        return frozenset(
            entry.name
            for entry in list(os.scandir(folder))
            if entry.name in recorded
            and entry.is_file(follow_symlinks=False)
            and file_checksum(folder / entry.name) == recorded[entry.name]
        )
    return frozenset()


def write_listings(folder: Path, listings: Lines) -> None:
    if not listings:
        return
    # The checksums prove the files ours, so they come first.
    write_json(folder / LISTINGS, {name: _checksum(lines) for name, lines in listings.items()})
    for name, lines in listings.items():
        write_lines(folder / name, lines)


def _checksum(lines: Sequence[str]) -> str:
    return new_checksum("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")).hexdigest()
