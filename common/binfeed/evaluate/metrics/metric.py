"""What every metric offers: which outputs it takes, figures for a run, and findings on two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.progress import Remarks
from binfeed.evaluate.metrics.statistics import Agreement, Top1
from binfeed.evaluate.run import Result


@dataclass(frozen=True, eq=False)
class Scoring:
    """What an output is scored against. `input_files` name the set's files where another tool read them.

    Only the main output is held against the labels. `model_classes` are the model's own names for its scores.
    """

    batch_set: BatchSet
    untrained: bool
    remarks: Remarks
    input_files: Sequence[str] = ()
    is_main: bool = True
    model_classes: Sequence[str] = ()


class Scorer:
    """Turns one output of one run into figures. This base class has none to give.

    `label_offset` is the column of label 0, and `no_accuracy_reason` says why there is no top-1.
    `label_fault` is a mistake in the labels that `review` has found.
    """

    label_offset = 0
    label_fault: str | None = None

    def __init__(self, no_accuracy_reason: str | None = None) -> None:
        self.no_accuracy_reason = no_accuracy_reason

    def with_figures(self, result: Result, outputs: NDArray[Any], distinct: NDArray[np.bool_]) -> Result:
        """Add the figures for `outputs`, [samples, ...]. Only `distinct` samples count in an interval."""
        return result

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        """Remark on whatever the outputs at all batch sizes show, beyond their figures."""


@dataclass(frozen=True, eq=False)
class OutputPair:
    """One output of two runs. The reference's sample i is the run's `order[i]`.

    The reference's column c is the run's c + `column_shift`, and stands for the label c - `label_offset`.
    `labels` are the reference's, where there is an accuracy to judge. `distinct` marks the first of the
    samples that have one tensor. `channels_last` is the layout of the reference's input.
    """

    sources: Sequence[str]
    reference: NDArray[Any]
    run: NDArray[Any]
    order: NDArray[np.int64]
    distinct: NDArray[np.bool_]
    labels: NDArray[np.int64] | None = None
    label_offset: int = 0
    column_shift: int = 0
    channels_last: bool = False


class Change(NamedTuple):
    """A changed prediction. Classes are numbered as the reference's labels, and -1 is a background class.

    A confidence is the probability of the class predicted, where the output gives one.
    """

    source: str
    label: int | None
    reference: int
    run: int
    reference_confidence: float | None = None
    run_confidence: float | None = None

    @property
    def outcome(self) -> str:
        if self.label is None:
            return "changed"
        return (
            "lost" if self.reference == self.label else "gained" if self.run == self.label else "both wrong"
        )


@dataclass(frozen=True, kw_only=True)
class ClassLoss:
    """A class of `samples`, of which the run gets fewer right than the reference."""

    label: int
    name: str = ""
    samples: int
    reference_right: int
    run_right: int


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a metric found in a pair of outputs.

    `shares` are its own figures, as fractions by their names. `cautions` say what the figures hide.
    `class_axis` is the axis of [samples, ...] that a softmax would run along. `draw` gives pictures of one
    sample's two outputs.
    """

    changes: Sequence[Change] = ()
    top1: Top1 | None = None
    agreement: Agreement | None = None
    class_losses: Sequence[ClassLoss] = ()
    shares: Mapping[str, float] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    class_axis: int | None = None
    draw: Callable[[int], Sequence[NDArray[np.uint8]]] | None = None


class Metric(NamedTuple):
    """A way to judge one kind of output. table.py lists them.

    `scorer` is given one sample's output, and gives None unless it takes that kind.
    """

    name: str
    scorer: Callable[[NDArray[Any], Scoring], Scorer | None]
    compare: Callable[[OutputPair], Findings]
