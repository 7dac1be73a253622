"""The limits of a verdict, and the gates on the outputs. One passes only where it was checked and held."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from binfeed.core.flags import option
from binfeed.core.text import printable, some_names
from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.result import MAX_DROP, OutputComparison, OutputDifference, Row
from binfeed.verdict.tasks import tensor
from binfeed.verdict.tasks.statistics import Verdict

ROUNDING = 2e-4
"""The share of a channel's largest value by which two float32 runtimes may differ."""

_OTHER_GATES = "--min-agreement, --min-cosine or --max-error"
_ONE_OUTPUT = "Run both models with --output-name to judge one, or export both with the same outputs"

Outcome = tuple[Verdict, str]


@dataclass(frozen=True, kw_only=True)
class Gates:
    """The `task` and the limits that were named. Drops are in points, and `min_agreement` in percent."""

    task: str | None = option("--task", None)
    max_drop: float | None = option(MAX_DROP, None)
    max_class_drop: float | None = option("--max-class-drop", None)
    min_agreement: float | None = option("--min-agreement", None)
    max_error: float | None = option("--max-error", None)
    min_cosine: float | None = option("--min-cosine", None)
    min_psnr: float | None = option("--min-psnr", None)
    max_slowdown: float | None = option("--max-slowdown", None)
    max_latency_ms: float | None = option("--max-latency", None)

    @property
    def replace_default(self) -> bool:
        """Whether any takes the place of the task's own gate."""
        return {self.max_drop, self.min_agreement, self.max_error, self.min_cosine, self.min_psnr} != {None}

    @property
    def need_raw_outputs(self) -> bool:
        return (self.max_error, self.min_cosine) != (None, None)

    @property
    def are_named(self) -> bool:
        return self != Gates(task=self.task)


def max_drop(limit: float, row: Row, pairing: Pairing) -> Outcome:
    task = pairing.task
    if (figure := row.figure) is None:
        title = task.figure_kinds[0].title if task.figure_kinds else "accuracy"
        cause = pairing.no_figure_reason or "the samples are too few, or the outputs not both this task's"
        return "INCONCLUSIVE", f"{title} cannot be judged, because {cause}. Give {_OTHER_GATES}"
    kind = figure.kind
    if (outcome := figure.verdict_at(limit / kind.scale)) != "FAIL":
        if fault := pairing.run.run.label_fault:
            return "INCONCLUSIVE", f"the run's predictions fit the labels far better if {fault}"
        shape = pairing.reference.run.outputs[0].shape
        if 0 <= figure.reference * kind.scale <= limit or task.is_near_chance(figure.reference, shape):
            return "INCONCLUSIVE", (
                f"the reference's {kind.title} is only {kind.text(figure.reference)}, so there was hardly "
                "any to lose. Check the labels and the recipe, or give --task if the model is not for "
                f"{task.name}"
            )
    finding = {"PASS": "ruled out", "FAIL": "established"}.get(outcome, "neither ruled out nor established")
    return outcome, f"{kind.article} {kind.title} drop of more than {kind.limit_text(limit)} is {finding}"


def min_agreement(percent: float, main: OutputComparison) -> Outcome:
    if (agreement := main.agreement) is None:
        return "INCONCLUSIVE", (
            "the main outputs are not known to give classes to agree on. Give --task classification or "
            "--task segmentation if they do, and otherwise --min-cosine or --max-error"
        )
    low, high = agreement.interval
    measured = f"{agreement.share:.2%} of the {agreement.unit} agree (95% interval {low:.2%} to {high:.2%})"
    if low >= percent / 100:
        return "PASS", f"{measured}, which rules out less than {percent:g}%"
    if high < percent / 100:
        return "FAIL", f"{measured}, which is less than {percent:g}%"
    return "INCONCLUSIVE", f"{measured}, so more samples are needed to rule out less than {percent:g}%"


def min_psnr(limit: float, main: OutputComparison) -> Outcome:
    if (lowest := main.psnr) is None:
        return "INCONCLUSIVE", (
            "the main outputs are not known to be pictures of one size and of a known range. Make both runs "
            "with --task image and --output-range LOW,HIGH if they are, and otherwise give --max-error"
        )
    return "FAIL" if lowest.value < limit else "PASS", (
        f"the lowest PSNR against the reference is {lowest.value:.2f} dB, for {printable(lowest.source)}, "
        f"and the limit {limit:g}"
    )


def equal_to_rounding(
    outputs: Sequence[OutputComparison], way_out: str, if_unjudged: str = _ONE_OUTPUT
) -> Outcome:
    """Pass outputs that differ by no more than float32's rounding. Of any others it proves nothing."""
    for outcome in _unjudged(outputs, if_unjudged):
        return outcome
    for each in outputs:
        if each.role == "predictions" and not each.is_equal:
            return "INCONCLUSIVE", f"the {each.name} differ by more than float32's rounding. {way_out}"
        if (apart := each.difference) and apart.channel_error > (0 if each.holds_class_numbers else ROUNDING):
            return "INCONCLUSIVE", (
                f"the output {printable(each.name)} differs by more than float32's rounding, by "
                f"{apart.channel_error:.3g} of a channel's largest value, and nothing says how much it may. "
                f"{way_out}"
            )
    return (
        "PASS",
        f"{some_names([each.name for each in outputs])}: equal to float32's rounding in every channel",
    )


def max_error(limit: float, outputs: Sequence[OutputComparison], gates: Gates) -> Outcome:
    error, where = _worst(outputs, lambda apart: (apart.worst_error, apart.worst_error_source))
    finding = f"the largest relative error is {error:.3g}, {where}, and the limit {limit:g}"
    return ("FAIL", finding) if error > limit else next(_unseen(outputs, limit, gates), ("PASS", finding))


def min_cosine(limit: float, outputs: Sequence[OutputComparison], gates: Gates) -> Outcome:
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


def _unjudged(outputs: Sequence[OutputComparison], way_out: str = _ONE_OUTPUT) -> Iterator[Outcome]:
    for each in outputs:
        if each.fault:
            yield "INCONCLUSIVE", f"the output {each.name} cannot be compared: {each.fault}. {way_out}"


def _unseen(outputs: Sequence[OutputComparison], most_error: float, gates: Gates) -> Iterator[Outcome]:
    """Give the reasons why a small norm of the difference may not mean that the outputs agree."""
    if outputs[0].role == "predictions" and all(each.role != "main" for each in outputs):
        yield (
            "INCONCLUSIVE",
            (
                "the runs hold predictions, and no raw outputs of one shape to measure. Give "
                "--min-agreement, or repeat both with --task tensor"
            ),
        )
    yield from _unjudged(outputs)
    for each in outputs:
        apart, name = each.difference, printable(each.name)
        is_judged = gates.task == tensor.TASK.name or (each.agreement and gates.min_agreement is not None)
        if apart and apart.largest and each.holds_class_numbers and not is_judged:
            yield (
                "INCONCLUSIVE",
                f"{name} may hold class numbers, which cannot be near each other. Give --min-agreement if it "
                "is the main output, or --task tensor if it holds amounts",
            )
        if apart and (apart.small_error or 0) > most_error:
            yield (
                "INCONCLUSIVE",
                (
                    f"the large channels of {name} hide an error of {apart.small_error:.3g} in its small "
                    "ones, as a detector's boxes may hide its scores. Export them as two outputs"
                ),
            )
