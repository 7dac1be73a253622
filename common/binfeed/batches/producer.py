"""The protocols by which the writer gets samples' bytes: a row at a time, streamed, or a file at a time."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from binfeed.batches.format import Record, SampleExtras
from binfeed.core.sample import Geometry

Write = Callable[[memoryview], None]


class _Producer(Protocol):
    """What every producer offers. It is called from several threads at once, or on copies in processes.

    For a cluster it is pickled, and a copy of a producer that was prepared is prepared too.
    """

    def prepare(self, sample_count: int) -> None:
        """Get ready for the number of samples that are left to make. It is called once, before the first."""

    def check(self, record: Record) -> None:
        """Raise BrokenSampleError if making the sample would. This may be called without `prepare`."""


class RowProducer(_Producer, Protocol):
    """A producer that fills in an array for each sample."""

    def fill(self, record: Record, row: NDArray[Any]) -> Geometry | None:
        """Set every element of `row`, and say where the picture lies in it, if that is known.

        `row` is C-contiguous [*sample_shape], and holds an earlier sample.
        """


@runtime_checkable
class StreamProducer(_Producer, Protocol):
    """A producer of samples that are too large to hold whole."""

    def stream(self, record: Record, write: Write) -> SampleExtras:
        """Pass the sample's bytes to `write` in order. A chunk may be reused once that returns."""


@runtime_checkable
class BatchProducer(_Producer, Protocol):
    """A producer of samples whose bytes lie side by side already."""

    def stream_batch(self, records: Sequence[Record], write: Write) -> Sequence[SampleExtras]:
        """Pass the bytes of all of a file's samples to `write` in order, and give each one's extras."""


@runtime_checkable
class HeavyProducer(Protocol):
    """A producer of any kind whose work on one sample takes much memory."""

    @property
    def working_bytes(self) -> int: ...


Producer = RowProducer | StreamProducer | BatchProducer
