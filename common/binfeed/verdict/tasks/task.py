"""What a task is: how it reads a model's outputs, its figures for a run, and its findings on two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.decoding import NO_DECODING, Decoding
from binfeed.core.doubts import Caveat, DoubtError, doubt
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import Draft
from binfeed.core.sample import Sample, Target
from binfeed.core.sections import Captioned, Section
from binfeed.core.text import counted, some_names
from binfeed.recipes.recipe import Recipe
from binfeed.verdict.tasks.figures import (
    ClassAccuracy,
    Figure,
    FigureKind,
    PairedDifference,
    mean_difference,
    mean_figure,
)
from binfeed.verdict.tasks.statistics import Agreement

Prediction = TypeVar("Prediction")
Stats = Mapping[str, NDArray[Any]]
"""A few numbers for each sample, by name, from which the figures follow."""

CALIBRATION_OVERLAP = "calibration-overlap"
DOUBTFUL_LABELS = "doubtful-labels"
ONE_CLASS = "the reference predicts only one class, as a port that ignores its input could"

_MOST_RAW_BYTES = 256_000_000


def of_rows(stats: Stats, rows: NDArray[Any]) -> Stats:
    return {name: each[rows] for name, each in stats.items()}


def are_all(targets: Iterable[Target | None], kind: type) -> bool:
    return all(isinstance(target, kind) for target in targets)


@dataclass(frozen=True, eq=False)
class Scoring:
    """What an output is scored against. `input_files` name the set's files where another tool read them.

    `task` is the one that was named, and `model_task` the one that the model gives itself. `model_classes`
    are the model's own names for its scores, and `calibrated_on` the set's samples that calibrated it.
    A `label_remedy` replaces the usual advice on doubtful labels. `input_kinds` are what --input feeds it.
    `keeps_outputs` stores even large ones, for a gate on their distance.
    """

    batch_set: BatchSet
    untrained: bool
    remarks: Remarks
    input_files: Sequence[str] = ()
    task: str | None = None
    model_task: str | None = None
    model_classes: Sequence[str] = ()
    calibrated_on: Sequence[str] = ()
    label_remedy: str | None = None
    decoding: Decoding = NO_DECODING
    model_decoder: str | None = None
    input_kinds: Collection[str] = ()
    model_name: str = "the model"
    decoder_flag: str = "--decoder"
    keeps_outputs: bool = False

    def can_keep(self, sample_bytes: int) -> bool:
        """Whether to store raw outputs of this size, where predictions could stand in for them."""
        return self.keeps_outputs or sample_bytes * self.batch_set.sample_count <= _MOST_RAW_BYTES

    def of_another_output(self) -> "Scoring":
        """Drop the model's own task, for an output chosen by name. Any output of an embedder is features."""
        return self if self.model_task == "embedding" else replace(self, model_task=None)


