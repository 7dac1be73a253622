"""A task's figures, such as an accuracy, and how far one differs between two runs on the same samples."""

import math
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.tasks.statistics import (
    MOST_PRACTICAL_SAMPLES,
    Verdict,
    interval_verdict,
    mean_interval,
)


@dataclass(frozen=True)
class Figure:
    """A figure's value in one run, with its 95% interval if it has one."""

    value: float
    interval: tuple[float, float] | None = None


class FigureKind(NamedTuple):
    """One of a task's figures. Higher is better.

    Attributes:
        name: Its key in report.json.
        title: What reports call it.
        unit: Such as "dB". With "%" it is stored as a fraction, and differences are in points.
        shown: Whether it is a column of every table, only of a run's own report, or a sentence.
        legend: What a report says of it. In a sentence, `{}` stands for its value.
        fewest_scores: Reports leave it out where the model gives a sample fewer scores. report.json keeps it.
    """

    name: str
    title: str
    unit: str = "%"
    shown: Literal["always", "report", "sentence"] = "always"
    legend: str = ""
    fewest_scores: int = 0
    decimals: int = 2
    article: str = "a"

    @property
    def scale(self) -> int:
        """What turns a stored value into one that is shown, or given to --max-drop."""
        return 100 if self.unit == "%" else 1

    @property
    def difference_unit(self) -> str:
        return "points" if self.unit == "%" else self.unit

    def text(self, value: float) -> str:
        return f"{value:.2%}" if self.unit == "%" else f"{value:.{self.decimals}f} {self.unit}".rstrip()

    def limit_text(self, limit: float) -> str:
        return "1 point" if (limit, self.unit) == (1, "%") else f"{limit:g} {self.difference_unit}".rstrip()


@dataclass(frozen=True, kw_only=True)
class PairedDifference:
    """A figure of two runs on the same samples. Margins are in the figure's stored unit, as its values are.

    Attributes:
        difference: The run's figure less the reference's, over the distinct samples.
        interval: That difference's 95% interval.
        samples: How many are distinct.
        unseen: What has widened the interval, for samples of a kind that the set has missed.
        verdict: Set once it is `judged`.
        samples_to_settle: How many in all would settle an INCONCLUSIVE verdict, if a practical number would.
    """

    kind: FigureKind
    reference: float
    run: float
    difference: float
    interval: tuple[float, float]
    samples: int
    unseen: float = 0.0
    verdict: Verdict | None = None
    samples_to_settle: int | None = None

    @property
    def counts(self) -> dict[str, int]:
        """Numbers of samples that explain the difference, by what reports call them."""
        return {}

    @property
    def method(self) -> str:
        return (
            f"The difference is the run's {self.kind.title} minus the reference's, with Student's interval "
            "over the samples' own differences."
        )

    @property
    def premise(self) -> str:
        """What an estimate for more samples assumes."""
        return "the samples' differences stay as they are"

    def verdict_at(self, margin: float) -> Verdict:
        return interval_verdict(self.interval, margin)

    def judged(self, margin: float, verdict: Verdict) -> Self:
        is_open = self.verdict_at(margin) == "INCONCLUSIVE"
        return replace(self, verdict=verdict, samples_to_settle=self.needed(margin) if is_open else None)

    def widened(self, unseen: float) -> Self:
        reach = math.hypot(self.interval[1] - self.difference, unseen)
        return replace(self, interval=(self.difference - reach, self.difference + reach), unseen=unseen)

    def needed(self, margin: float) -> int | None:
        """Estimate the fewest samples that settle it."""
        counts = range(self.samples, self.samples + MOST_PRACTICAL_SAMPLES)
        place = bisect_left(
            counts, True, key=lambda n: self.expected_at(n).verdict_at(margin) != "INCONCLUSIVE"
        )
        return counts[place] if place < len(counts) else None

    def expected_at(self, samples: int) -> Self:
        """Give what that many samples would show, under the `premise`.

        An interval shrinks with the root of their number, and what is `unseen` with the number itself.
        """
        seen = math.sqrt(
            max(0, (self.interval[1] - self.difference) ** 2 - self.unseen**2) * self.samples / samples
        )
        narrow = replace(self, interval=(self.difference - seen, self.difference + seen), samples=samples)
        return narrow.widened(self.unseen * self.samples / samples)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "kind"}


def mean_figure(values: NDArray[Any], distinct: NDArray[np.bool_]) -> Figure:
    """Average a value that each sample has. Only `distinct` samples count in the interval."""
    return Figure(float(values.mean()), mean_interval(values[distinct]))


def mean_difference(
    kind: FigureKind, reference: NDArray[Any], run: NDArray[Any], distinct: NDArray[np.bool_]
) -> PairedDifference | None:
    """Pair a value that each sample has in both runs. Too few samples tell nothing."""
    differences = (run.astype(np.float64) - reference)[distinct]
    if (interval := mean_interval(differences)) is None:
        return None
    return PairedDifference(
        kind=kind,
        reference=float(reference.mean()),
        run=float(run.mean()),
        difference=float(differences.mean()),
        interval=interval,
        samples=len(differences),
    )


@dataclass(frozen=True, kw_only=True)
class ClassAccuracy:
    label: int
    name: str
    samples: int
    right: int
