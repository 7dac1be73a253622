"""What verify-dataset needs from whoever knows a kind of sample."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from binfeed.batches.format import Record


class Notice(NamedTuple):
    """Something legal but unexpected. `kind` is a word for programs, and `reason` is for people."""

    kind: str
    reason: str


class CheckResult(NamedTuple):
    """What was learnt of a usable sample. Equal digests mean equal bytes, and None is never equal."""

    digest: bytes | None = None
    notices: Sequence[Notice] = ()


class Checker(Protocol):
    """Checks one sample at a time. It can be pickled, and is called from several threads at once."""

    def check(self, record: Record) -> CheckResult:
        """Read the sample once. Raises BrokenSampleError."""
