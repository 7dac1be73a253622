"""Checks every sample of a source. The unit of work is a chunk of records in, findings out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from binfeed.batches.format import Record
from binfeed.core.errors import BrokenSampleError
from binfeed.core.execution.executor import Executor
from binfeed.core.execution.threads import stop_if_cancelled
from binfeed.core.progress import progress
from binfeed.data.sources.source import Checker, Checks, Finding


@dataclass
class Findings:
    """What checking some samples found. `digests` are those of the usable ones, by source."""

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
    """Check `records`. The arguments and the result can be pickled, so this may run anywhere."""
    found = Findings(checked=len(records))
    for record in records:
        stop_if_cancelled()
        try:
            result = checker.check(record)
        except BrokenSampleError as error:
            found.broken.append(Finding(record.source, error.kind, error.reason))
            continue
        found.notes += [Finding(record.source, *notice) for notice in result.notices]
        if result.digest is not None:
            found.digests[record.source] = result.digest
    return found


def run_checks(checks: Checks, unit: str, executor: Executor) -> Findings:
    """List, read and compare the samples, and give the findings in no particular order."""
    records = list({record.source: record for record in checks.dataset.records}.values())
    size = checks.chunk_records
    chunks = [records[first : first + size] for first in range(0, len(records), size)]
    found = Findings([Finding(*fault) for fault in checks.dataset.faults], list(checks.notes))
    with progress("Checking", len(records), f"{unit}s") as advance:

        def collect(chunk: Findings) -> None:
            found.add(chunk)
            advance(chunk.checked)

        work = partial(check_chunk, checks.checker)
        executor.map(work, chunks, collect, run=checks.run, worker_bytes=checks.worker_bytes)
    for copies in _groups_of_copies(records, found.digests):
        found.add(_judge_copies(copies))
    return found


def _groups_of_copies(records: Sequence[Record], digests: Mapping[str, bytes]) -> Iterable[list[Record]]:
    firsts: dict[bytes, Record] = {}
    groups: dict[bytes, list[Record]] = {}
    for record in records:
        digest = digests.get(record.source)
        if digest is not None and (first := firsts.setdefault(digest, record)) is not record:
            groups.setdefault(digest, [first]).append(record)
    return groups.values()


def _judge_copies(copies: Sequence[Record]) -> Findings:
    """Report samples with equal bytes. Under two classes all are broken, as nothing tells which is right."""
    examples = {each.class_label: each.source for each in reversed(copies) if each.class_label is not None}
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
