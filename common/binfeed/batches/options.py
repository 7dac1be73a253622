"""How a set is to be written, and what came of it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from binfeed.batches.format import Contents
from binfeed.batches.reader import BatchSet
from binfeed.batches.share import Shard
from binfeed.batches.subset import Subset
from binfeed.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How a set is to be written.

    `existing` is for a set that is in the folder already: "keep" resumes it and refuses if anything changed,
    "refresh" replaces it if anything changed, and "overwrite" always replaces it.

    `made_by` names the command, and is recorded in the set. It is None for those that preprocess a dataset
    into a folder of the user's choice. "refresh" needs it, and changes only a set that records the same.

    `subset` is applied to a dataset by sources/selection.py. The writer only records it.
    `ray` is the address of a cluster to do the work. With a `shard`, writing may end in `ShareWritten`.
    """

    workers: int | None = None
    on_error: Literal["stop", "skip"] = "stop"
    exclude: Collection[str] = ()
    existing: Literal["keep", "refresh", "overwrite"] = "keep"
    made_by: str | None = None
    subset: Subset | None = None
    ray: str | None = None
    shard: Shard | None = None

    def __post_init__(self) -> None:
        if self.shard is None:
            return
        if self.ray:
            raise UsageError("--shard and --ray are two ways to spread one set over machines. Choose one.")
        if self.on_error == "skip":
            raise UsageError(
                "--on-error skip does not go with --shard: a sample that one shard left out would move the "
                "rows of the others. Run verify-dataset first, and give its list to every shard as --exclude."
            )
        if self.existing != "keep":
            raise UsageError(
                "--overwrite does not go with --shard: each shard would delete what the others have written. "
                "Remove the old set before the shards start, or choose another output folder."
            )


@dataclass(frozen=True)
class Written:
    """A finished set. With `finished_now`, this run wrote its manifest, even if `files_written` is 0."""

    batch_set: BatchSet
    contents: Contents
    files_written: int
    finished_now: bool = False
