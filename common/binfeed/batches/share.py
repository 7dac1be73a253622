"""A shard's share of a set, and what it reports when others have yet to write theirs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Shard(NamedTuple):
    """The `number`th of `total` runs, from 0, that write one set between them."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def share(self, file_count: int) -> range:
        """Give the indices of its files. With more shards than files, some have none."""
        return range(self.number * file_count // self.total, (self.number + 1) * file_count // self.total)


@dataclass
class ShareWritten(Exception):  # noqa: N818
    """Raised when a shard is done but the set is not. It is no failure, but skips what needs a whole set.

    `waiting_for` are the shards whose files are not done. If there are none, one is still at work.
    """

    folder: Path
    shard: Shard
    files_written: int
    file_count: int
    files_left: int
    waiting_for: Sequence[int]
