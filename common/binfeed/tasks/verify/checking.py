"""Checks every sample of a target. The unit of work is a chunk of records in, findings out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.progress import progress
from binfeed.execution.cluster.node_requirements import NO_REQUIREMENTS, NodeRequirements
from binfeed.execution.executor import Executor
from binfeed.execution.threads import Runner, run_in_threads, stop_if_cancelled
from binfeed.labels.dataset import Dataset
from binfeed.sources.checker import Checker

EXCLUDE_THEM = "Fix them, or leave them out of a batch set by giving their list to --exclude."


class Finding(NamedTuple):
    """`kind` is a word for programs, and `reason` is for people."""

    source: str
    kind: str
    reason: str


@dataclass(frozen=True)
class Target:
    """Samples, and the way to check one.

    `way_out` tells what to do about broken ones, and `layout_fault` why they could not be labelled.
    `needs` are for a cluster's nodes, and `worker_bytes` is the memory that a check may take.
    """

    dataset: Dataset
    checker: Checker
    noun: str
    way_out: str
    chunk_records: int = 16
    notes: Sequence[Finding] = ()
    layout_fault: str | None = None
    run: Runner = run_in_threads
    needs: NodeRequirements = NO_REQUIREMENTS
    worker_bytes: int = 0


@dataclass
class Findings:
    """`digests` are those of the sound samples, by source."""

    broken: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    digests: dict[str, bytes] = field(default_factory=dict)
    checked: int = 0

    def add(self, other: "Findings") -> None:
        self.broken += other.broken
        self.notes += other.notes
        self.digests |= other.digests
        self.checked += other.checked


def check_chunk(checker: Checker, records: Sequence[Record]) -> Findings:
    """Its arguments and its result can be pickled, so it may run anywhere."""
    found = Findings(checked=len(records))
    for record in records:
        stop_if_cancelled()
        try:
            sound = checker.check(record)
        except BrokenSampleError as error:
            found.broken.append(Finding(record.source, error.kind, error.reason))
            continue
        found.notes += [Finding(record.source, *surprise) for surprise in sound.notices]
        if sound.digest is not None:
            found.digests[record.source] = sound.digest
    return found


def check_target(target: Target, executor: Executor) -> Findings:
    """What listing, reading and comparing the samples found, in no particular order."""
    records = list({record.source: record for record in target.dataset.records}.values())
    size = target.chunk_records
    chunks = [records[first : first + size] for first in range(0, len(records), size)]
    found = Findings([Finding(*fault) for fault in target.dataset.faults], list(target.notes))
    with progress("Checking", len(records), f"{target.noun}s") as advance:

        def collect(chunk: Findings) -> None:
            found.add(chunk)
            advance(chunk.checked)

        work = partial(check_chunk, target.checker)
        executor.map(work, chunks, collect, run=target.run, worker_bytes=target.worker_bytes)
    for copies in _groups_of_copies(records, found.digests):
        found.add(_judge_copies(copies))
    return found


def _groups_of_copies(records: Sequence[Record], digests: Mapping[str, bytes]) -> Iterator[list[Record]]:
    firsts: dict[bytes, Record] = {}
    groups: dict[bytes, list[Record]] = {}
    for record in records:
        digest = digests.get(record.source)
        if digest is not None and (first := firsts.setdefault(digest, record)) is not record:
            groups.setdefault(digest, [first]).append(record)
    return iter(groups.values())


def _judge_copies(copies: Sequence[Record]) -> Findings:
    """Nothing tells which of two labels is right, so every labelled copy is broken."""
    examples = {record.label: record.source for record in reversed(copies) if record.label is not None}
    if len(examples) < 2:
        reason = f"the same bytes as {copies[0].source}"
        return Findings(notes=[Finding(record.source, "duplicate", reason) for record in copies[1:]])
    found = Findings()
    for source, label, *_ in copies:
        if label is not None:
            other = next(other for other in examples if other != label)
            reason = f"label {label}, but the same bytes as {examples[other]} with label {other}"
            found.broken.append(Finding(source, "conflicting-labels", reason))
    return found
