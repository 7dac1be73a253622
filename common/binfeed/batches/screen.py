"""Finds broken samples without writing anything."""

from collections.abc import Sequence

from binfeed.batches.format import Record, Skipped
from binfeed.batches.producer import Producer
from binfeed.errors import BrokenSampleError
from binfeed.execution import run_in_threads, stop_if_cancelled
from binfeed.progress import progress

_UNIT_RECORDS = 16


def find_broken(records: Sequence[Record], producer: Producer, *, workers: int, noun: str) -> list[Skipped]:
    """The broken samples, in no particular order."""
    broken: list[Skipped] = []

    def check(first: int) -> list[Skipped | None]:
        return [_fault(record, producer) for record in records[first : first + _UNIT_RECORDS]]

    with progress("Checking", len(records), f"{noun}s") as advance:

        def collect(faults: list[Skipped | None]) -> None:
            broken.extend(fault for fault in faults if fault)
            advance(len(faults))

        run_in_threads(check, range(0, len(records), _UNIT_RECORDS), workers=workers, collect=collect)
    return broken


def _fault(record: Record, producer: Producer) -> Skipped | None:
    stop_if_cancelled()
    try:
        producer.check(record)
    except BrokenSampleError as error:
        return Skipped(record.source, error.kind, error.reason)
    return None