class Scorer:
    """Decides whether one run's main output can be held against the labels, and keeps the reasons.

    Attributes:
        labels: The samples', in the model's own order of classes if it has one. `class_names` then has that.
        label_offset: What turns a label into the model's own number for it.
        no_accuracy_reason: Why the run has no figures, or None if it has.
        doubts: Those that withhold the figures. `caveats` are those that were accepted.
        label_fault: A mistake in the labels that `review` has found.
        omitted: The names of figures that mean nothing on this set.
        reduced: One sample's array, where less than the output is stored.
    """

    target_type: ClassVar[type] = int
    label_offset = 0
    label_fault: str | None = None
    class_names: Sequence[str] = ()
    omitted: Collection[str] = ()
    reduced: NDArray[Any] | None = None

    def __init__(self, scoring: Scoring, no_accuracy_reason: str | None = None) -> None:
        self.scoring, self.labels = scoring, scoring.batch_set.labels
        self.doubts: list[str] = []
        self.caveats: list[Caveat] = []
        self.no_accuracy_reason = no_accuracy_reason
        self.is_labelled = are_all(scoring.batch_set.targets, self.target_type)
        if scoring.untrained:
            self.no_accuracy_reason = "the model is untrained"
        elif None in scoring.batch_set.targets:
            self.no_accuracy_reason = "the set has no labels"
        elif not self.is_labelled:
            self.no_accuracy_reason = no_accuracy_reason or "the set's labels are for another task"
        if self.no_accuracy_reason is None:
            self.fit_labels()
        if self.no_accuracy_reason is None and (shared := scoring.calibrated_on):
            self.withhold(
                CALIBRATION_OVERLAP,
                "the model was calibrated on these samples",
                f"The model was calibrated on {len(shared):,} of the "
                f"{counted(scoring.batch_set.sample_count, 'sample')} ({some_names(shared)}), which flatters "
                "its accuracy.",
                "Calibrate on other samples",
            )

    @property
    def targets(self) -> NDArray[np.int64] | None:
        """What the predictions are held against, or None if the run has no figures."""
        return None if self.no_accuracy_reason or self.labels is None else self.labels + self.label_offset

    def samples(self) -> list[Sample]:
        """Give the set's samples, with their labels in the model's own order of classes if it has one."""
        samples = self.scoring.batch_set.samples
        if self.labels is None:
            is_whole = None not in self.scoring.batch_set.targets
            return [sample if is_whole else sample._replace(target=None) for sample in samples]
        return [
            each._replace(target=label) for each, label in zip(samples, self.labels.tolist(), strict=True)
        ]

    def fit_labels(self) -> None:
        """Number the labels as the model does, before any long pass. Withhold the figures if that fails."""

    def keep_first(self, count: int) -> None:
        """Forget the later samples, which a run that stops early never sees."""
        self.labels = None if self.labels is None else self.labels[:count]

    def to_store(self, rows: NDArray[Any], first: int) -> NDArray[Any]:
        """See the main output for the samples from row `first` on, and give what is stored of it."""
        return rows

    def as_given(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Give what follows from the outputs alone, given what is stored of them."""
        return stored

    def pass_stats(self) -> Stats | None:
        """Give the stats that `to_store` has gathered, which a run keeps since it lacks the labels."""
        return None

    def review(self, outputs: Mapping[int, NDArray[Any]]) -> None:
        """Remark on what the outputs at all batch sizes show, and withhold figures that are in doubt."""

    def worst_classes(self, stats: Stats) -> list[ClassAccuracy]:
        return []

    def withhold(self, name: str, reason: str, finding: str, way_out: str) -> None:
        """Withhold the figures for `reason`, unless the doubt `name` is accepted."""
        try:
            self.caveats.append(doubt(name, finding, self.scoring.label_remedy or way_out))
        except DoubtError as error:
            self.no_accuracy_reason = reason
            self.doubts.append(str(error))
            note(f"The accuracy is withheld. {error}")


class Decoder(Scorer, ABC):
    """A scorer that turns some outputs into predictions as they come, so that a run need store only those.

    Attributes:
        name: What the run calls the predictions, and `example` is one sample's.
        reads: The outputs that it takes.
        has_comparable_outputs: Whether two models' raw values mean the same, place by place.
    """

    name: str
    example: NDArray[Any]
    reads: Sequence[str]
    has_comparable_outputs = True

    @property
    def decoding(self) -> Decoding:
        """The options as they apply, for the run's record."""
        return NO_DECODING

    @abstractmethod
    def decode(self, outputs: Mapping[str, NDArray[Any]], first: int) -> NDArray[Any]:
        """Give the predictions for the samples from row `first` on."""

    def finish(self, stored: NDArray[Any], draft: Draft) -> None:
        """Amend one batch size's `stored` predictions in place, and write any further file of the run."""


class ScoredSide(NamedTuple):
    """One of two runs, in the reference's order. It has `stats` where the two have figures to compare."""

    samples: Sequence[Sample]
    stats: Stats | None
    is_labelled: bool
    decoding: Decoding
    picture_size: tuple[int, int]
    channels_last: bool
    recipe: Recipe | None
    output_range: tuple[float, float] | None


@dataclass(frozen=True, eq=False)
class OutputPair:
    """One output of two runs. The reference's sample i is the run's `order[i]`.

    The reference's column c is the run's c + `column_shift`, and stands for the label c - `label_offset`.
    `labels` are the reference's, where there is an accuracy to judge, and `is_labelled` tells whether the
    samples have any. `distinct` marks the first of the samples that have one tensor.
    The main output has both runs' `sides`, and any `class_names` of theirs.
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
    sides: Sequence[ScoredSide] = ()
    class_names: Sequence[str] = ()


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


class Closeness(NamedTuple):
    """How near a port is to its reference, without labels. It is close where `loss` is at most `limit`."""

    loss: float
    limit: float
    text: str


@dataclass(frozen=True)
class LowestPsnr:
    """The PSNR in dB between two runs' pictures for the sample `source`, and the `mean` of all samples'."""

    value: float
    source: str
    mean: float


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a task found in a pair of outputs.

    Attributes:
        against_reference: The first figure's difference, if the reference's predictions were the labels.
        shares: Its own figures, as fractions by their names.
        cautions: What the figures hide, or what explains them.
        class_axis: The axis of [samples, ...] that a softmax would run along.
        is_equal: Whether decoded predictions differ by no more than float32's rounding explains.
        sample_errors: How badly each sample fares, where the outputs' distance does not tell.
        draw: Shows a sample, given its row, its tensor as a picture and its set's entry, at `drawn_side`.
        lost_classes: Gives those that have lost more than a fraction, where it can tell.
        blind_spot: Why the task's own gate would prove nothing here.
        sections: Gives the task's own parts of the report, given a function that names a class.
    """

    changes: Sequence[Change] = ()
    against_reference: PairedDifference | None = None
    agreement: Agreement | None = None
    psnr: LowestPsnr | None = None
    class_losses: Sequence[ClassLoss] = ()
    shares: Mapping[str, float] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    class_axis: int | None = None
    is_equal: bool = False
    sample_errors: NDArray[np.float64] | None = None
    draw: Callable[[int, NDArray[np.uint8], Sample], Captioned] | None = None
    drawn_side: int | None = None
    lost_classes: Callable[[float], Sequence[LostClass]] | None = None
    blind_spot: str | None = None
    sections: Callable[[Callable[[int], str]], Sequence[Section]] = lambda _class_title: ()


class Task(Generic[Prediction]):
    """What a model's main output means, and how it is judged. Arrays have a row for each sample.

    A task with figures writes `stats`, and `decode` unless its outputs are its predictions. The other
    methods' defaults suit a figure that is the mean of a value for each sample.

    Attributes:
        name: What --task takes.
        target_type: The kind of its labels.
        decodes: Whether it has a `decoder`, whose predictions are then a run's main output.
        figure_kinds: Its figures. Gates act on the first.
        max_drop: The default for --max-drop, in that figure's points or unit.
        gate_without_figures: Fields of Gates. With none, only outputs equal to float32's rounding pass.
        gates_on_a_mean: The flags whose interval is Student's, which needs many samples to pass early.
        close_agreement: The share from which quantize takes a port to be close.
    """

    name: ClassVar[str]
    target_type: ClassVar[type] = int
    decodes: ClassVar[bool] = False
    figure_kinds: ClassVar[Sequence[FigureKind]] = ()
    max_drop: ClassVar[float] = 1.0
    gate_without_figures: ClassVar[Mapping[str, Any]] = {}
    gates_on_a_mean: ClassVar[Sequence[str]] = ()
    close_agreement: ClassVar[float | None] = None

    def decoder(self, examples: Mapping[str, NDArray[Any]], scoring: Scoring) -> Decoder:
        """Find how to read a model's outputs, given one sample's."""
        raise NotImplementedError

    def is_labelled(self, samples: Sequence[Sample]) -> bool:
        return are_all((sample.target for sample in samples), self.target_type)

    def reads(self, sample_output: NDArray[Any]) -> bool:
        """Whether one sample's output can have this meaning."""
        return True

    def scorer(self, sample_output: NDArray[Any], scoring: Scoring) -> Scorer:
        return Scorer(scoring, None if self.figure_kinds else f"the task is {self.name}")

    def decode(self, outputs: NDArray[Any], samples: Sequence[Sample]) -> Prediction:
        """Turn outputs, which may be larger than memory, into predictions in the pictures' own pixels."""
        return cast(Prediction, outputs)

    def stats(self, predictions: Prediction, samples: Sequence[Sample]) -> Stats:
        """Hold predictions against the samples' targets. By default a figure is the mean of its namesake."""
        raise NotImplementedError

    def figures(self, stats: Stats, distinct: NDArray[np.bool_]) -> dict[str, Figure]:
        """Give a run's figures by name. Only `distinct` samples count in an interval."""
        return {kind.name: mean_figure(stats[kind.name], distinct) for kind in self.figure_kinds}

    def difference(
        self, reference: Stats, run: Stats, distinct: NDArray[np.bool_]
    ) -> PairedDifference | None:
        """Pair the first figure of two runs, whose samples are in one order."""
        kind = self.figure_kinds[0]
        return mean_difference(kind, reference[kind.name], run[kind.name], distinct)

    def score(self, outputs: NDArray[Any], samples: Sequence[Sample], label_offset: int = 0) -> Stats:
        """Decode outputs and give their stats. `label_offset` turns a class into the model's own number."""
        if label_offset:
            samples = [each._replace(target=cast(int, each.target) + label_offset) for each in samples]
        return self.stats(self.decode(outputs, samples), samples)

    def is_near_chance(self, value: float, sample_shape: Sequence[int]) -> bool:
        """Whether a model with outputs of this shape may reach that first figure by guessing."""
        return False

    def lacks_a_class(self, part: Sequence[Sample], stats: Stats, whole: Sequence[Target | None]) -> bool:
        """Whether a mean over classes may gain one from the `whole` set. `stats` are the stored ones."""
        return False

    def closeness(self, pair: OutputPair, findings: Findings) -> Closeness | None:
        """Measure a port on few samples, as quantize does. None leaves that to the outputs' distance."""
        if (agreement := findings.agreement) is None or self.close_agreement is None:
            return None
        text = f"{agreement.share:.1%} of the {agreement.unit} agree"
        return Closeness(1 - agreement.share, 1 - self.close_agreement, text)

    def explain(self, pair: OutputPair) -> Findings:
        """Find what else tells two runs' outputs apart."""
        return Findings()
