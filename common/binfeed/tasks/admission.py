"""Decides what becomes of a dataset's faulty entries, before a batch set is planned."""

from dataclasses import replace
from pathlib import Path

from binfeed.batches.format import Record
from binfeed.batches.writer import WriteOptions
from binfeed.datasets.dataset import MISSING, Dataset, refuse_faults
from binfeed.datasets.lists.exclusions import read_exclusions


def admit(
    dataset: Dataset,
    options: WriteOptions,
    *,
    label_file: Path | None,
    exclude_file: Path | None,
    suffixes: tuple[str, ...],
) -> tuple[list[Record], WriteOptions]:
    """The records to plan with, and the options with their exclusions. Refuses a fault that is left in."""
    # Files that a list names and that are not there join the plan, so that it records them as left out.
    present = {record.source for record in dataset.records} if dataset.faults else set()
    absent = dict.fromkeys(fault.source for fault in dataset.faults if fault.source not in present)
    records = [*dataset.records, *(Record(name, None, 0, 0) for name in absent)]
    if exclude_file:
        excluded = read_exclusions(
            exclude_file, dataset.root, [record.source for record in records], suffixes
        )
        options = replace(options, exclude={*options.exclude, *excluded})
    skippable = MISSING if options.on_error == "skip" else None
    refuse_faults(
        label_file,
        [
            fault
            for fault in dataset.faults
            if fault.kind != skippable and fault.source not in options.exclude
        ],
    )
    return records, options
