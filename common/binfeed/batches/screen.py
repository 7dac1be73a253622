"""Finds broken samples without writing anything."""

from collections.abc import Sequence
from functools import partial

from binfeed.batches.format import Record, Skipped
from binfeed.batches.producer import Producer, StreamProducer
from binfeed.errors import BrokenSampleError
from binfeed.execution import Runner, stop_if_cancelled
from binfeed.execution.crew import Crew
from binfeed.progress import progress

_UNIT_RECORDS = 16


def find_broken(
    records: Sequence[Record], producer: Producer, crew: Crew, *, run: Runner, worker_bytes: int, noun: str
) -> list[Skipped]:
    """The broken samples, in no particular order."""
    broken: list[Skipped] = []
    size = 1 if isinstance(producer, StreamProducer) else _UNIT_RECORDS
    units = [records[first : first + size] for first in range(0, len(records), size)]
    with progress("Checking", len(records), f"{noun}s") as advance:

        def collect(faults: list[Skipped | None]) -> None:
            broken.extend(fault for fault in faults if fault)
            advance(len(faults))

        crew.do(partial(_faults, producer), units, collect, run=run, worker_bytes=worker_bytes)
    return broken


def _faults(producer: Producer, records: Sequence[Record]) -> list[Skipped | None]:
    return [_fault(record, producer) for record in records]


def _fault(record: Record, producer: Producer) -> Skipped | None:
    stop_if_cancelled()
    try:
        producer.check(record)
    except BrokenSampleError as error:
        return Skipped(record.source, error.kind, error.reason)
    return None
