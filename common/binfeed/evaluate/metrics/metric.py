"""What every task offers: which outputs it reads, figures for a run, and findings on two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.doubts import Caveat, DoubtError, doubt
from binfeed.core.progress import Remarks, note
from binfeed.evaluate.metrics.statistics import Agreement, Top1
from binfeed.evaluate.run import Result

ONE_CLASS = "the reference predicts only one class, as a port that ignores its input could"


@dataclass(frozen=True, eq=False)
class Scoring:
    """What an output is scored against. `input_files` name the set's files where another tool read them.

    `task` is the one that was named, and `model_task` the one that the model gives itself. `model_classes`
    are the model's own names for its scores, and `calibrated_on` the set's samples that calibrated it.
    """

    batch_set: BatchSet
    untrained: bool
    remarks: Remarks
    input_files: Sequence[str] = ()
    task: str | None = None
    model_task: str | None = None
    model_classes: Sequence[str] = ()
    calibrated_on: Sequence[str] = ()

    def of_another_output(self) -> "Scoring":
        """Drop the model's own task, for an output chosen by name. Any output of an embedder is features."""
        return self if self.model_task == "embedding" else replace(self, model_task=None)


class Scorer:
    """Turns the main output of one run into figures. This base class has none to give.

    `labels` are the samples', and where they follow the model's own order of classes, `class_names` has that.
    `label_offset` is the column of label 0, and `no_accuracy_reason` says why there is no top-1.
    `doubts` are those that withhold it, and `caveats` those that were accepted. `label_fault` is a mistake in
    the labels that `review` has found.
    """

    label_offset = 0
    label_fault: str | None = None
    class_names: Sequence[str] = ()

    def __init__(self, scoring: Scoring, no_accuracy_reason: str | None = None) -> None:
        self.labels = scoring.batch_set.labels
        self.no_accuracy_reason = no_accuracy_reason
        self.doubts: list[str] = []
        self.caveats: list[Caveat] = []

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        """Remark on what the outputs at all batch sizes show, and withhold figures that are in doubt."""

    def with_figures(self, result: Result, outputs: NDArray[Any], distinct: NDArray[np.bool_]) -> Result:
        """Add the figures for `outputs`, [samples, ...]. Only `distinct` samples count in an interval."""
        return result

    def withhold(self, name: str, reason: str, finding: str, way_out: str) -> bool:
        """Withhold the accuracy for `reason`, and give True, unless the doubt `name` is accepted."""
        try:
            self.caveats.append(doubt(name, finding, way_out))
        except DoubtError as error:
            self.no_accuracy_reason = reason
            self.doubts.append(str(error))
            note(f"The accuracy is withheld. {error}")
            return True
        return False


@dataclass(frozen=True, eq=False)
class OutputPair:
    """One output of two runs. The reference's sample i is the run's `order[i]`.

    The reference's column c is the run's c + `column_shift`, and stands for the label c - `label_offset`.
    `labels` are the reference's, where there is an accuracy to judge, and `is_labelled` tells whether the
    samples have any. `distinct` marks the first of the samples that have one tensor. `channels_last` is the
    layout of the reference's input.
    """

    sources: Sequence[str]
    reference: NDArray[Any]
    run: NDArray[Any]
    order: NDArray[np.int64]
    distinct: NDArray[np.bool_]
    labels: NDArray[np.int64] | None = None
    is_labelled: bool = False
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


class LostClass(NamedTuple):
    """A class that has certainly lost more than a margin. `evidence` follows its name in a sentence."""

    label: int
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a task found in a pair of outputs.

    `shares` are its own figures, as fractions by their names. `cautions` say what the figures hide.
    `class_axis` is the axis of [samples, ...] that a softmax would run along. `draw` gives pictures of one
    sample's two outputs. `lost_classes` gives those that have lost more than a fraction, where it can tell.
    `blind_spot` says why the task's own gate would prove nothing here.
    """

    changes: Sequence[Change] = ()
    top1: Top1 | None = None
    agreement: Agreement | None = None
    class_losses: Sequence[ClassLoss] = ()
    shares: Mapping[str, float] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    class_axis: int | None = None
    draw: Callable[[int], Sequence[NDArray[np.uint8]]] | None = None
    lost_classes: Callable[[float], Sequence[LostClass]] | None = None
    blind_spot: str | None = None


class Metric(NamedTuple):
    """A task: what a model's main output means, and how it is judged. table.py lists them.

    `reads` tells whether one sample's output can have that meaning. `default_gate` gives fields of Gates, for
    samples with or without labels. With none, only outputs that are equal to float32's rounding pass.
    """

    name: str
    reads: Callable[[NDArray[Any]], bool]
    scorer: Callable[[NDArray[Any], Scoring], Scorer]
    compare: Callable[[OutputPair], Findings]
    default_gate: Callable[[bool], Mapping[str, Any]]
