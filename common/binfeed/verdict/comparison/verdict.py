"""Which gates apply to two runs, and what rules a PASS out whatever they find."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from binfeed.core.doubts import UNREAD_OUTPUTS
from binfeed.core.text import some_names
from binfeed.verdict.comparison import gates as gate
from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.gates import ROUNDING, Gates, Outcome
from binfeed.verdict.comparison.looks import EARLIEST_MEAN
from binfeed.verdict.comparison.result import MAX_DROP, Comparison, GateResult, Row, SpeedUp
from binfeed.verdict.comparison.speed_gates import speed_gates
from binfeed.verdict.tasks.task import Findings

DEFAULT_MAX_CLASS_DROP = 50.0
FEWEST_SAMPLES = 30

_MIN_AGREEMENT = "--min-agreement"
_EQUAL = "float32's rounding"
_FOR_A_TENSOR = "Say what it means with --task, or give --max-error or --min-cosine"
_FOR_OTHER_OUTPUTS = (
    "Give --max-error or --min-cosine, or run both models with --output-name to judge one output"
)
_BESIDE_PREDICTIONS = f"To judge the predictions alone, make both runs with --accept {UNREAD_OUTPUTS}"

_Check = tuple[str, float, Outcome]
"""A gate's name, its limit, and what it found."""


def apply_gates(
    gates: Gates,
    pairing: Pairing,
    row: Row,
    findings: Findings,
    speeds: Sequence[SpeedUp],
    class_title: Callable[[int], str],
) -> tuple[Row, list[GateResult]]:
    """Judge one batch size by every gate that applies, and give the row with its figure judged."""
    checks = list(_named(gates, pairing, row) if gates.replace_default else _default(gates, pairing, row))
    if row.figure and all(name != MAX_DROP for name, _, _ in checks):
        outcome = gate.max_drop(pairing.task.max_drop, row, pairing)
        checks += [(MAX_DROP, pairing.task.max_drop, outcome)] if outcome[0] == "FAIL" else []
    checks += _class_drop(gates, pairing, findings, class_title)
    results = [GateResult(name, limit, row.batch_size, *outcome) for name, limit, outcome in checks]
    if pairing.run.run.stopped_early or pairing.reference.run.stopped_early:
        results = [_so_far(each, pairing) for each in results]
    if obstacle := _obstacle(gates, pairing, row, findings):
        results[0] = _without_pass(results[0], obstacle)
    if row.figure and (drop := next((each for each in results if each.gate == MAX_DROP), None)):
        row = replace(row, figure=row.figure.judged(drop.limit / row.figure.kind.scale, drop.verdict))
    return row, [*results, *speed_gates(gates, pairing, row.batch_size, speeds)]


def gates_in_force(gates: Gates, pairing: Pairing) -> Gates:
    """Add the task's own gate, unless one that was named replaces it."""
    task = pairing.task
    if gates.replace_default:
        return gates
    if task.figure_kinds and task.is_labelled(pairing.reference.samples):
        return replace(gates, max_drop=task.max_drop)
    return replace(gates, **task.gate_without_figures)


def _named(gates: Gates, pairing: Pairing, row: Row) -> Iterator[_Check]:
    """Apply the gates that were named. Those on distance judge every output, and the others the main one."""
    yield from _checks(gates, pairing, row)
    if gates.max_error is None and gates.min_cosine is None:
        yield from _other_outputs(pairing, row)


def _default(gates: Gates, pairing: Pairing, row: Row) -> Iterator[_Check]:
    """Apply the task's own gate to the main output. Without labels, an equal one needs no more."""
    own = gates_in_force(gates, pairing)
    main = row.each_output[:1]
    equal = gate.equal_to_rounding(main, _FOR_A_TENSOR)
    needs_an_interval = own.min_agreement is not None and pairing.run.run.stopped_early
    if not own.replace_default or (own.max_drop is None and equal[0] == "PASS" and not needs_an_interval):
        yield _EQUAL, ROUNDING, equal
    else:
        yield from _checks(own, pairing, replace(row, each_output=main))
    yield from _other_outputs(pairing, row)


