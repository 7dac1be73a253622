"""Learns a set's tensor type from its first sound video. Only decoding can tell it for any pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from binfeed.batches.format import DTYPES, Record
from binfeed.errors import BinfeedError, BrokenSampleError
from binfeed.execution import Runner
from binfeed.progress import progress
from binfeed.recipes.video.producer import SampleType, VideoProducer
from binfeed.text import reason_table, tensor_type


class _Found(Exception):  # noqa: N818
    """Ends the search."""


def with_sample_type(
    producer: VideoProducer, records: Sequence[Record], run: Runner
) -> tuple[VideoProducer, SampleType]:
    """The producer that holds every video to that type, and knows of the broken ones before it."""
    broken: dict[str, BrokenSampleError] = {}
    try:
        with progress("Looking for a sound video", len(records), "videos") as advance:

            def collect(outcome: SampleType | tuple[str, BrokenSampleError]) -> None:
                if isinstance(outcome, SampleType):
                    raise _Found(outcome)
                broken[outcome[0]] = outcome[1]
                advance(1)

            # One worker, so that the same video decides each time.
            run(partial(_probe, producer), records, workers=1, collect=collect)
    except _Found as found:
        first: SampleType = found.args[0]
    else:
        raise BinfeedError(
            f"No video can be read:\n{reason_table(list(broken.items()))}\n"
            "Fix them, or check that the config's pipeline suits them."
        )
    if first.dtype not in DTYPES or not (first.shape and all(first.shape)):
        raise BinfeedError(
            f"The pipeline gives {tensor_type(first.dtype, first.shape)} for {first.source}, and a batch set "
            f"holds tensors of {' or '.join(DTYPES)} that are not empty. Change the pipeline."
        )
    return replace(producer, sample_type=first, known_broken=broken), first


def _probe(producer: VideoProducer, record: Record) -> SampleType | tuple[str, BrokenSampleError]:
    try:
        return producer.probe(record)
    except BrokenSampleError as error:
        return record.source, error
