"""What every metric offers: which outputs it takes, figures for a run, and findings on two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.progress import Remarks
from binfeed.evaluate.metrics.statistics import Top1
from binfeed.evaluate.run import Result


@dataclass(frozen=True, eq=False)
class Scoring:
    """What an output is scored against. `input_files` name the set's files where another tool read them."""

    batch_set: BatchSet
    untrained: bool
    remarks: Remarks
    input_files: Sequence[str] = ()


class Scorer:
    """Turns one output of one run into figures. This base class has none to give.

    `label_offset` is the column of label 0, and `no_accuracy_reason` says why there is no top-1.
    """

    label_offset = 0
    no_accuracy_reason: str | None = None

    def with_figures(self, result: Result, outputs: NDArray[Any]) -> Result:
        """Add the figures for `outputs`, [samples, ...], to the result of their batch size."""
        return result

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        """Remark on whatever the outputs at all batch sizes show, beyond their figures."""


@dataclass(frozen=True, eq=False)
class OutputPair:
    """One output of two runs. The reference's sample i is the run's `order[i]`.

    The reference's column c is the run's c + `column_shift`, and stands for the label c - `label_offset`.
    `labels` are the reference's, where there is an accuracy to judge.
    """

    sources: Sequence[str]
    reference: NDArray[Any]
    run: NDArray[Any]
    order: NDArray[np.int64]
    labels: NDArray[np.int64] | None
    label_offset: int
    column_shift: int


class Change(NamedTuple):
    """A changed prediction. Classes are numbered as the reference's labels, and -1 is a background class."""

    source: str
    label: int | None
    reference: int
    run: int

    @property
    def outcome(self) -> str:
        if self.label is None:
            return "changed"
        return (
            "lost" if self.reference == self.label else "gained" if self.run == self.label else "both wrong"
        )


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a metric found in a pair of outputs."""

    changes: Sequence[Change] = ()
    top1: Top1 | None = None


class Metric(NamedTuple):
    """A way to judge one kind of output. table.py lists them.

    `scorer` is given one sample's output, and gives None unless it takes that kind. `compare` is given the
    largest drop to accept, as a fraction.
    """

    name: str
    scorer: Callable[[NDArray[Any], Scoring], Scorer | None]
    compare: Callable[[OutputPair, float], Findings]
