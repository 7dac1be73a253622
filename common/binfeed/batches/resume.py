"""Journals of finished batch files, from which an interrupted run resumes."""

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
    parsing,
    valid_file_name,
)
from binfeed.batches.manifest import content_fault, size_fault
from binfeed.batches.share import Shard
from binfeed.core.files import write_lines, writing
from binfeed.core.progress import progress
from binfeed.execution.executor import Executor

Receipts = dict[str, dict[str, tuple[SampleExtras, ...]]]
"""By file name, the checksums and their facts."""

_GATHERED = "receipts-all.jsonl"
_OF_SHARE = "receipts-shard-{}.jsonl"


class Journal:
    """This process's receipts. It is for one thread."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METADATA / f"receipts-{os.urandom(6).hex()}.jsonl"

    def record(self, file: BatchFile) -> None:
        with writing(self._path), self._path.open("a", encoding="ascii") as journal:
            journal.write(f"{_line(file)}\n")


def write_share_receipts(folder: Path, shard: Shard, files: Iterable[BatchFile]) -> None:
    """A shard's word that all its files are whole, so that nobody need read them back."""
    write_lines(folder / METADATA / _OF_SHARE.format(f"{shard.number}-of-{shard.total}"), map(_line, files))


def read_share_receipts(folder: Path) -> Receipts:
    """Those of the shards that have ended."""
    return _read(sorted((folder / METADATA).glob(_OF_SHARE.format("*"))))


def read_receipts(folder: Path) -> Receipts:
    return _read(journals(folder))


def _read(paths: Iterable[Path]) -> Receipts:
    """A torn line only costs its file being written again."""
    receipts: Receipts = {}
    for path in paths:
        with parsing(path), path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    receipt = json.loads(line)
                    name, checksum = valid_file_name(receipt["file"]), str(receipt["checksum"])
                    facts = tuple(map(dict, receipt.get("facts", ())))
                    receipts.setdefault(name, {})[checksum] = facts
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
    facts = {"facts": file.facts} if file.facts else {}
    return json.dumps({"file": file.name, "checksum": file.checksum} | facts)


def whole_by_size(folder: Path, finished: Contents) -> dict[str, BatchFile]:
    return {file.name: file for file in finished.files if not size_fault(folder, finished.settings, file)}


def whole_by_receipt(folder: Path, planned: Contents, executor: Executor) -> dict[str, BatchFile]:
    """Each file is read back: if it was never synced, after a power cut its receipt alone proves nothing."""
    return _read_back(folder, planned.settings, _claims(folder, planned), executor)


def whole_by_share_receipt(folder: Path, planned: Contents, executor: Executor) -> dict[str, BatchFile]:
    """For files that shards have vouched for. Only one with receipts that disagree is read back."""
    claims = _claims(folder, planned)
    counts = Counter(file.name for file in claims)
    sure = (file for file in claims if counts[file.name] == 1)
    whole = {file.name: file for file in sure if not size_fault(folder, planned.settings, file)}
    return whole | _read_back(
        folder, planned.settings, [file for file in claims if counts[file.name] > 1], executor
    )


def _claims(folder: Path, planned: Contents) -> list[BatchFile]:
    receipts = read_receipts(folder)
    return [
        file._replace(checksum=checksum, facts=facts)
        for file in planned.files
        for checksum, facts in receipts.get(file.name, {}).items()
        if len(facts) in (0, file.rows)
    ]


def _read_back(
    folder: Path, settings: Settings, claims: Sequence[BatchFile], executor: Executor
) -> dict[str, BatchFile]:
    whole: dict[str, BatchFile] = {}
    with progress("Checking what is written", len(claims), "files") as advance:

        def collect(file: BatchFile | None) -> None:
            if file:
                whole[file.name] = file
            advance(1)

        executor.map(partial(_if_whole, folder, settings), claims, collect)
    return whole


def _if_whole(folder: Path, settings: Settings, file: BatchFile) -> BatchFile | None:
    return None if content_fault(folder, settings, file) else file
