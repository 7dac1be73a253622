"""The gates of a verdict. One passes only where it was checked and held, and the worst decides."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from binfeed.core.flags import option
from binfeed.core.text import printable
from binfeed.evaluate.comparison.align import Pairing
from binfeed.evaluate.comparison.result import (
    MAX_DROP,
    GateResult,
    OutputComparison,
    OutputDifference,
    Row,
    SpeedUp,
)
from binfeed.evaluate.metrics.label_diagnosis import is_near_chance
from binfeed.evaluate.metrics.statistics import Verdict
from binfeed.evaluate.run import Result

DEFAULT_MAX_DROP = 1.0
DEFAULT_MAX_ERROR = 0.15
OTHER_GATES = "--max-error, --min-cosine or --min-agreement"

_NEAR_A_TIME_LIMIT = 1.25  # as a factor, either way

_Outcome = tuple[Verdict, str]


@dataclass(frozen=True, kw_only=True)
class Gates:
    """The limits that were named. `max_drop` is in points of top-1, and `min_agreement` a percentage."""

    max_drop: float | None = option(MAX_DROP, None)
    min_agreement: float | None = option("--min-agreement", None)
    max_error: float | None = option("--max-error", None)
    min_cosine: float | None = option("--min-cosine", None)
    max_slowdown: float | None = option("--max-slowdown", None)
    max_latency_ms: float | None = option("--max-latency", None)

    @property
    def judge_outputs(self) -> bool:
        """Whether any judges the outputs, and not only the speed."""
        return {self.max_drop, self.min_agreement, self.max_error, self.min_cosine} != {None}

    def with_default(self, pairing: Pairing, *, must_judge: bool) -> "Gates":
        """Add the gate that applies where none on the outputs is named.

        Without a top-1 that is --max-error if the caller `must_judge`. Otherwise it is none for runs that
        could have no top-1, and --max-drop, which cannot then pass, for labelled runs that lack one.
        """
        if self.judge_outputs:
            return self
        if pairing.no_top1_reason and must_judge:
            return replace(self, max_error=DEFAULT_MAX_ERROR)
        could_have_top1 = pairing.reference.labels is not None and not pairing.reference.run.model.untrained
        return replace(self, max_drop=DEFAULT_MAX_DROP) if could_have_top1 else self


def apply_gates(
    gates: Gates, pairing: Pairing, row: Row, speeds: Sequence[SpeedUp]
) -> tuple[Row, list[GateResult]]:
    """Judge one batch size by each gate, and give the row with its verdict on top-1."""
    result = next(each for each in pairing.run.run.results if each.batch_size == row.batch_size)
    speed = next((each for each in speeds if each.batch_size == row.batch_size), None)
    if row.top1 and gates.max_drop is not None:
        row = replace(row, top1=row.top1.judged(gates.max_drop / 100))
    checks = {
        MAX_DROP: (gates.max_drop, lambda limit: _max_drop(limit, row, pairing)),
        "--min-agreement": (gates.min_agreement, lambda limit: _min_agreement(limit, row.each_output)),
        "--max-error": (gates.max_error, lambda limit: _max_error(limit, row.each_output, gates)),
        "--min-cosine": (gates.min_cosine, lambda limit: _min_cosine(limit, row.each_output, gates)),
        "--max-slowdown": (gates.max_slowdown, lambda limit: _max_slowdown(limit, speed, pairing)),
        "--max-latency": (gates.max_latency_ms, lambda limit: _max_latency(limit, result)),
    }
    results = [
        GateResult(flag, limit, row.batch_size, *check(limit))  # type: ignore[no-untyped-call]
        for flag, (limit, check) in checks.items()
        if limit is not None
    ]
    if row.top1 and gates.max_drop is not None:
        row = replace(row, top1=replace(row.top1, verdict=results[0].verdict))
    return row, results


def _max_drop(points: float, row: Row, pairing: Pairing) -> _Outcome:
    if row.top1 is None or row.top1.verdict is None:
        cause = pairing.no_top1_reason or "the outputs are not both class scores"
        return "INCONCLUSIVE", f"top-1 cannot be judged, because {cause}. Give {OTHER_GATES}"
    verdict, reference = row.top1.verdict, pairing.reference.run
    if verdict != "FAIL":
        for whose, run in (("reference", reference), ("run", pairing.run.run)):
            if run.label_fault:
                return "INCONCLUSIVE", f"the {whose}'s predictions fit far better if {run.label_fault}"
        classes = max(2, reference.outputs[0].shape[-1])
        if row.top1.reference * 100 <= points or is_near_chance(row.top1.reference, classes):
            return "INCONCLUSIVE", (
                f"the reference's top-1 is only {row.top1.reference:.2%}, so there was hardly any to lose. "
                f"Check the labels, or for a model that is no classifier give {OTHER_GATES}"
            )
    finding = {"PASS": "ruled out", "FAIL": "established"}.get(verdict, "neither ruled out nor established")
    return verdict, f"a top-1 drop of more than {points:g} point{'s' * (points != 1)} is {finding}"


def _min_agreement(percent: float, outputs: Sequence[OutputComparison]) -> _Outcome:
    agreements = [each.agreement for each in outputs if each.agreement]
    if not agreements:
        return (
            "INCONCLUSIVE",
            "no output of both runs gives classes to agree on. Give --max-error or --min-cosine",
        )
    worst = min(agreements, key=lambda each: each.interval)
    low, high = worst.interval
    measured = f"{worst.share:.2%} of the {worst.unit} agree (95% interval {low:.2%} to {high:.2%})"
    if low >= percent / 100:
        unjudged = _unjudged([each for each in outputs if not each.agreement])
        return next(unjudged, ("PASS", f"{measured}, which rules out less than {percent:g}%"))
    if min(each.interval[1] for each in agreements) < percent / 100:
        return "FAIL", f"{measured}, which is less than {percent:g}%"
    return "INCONCLUSIVE", f"{measured}, so more samples are needed to rule out less than {percent:g}%"


def _max_error(limit: float, outputs: Sequence[OutputComparison], gates: Gates) -> _Outcome:
    error, where = _worst(outputs, lambda apart: (apart.worst_error, apart.worst_error_source))
    finding = f"the largest relative error is {error:.3g}, {where}, and the limit {limit:g}"
    return ("FAIL", finding) if error > limit else next(_unseen(outputs, limit, gates), ("PASS", finding))


def _min_cosine(limit: float, outputs: Sequence[OutputComparison], gates: Gates) -> _Outcome:
    difference, where = _worst(outputs, lambda apart: (apart.worst_cosine, apart.worst_cosine_source))
    finding = f"the lowest cosine is {1 - difference:.7g}, {where}, and the limit {limit:.7g}"
    unseen = _unseen(outputs, math.sqrt(2 * (1 - limit)), gates)  # the error of a turn by that angle
    return ("FAIL", finding) if 1 - difference < limit else next(unseen, ("PASS", finding))


def _worst(
    outputs: Sequence[OutputComparison], figure: Callable[[OutputDifference], tuple[float, str]]
) -> tuple[float, str]:
    """Give the largest `figure`, which comes with its sample, of any output, and say where it is."""
    figures = [(*figure(each.difference), each.name) for each in outputs if each.difference]
    value, source, name = max(figures, default=(0, "", ""))
    return value, printable(f"in {name} for {source}" if len(outputs) > 1 else f"for {source}")


def _unjudged(outputs: Sequence[OutputComparison]) -> Iterator[_Outcome]:
    for each in outputs:
        if each.fault:
            way_out = "Bench both with --output-name, or export them with the same outputs"
            yield "INCONCLUSIVE", f"the output {each.name} cannot be compared: {each.fault}. {way_out}"


def _unseen(outputs: Sequence[OutputComparison], most_error: float, gates: Gates) -> Iterator[_Outcome]:
    """Give the reasons why a small norm of the difference may not mean that the outputs agree."""
    yield from _unjudged(outputs)
    for each in outputs:
        apart, name = each.difference, printable(each.name)
        if apart and apart.largest and each.holds_class_numbers and gates.min_agreement is None:
            yield (
                "INCONCLUSIVE",
                f"{name} holds class numbers, which cannot be near each other. Give --min-agreement",
            )
        if apart and (apart.small_error or 0) > most_error:
            yield (
                "INCONCLUSIVE",
                (
                    f"the large channels of {name} hide an error of {apart.small_error:.3g} in its small "
                    "ones, as a detector's boxes may hide its scores. Export them as two outputs"
                ),
            )


def _max_slowdown(limit: float, speed: SpeedUp | None, pairing: Pairing) -> _Outcome:
    if speed is None:
        return (
            "INCONCLUSIVE",
            "the slowdown is unknown, because the runs were not both timed at this batch size",
        )
    finding = f"the run takes {1 / speed.ratio:.3g} times the reference's time, and the limit is {limit:g}"
    timed_by = pairing.reference.run.timed_by, pairing.run.run.timed_by
    if timed_by[0] != timed_by[1] == "tool, compute only" and 1 / speed.ratio <= limit:
        return "INCONCLUSIVE", f"{finding}, but only the reference's time includes the copies"
    return _timed(1 / speed.ratio, limit, speed.unstable, finding)


def _max_latency(limit_ms: float, result: Result) -> _Outcome:
    if result.latency_ms is None or (median := result.latency_ms.p50) is None:
        return "INCONCLUSIVE", "the run has no median latency"
    finding = f"the median latency is {median:.4g} ms, and the limit {limit_ms:g} ms"
    return _timed(median, limit_ms, result.latency_ms.unstable, finding)


def _timed(value: float, limit: float, unstable: bool, finding: str) -> _Outcome:
    if unstable and limit / _NEAR_A_TIME_LIMIT < value < limit * _NEAR_A_TIME_LIMIT:
        return (
            "INCONCLUSIVE",
            f"{finding}, but the timings are unstable. Stop other work, or raise --time-budget",
        )
    return "PASS" if value <= limit else "FAIL", finding
