"""Journals of the batch files that are whole, with their checksums. Each process appends to its own."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from binfeed.batches.format import METADATA, BatchFile, Facts, parsing, valid_file_name
from binfeed.batches.share import Shard
from binfeed.files import write_lines, writing

Receipts = dict[str, dict[str, tuple[Facts, ...]]]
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
