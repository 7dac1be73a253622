"""What the writer needs from whoever makes the samples."""

from typing import Any, Protocol

from numpy.typing import NDArray

from binfeed.batches.format import Record


class Producer(Protocol):
    """`check` and `fill` are called from several threads at once, and raise BrokenSampleError."""

    def prepare(self, sample_count: int) -> None:
        """Called once before the first `fill`, with the number of samples that are left to fill."""

    def check(self, record: Record) -> None:
        """Fail if `fill` would. This may be called without `prepare`."""

    def fill(self, record: Record, row: NDArray[Any]) -> None:
        """Set every element of `row`, which is C-contiguous [*sample_shape] and holds an earlier sample."""
