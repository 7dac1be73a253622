"""The gates on a run's speed."""

from collections.abc import Iterator, Sequence

from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.gates import Gates, Outcome
from binfeed.verdict.comparison.result import GateResult, SpeedUp
from binfeed.verdict.run import Result, Run

_NEAR_A_TIME_LIMIT = 1.25  # as a factor, either way
_EMULATED: Outcome = (
    "INCONCLUSIVE",
    "the precision is emulated, so its speed is unknown. Time it on a device that computes in it",
)


def speed_gates(gates: Gates, pairing: Pairing, size: int, speeds: Sequence[SpeedUp]) -> Iterator[GateResult]:
    """Judge one batch size by each gate on speed that is named."""
    run = pairing.run.run
    if (limit := gates.max_slowdown) is not None:
        speed = next((each for each in speeds if each.batch_size == size), None)
        yield GateResult("--max-slowdown", limit, size, *_max_slowdown(limit, speed, pairing))
    if (limit := gates.max_latency_ms) is not None:
        result = next(each for each in run.results if each.batch_size == size)
        yield GateResult("--max-latency", limit, size, *_max_latency(limit, result, run))


def _max_slowdown(limit: float, speed: SpeedUp | None, pairing: Pairing) -> Outcome:
    if pairing.reference.run.emulated or pairing.run.run.emulated:
        return _EMULATED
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


def _max_latency(limit_ms: float, result: Result, run: Run) -> Outcome:
    if run.emulated:
        return _EMULATED
    if result.latency_ms is None or (median := result.latency_ms.p50) is None:
        return "INCONCLUSIVE", "the run has no median latency"
    finding = f"the median latency is {median:.4g} ms, and the limit {limit_ms:g} ms"
    return _timed(median, limit_ms, result.latency_ms.unstable, finding)


def _timed(value: float, limit: float, unstable: bool, finding: str) -> Outcome:
    if unstable and limit / _NEAR_A_TIME_LIMIT < value < limit * _NEAR_A_TIME_LIMIT:
        return (
            "INCONCLUSIVE",
            f"{finding}, but the timings are unstable. Stop other work, or raise --time-budget",
        )
    return "PASS" if value <= limit else "FAIL", finding
