"""Which of a set's files are whole already, so that an interrupted run can resume.

Each finished file gets a receipt, a line with its name and checksum, in the journal of the run that wrote it.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from binfeed.batches.format import (
    METADATA,
    BatchFile,
    Contents,
    SampleExtras,
    Settings,
    parsing_metadata,
    valid_file_name,
)
from binfeed.batches.manifest import content_fault, size_fault
from binfeed.batches.share import Shard
from binfeed.core.execution.executor import Executor
from binfeed.core.files import write_lines, writing
from binfeed.core.progress import progress

Receipts = dict[str, dict[str, tuple[SampleExtras, ...]]]
"""By file name, the checksums and their samples' extras."""

_GATHERED = "receipts-all.jsonl"
_OF_SHARE = "receipts-shard-{}.jsonl"


class Journal:
    """The file to which one run appends its receipts, from one thread."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METADATA / f"receipts-{os.urandom(6).hex()}.jsonl"

    def record(self, file: BatchFile) -> None:
        with writing(self._path), self._path.open("a", encoding="ascii") as journal:
            journal.write(f"{_line(file)}\n")


def write_share_receipts(folder: Path, shard: Shard, files: Iterable[BatchFile]) -> None:
    """Record that all of a shard's files are on the disk, so that no other shard need read them back."""
    write_lines(folder / METADATA / _OF_SHARE.format(f"{shard.number}-of-{shard.total}"), map(_line, files))


def read_share_receipts(folder: Path) -> Receipts:
    """Read the receipts of the shards that have ended."""
    return _read(sorted((folder / METADATA).glob(_OF_SHARE.format("*"))))


def read_receipts(folder: Path) -> Receipts:
    return _read(journals(folder))


def _read(paths: Iterable[Path]) -> Receipts:
    """Read journals. A torn line is passed over, which only costs its file being written again."""
    receipts: Receipts = {}
    for path in paths:
        with parsing_metadata(path), path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    receipt = json.loads(line)
                    name, checksum = valid_file_name(receipt["file"]), str(receipt["checksum"])
                    extras = tuple(map(dict, receipt.get("facts", ())))
                    receipts.setdefault(name, {})[checksum] = extras
    return receipts


def gather_receipts(folder: Path, files: Iterable[BatchFile]) -> None:
    """Leave one journal in plan order, so that a finished set shows nothing of how it was written."""
    write_lines(folder / METADATA / _GATHERED, map(_line, files))
    for path in journals(folder):
        if path.name != _GATHERED:
            with writing(path):
                path.unlink(missing_ok=True)


def journals(folder: Path) -> list[Path]:
    return sorted((folder / METADATA).glob("receipts-*.jsonl"))


def _line(file: BatchFile) -> str:
    extras = {"facts": file.extras} if file.extras else {}
    return json.dumps({"file": file.name, "checksum": file.checksum} | extras)


def whole_by_size(folder: Path, finished: Contents) -> dict[str, BatchFile]:
    """Find the files of a finished set that have the right size."""
    return {file.name: file for file in finished.files if not size_fault(folder, finished.settings, file)}


def whole_by_receipt(folder: Path, planned: Contents, executor: Executor) -> dict[str, BatchFile]:
    """Find the files that match a receipt. Each is read back, as a power cut may lose only its data."""
    return _read_back(folder, planned.settings, _receipted(folder, planned), executor)


def whole_by_share_receipt(folder: Path, planned: Contents, executor: Executor) -> dict[str, BatchFile]:
    """Find the files that shards have written and synced. Only one whose receipts disagree is read back."""
    receipted = _receipted(folder, planned)
    counts = Counter(file.name for file in receipted)
    sure = (file for file in receipted if counts[file.name] == 1)
    whole = {file.name: file for file in sure if not size_fault(folder, planned.settings, file)}
    return whole | _read_back(
        folder, planned.settings, [file for file in receipted if counts[file.name] > 1], executor
    )


def _receipted(folder: Path, planned: Contents) -> list[BatchFile]:
    """List each planned file, once for each checksum that a receipt gives it."""
    receipts = read_receipts(folder)
    return [
        file._replace(checksum=checksum, extras=extras)
        for file in planned.files
        for checksum, extras in receipts.get(file.name, {}).items()
        if len(extras) in (0, file.rows)
    ]


def _read_back(
    folder: Path, settings: Settings, receipted: Sequence[BatchFile], executor: Executor
) -> dict[str, BatchFile]:
    whole: dict[str, BatchFile] = {}
    with progress("Checking what is written", len(receipted), "files") as advance:

        def collect(file: BatchFile | None) -> None:
            if file:
                whole[file.name] = file
            advance(1)

        executor.map(partial(_if_whole, folder, settings), receipted, collect)
    return whole


def _if_whole(folder: Path, settings: Settings, file: BatchFile) -> BatchFile | None:
    return None if content_fault(folder, settings, file) else file