def _checks(gates: Gates, pairing: Pairing, row: Row) -> Iterator[_Check]:
    if (limit := gates.max_drop) is not None:
        yield MAX_DROP, limit, gate.max_drop(limit, row, pairing)
    if (limit := gates.min_agreement) is not None:
        yield _MIN_AGREEMENT, limit, gate.min_agreement(limit, row.each_output[0])
    if (limit := gates.min_psnr) is not None:
        yield "--min-psnr", limit, gate.min_psnr(limit, row.each_output[0])
    if (limit := gates.max_error) is not None:
        yield "--max-error", limit, gate.max_error(limit, row.each_output, gates)
    if (limit := gates.min_cosine) is not None:
        yield "--min-cosine", limit, gate.min_cosine(limit, row.each_output, gates)


def _other_outputs(pairing: Pairing, row: Row) -> Iterator[_Check]:
    if others := [each for each in row.each_output[1:] if each.role == "other"]:
        outcome = gate.equal_to_rounding(others, _FOR_OTHER_OUTPUTS)
        if pairing.task.decodes:
            outcome = gate.equal_to_rounding(others, _BESIDE_PREDICTIONS, _BESIDE_PREDICTIONS)
        yield "The check of the other outputs", ROUNDING, outcome


def _class_drop(
    gates: Gates, pairing: Pairing, findings: Findings, class_title: Callable[[int], str]
) -> Iterator[_Check]:
    """Fail a run that has certainly lost a class. Unless the limit was named, nothing else is said."""
    points = DEFAULT_MAX_CLASS_DROP if gates.max_class_drop is None else gates.max_class_drop
    drop = f"more than {points:g} {'point' if points == 1 else 'points'}"
    outcome: Outcome = "PASS", f"no class is shown to have lost {drop}"
    if findings.lost_classes is None:
        cause = pairing.no_figure_reason if pairing.task.figure_kinds else None
        cause = cause or "the outputs are not known to give classes. Give --task if they do"
        outcome = "INCONCLUSIVE", f"no class can be judged, because {cause}"
    elif lost := findings.lost_classes(points / 100):
        listed = [f"class {class_title(each.label)} has lost {drop} {each.evidence}" for each in lost]
        outcome = "FAIL", some_names(listed)
    if outcome[0] == "FAIL" or gates.max_class_drop is not None:
        yield "--max-class-drop", points, outcome


def _obstacle(gates: Gates, pairing: Pairing, row: Row, findings: Findings) -> str | None:
    """Say why these runs can prove nothing good, if they cannot."""
    reference, run = pairing.reference, pairing.run
    if (reference.run, reference.checksums) == (run.run, run.checksums):  # a copy too
        return "this is one run against itself. Give the port's own run"
    for whose, side in (("reference", reference.run), ("port", run.run)):
        if count := side.calibrated_samples:
            return f"the {whose} was calibrated on {count:,} of these samples. Judge it on others"
    if gates.replace_default:
        return None
    if reference.run.model.untrained:
        return "the models are untrained. To judge their outputs all the same, give --max-error"
    if (count := int(pairing.distinct.sum())) < FEWEST_SAMPLES:
        return (
            f"a default gate needs {FEWEST_SAMPLES} distinct samples, not {count}. Add more, or name a gate"
        )
    if row.outputs and not row.outputs.varies:
        return "the reference gives every sample the same output. Check its weights and the set's recipe"
    if findings.blind_spot and gate.equal_to_rounding(row.each_output[:1], "")[0] != "PASS":
        return f"{findings.blind_spot}. Judge on more varied samples, or give --max-error"
    return None


def may_have_lost_a_class(comparison: Comparison) -> bool:
    """Whether a class has lost beyond the default limit so far, in more than a single sample."""
    losses = (each for row in comparison.rows for each in row.class_losses)
    return any(
        each.reference_right - each.run_right > max(1, each.samples * DEFAULT_MAX_CLASS_DROP / 100)
        for each in losses
    )


def _so_far(result: GateResult, pairing: Pairing) -> GateResult:
    """Withdraw an early PASS that no interval backs, since the next sample could break it."""
    if result.verdict != "PASS":
        return result
    if result.gate not in (MAX_DROP, _MIN_AGREEMENT):
        return _without_pass(result, f"so far {result.finding}, but this gate needs every sample")
    if result.gate in pairing.task.gates_on_a_mean and pairing.run.run.batch_set.samples < EARLIEST_MEAN:
        return _without_pass(result, f"so far {result.finding}, but a rare failure may be yet to come")
    return result


def _without_pass(result: GateResult, obstacle: str) -> GateResult:
    """Put the obstacle in place of any finding but a FAIL, which stands whatever else is in doubt."""
    return result if result.verdict == "FAIL" else replace(result, verdict="INCONCLUSIVE", finding=obstacle)
