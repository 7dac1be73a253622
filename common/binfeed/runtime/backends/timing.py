"""The timing loops, the summary of their measurements, and warnings about those."""

import math
from array import array
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from binfeed.core.execution.resources import gc_paused
from binfeed.core.progress import Remarks
from binfeed.core.speed import UNSTABLE_SHARE, GpuTimes, Latency, Spread, UnderLoad
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.gpu_state import watching

Batch = TypeVar("Batch")

_WARM_UP_SHARE = 0.2
_RISK = 0.05
_ENQUEUE_SHARE = 0.8  # where trtexec warns too


class Trace(NamedTuple):
    """One batch's way through a GPU, in milliseconds.

    `enqueue` is the host's time in the launch call. `interval` runs from the end of the batch before, or for
    the first batch from its own start, so intervals add up to the time that a stream of batches took.
    """

    enqueue: float
    h2d: float
    compute: float
    d2h: float
    interval: float


class Speed(NamedTuple):
    """How fast a session ran one batch size. `throughput` is rows a second, and in a run samples a second."""

    throughput: float
    latency_ms: Latency
    gpu: GpuTimes | None = None
    under_load: UnderLoad | None = None

    def with_gpu(self, **fields: Any) -> "Speed":
        assert self.gpu is not None
        return self._replace(gpu=replace(self.gpu, **fields))


def time_on_host(
    call: Callable[[Batch], object], batches: Sequence[Batch], batch_size: int, budget_s: float
) -> Speed:
    """Time one call after another, host to host."""
    latency = summarise(time_calls(call, batches, budget_s))
    return Speed(batch_size * 1000 / latency.mean, latency)


def time_calls(call: Callable[[Batch], object], batches: Sequence[Batch], budget_s: float) -> Sequence[float]:
    """Give each call's seconds: after a warm-up, for `budget_s` and until there are enough for a median."""
    with gc_paused():  # a collection would be charged to the model
        _call_for(call, batches, budget_s * _WARM_UP_SHARE, least_calls=1)
        return _call_for(call, batches, budget_s, least_calls=calls_needed(50))


def time_if_slow(
    call: Callable[[Batch], object], batches: Sequence[Batch], batch_size: int, budget_s: float
) -> Speed | None:
    """Time a model that is warm for `budget_s` alone, if the calls for a median would take longer."""
    with gc_paused():
        [first] = _call_for(call, batches, 0, least_calls=1)
        if first * calls_needed(50) <= budget_s:
            return None
        rest = _call_for(call, batches, budget_s - first, least_calls=1) if first < budget_s else ()
    latency = summarise([first, *rest])
    return Speed(batch_size * 1000 / latency.mean, latency)


def time_on_gpu(
    trace: Callable[[], Generator[Trace, None, None]],
    batch_size: int,
    budget_s: float,
    device: Device,
    warn: Callable[[str], None],
) -> Speed:
    """Time an endless stream of batches stage by stage, with trtexec's definitions."""
    with gc_paused():
        _trace_for(trace(), budget_s * _WARM_UP_SHARE, least_batches=1)
        with watching(device) as state:
            enqueue, h2d, compute, d2h, interval = _trace_for(trace(), budget_s, calls_needed(50))
    for disturbance in state.disturbances() if budget_s else ():  # whoever gives no time wants no timing
        warn(f"While batch size {batch_size} was timed, {disturbance}")
    gpu = GpuTimes(
        enqueue_ms=_spread(enqueue),
        h2d_ms=_spread(h2d),
        compute_ms=_spread(compute),
        d2h_ms=_spread(d2h),
        state=state,
    )
    return Speed(batch_size * 1000 / float(interval.mean()), summarise((h2d + compute + d2h) / 1000), gpu)


def calls_needed(percentile: int) -> int:
    """Count the calls whose slowest lies above the true percentile with 95% confidence: 5, 29 and 299."""
    return math.ceil(math.log(_RISK) / math.log(percentile / 100))


def _spread(ms: NDArray[np.float64]) -> Spread:
    return Spread(
        median=float(np.median(ms)), mean=float(ms.mean()), min=float(ms.min()), max=float(ms.max())
    )


def summarise(seconds: Sequence[float] | NDArray[np.float64]) -> Latency:
    ms = np.asarray(seconds) * 1000

    def percentile(rank: int) -> float | None:
        return float(np.percentile(ms, rank)) if len(ms) >= calls_needed(rank) else None

    return Latency(
        p50=percentile(50),
        p90=percentile(90),
        p99=percentile(99),
        mean=float(ms.mean()),
        min=float(ms.min()),
        max=float(ms.max()),
        calls=len(ms),
        unstable=_variation(ms) > UNSTABLE_SHARE,
    )


def _variation(ms: NDArray[np.float64]) -> float:
    """Give the worst of scatter, drift and stalls, as a share of the median."""
    low, median, high = np.percentile(ms, (25, 50, 75))
    half = (len(ms) + 1) // 2
    drift = abs(np.median(ms[:half]) - np.median(ms[-half:]))
    return float(max(high - low, drift, ms.mean() - median) / median)


def _call_for(
    call: Callable[[Batch], object], batches: Sequence[Batch], span_s: float, least_calls: int
) -> Sequence[float]:
    seconds = array("d")
    deadline = perf_counter() + span_s
    for batch in cycle(batches):
        start = perf_counter()
        call(batch)
        end = perf_counter()
        seconds.append(end - start)
        if end >= deadline and len(seconds) >= least_calls:
            break
    return seconds


def _trace_for(
    traces: Generator[Trace, None, None], span_s: float, least_batches: int
) -> NDArray[np.float64]:
    """Collect traces as a row for each field of Trace, and a column for each batch."""
    values, width = array("d"), len(Trace._fields)
    deadline = perf_counter() + span_s
    with closing(traces):
        for trace in traces:
            values.extend(trace)
            if perf_counter() >= deadline and len(values) >= least_batches * width:
                break
    return np.asarray(values).reshape(-1, width).T


def review_timings(speeds: Mapping[int, Speed], budget_s: float, remarks: Remarks) -> None:
    """Warn of unstable timings, and say where something other than a GPU's arithmetic may set the pace."""
    unstable = [str(size) for size, speed in speeds.items() if speed.latency_ms.unstable]
    if unstable and budget_s:  # whoever gives no time wants no timing
        remarks.warn(
            f"Timings are unstable at batch size {', '.join(unstable)}: calls differ by more than "
            f"{UNSTABLE_SHARE:.0%}. Stop other work on this machine, or raise --time-budget."
        )
    sizes: dict[str, list[str]] = {}
    for size, speed in speeds.items():
        if speed.gpu:
            h2d, compute, d2h, enqueue = speed.gpu.medians
            is_slow_to_launch = enqueue > _ENQUEUE_SHARE * compute
            bounds = {
                "copying the input takes at least as long as": h2d >= compute,
                "copying the output takes at least as long as": d2h >= compute,
                f"launching takes over {_ENQUEUE_SHARE:.0%} of the time of": is_slow_to_launch,
            }
            for cause in filter(bounds.get, bounds):
                sizes.setdefault(cause, []).append(str(size))
    for cause, listed in sizes.items():
        remarks.note(
            f"At batch size {', '.join(listed)}, {cause} computing, and may be what limits the throughput."
        )
