"""The timing loop, and what may honestly be said of its measurements."""

import math
from array import array
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.session import Backend, PipelinedBackend, Trace
from binfeed.evaluate.run import GpuTimes, Latency, Spread
from binfeed.evaluate.views import Feed
from binfeed.execution.resources import gc_paused

UNSTABLE_SHARE = 0.10

_WARM_UP_SHARE = 0.2
_RISK = 0.05
_MOST_INPUTS = 8
_INPUT_BYTES = 128 << 20


class Speed(NamedTuple):
    """`throughput` is samples a second."""

    throughput: float
    latency_ms: Latency
    gpu: GpuTimes | None = None


def measure_speed(backend: Backend, inputs: Sequence[NDArray[Any]], budget_s: float) -> Speed:
    """Host to host, one call at a time; or, for a pipelined backend, by trtexec's definitions."""
    batch_size = len(inputs[0])
    if not isinstance(backend, PipelinedBackend):
        latency = summarise(time_calls(backend.run, inputs, budget_s))
        return Speed(batch_size * 1000 / latency.mean, latency)
    with gc_paused():  # a collection would be charged to the model
        _trace_for(backend, inputs, budget_s * _WARM_UP_SHARE, least_batches=1)
        enqueue, h2d, compute, d2h, interval = _trace_for(backend, inputs, budget_s, calls_needed(50))
    gpu = GpuTimes(
        enqueue_ms=_spread(enqueue),
        h2d_ms=_spread(h2d),
        compute_ms=_spread(compute),
        d2h_ms=_spread(d2h),
        cuda_graph=backend.used_cuda_graph(),
    )
    return Speed(batch_size * 1000 / float(interval.mean()), summarise((h2d + compute + d2h) / 1000), gpu)


def calls_needed(percentile: int) -> int:
    """The fewest calls whose slowest lies above the true percentile with 95% confidence: 5, 29 and 299."""
    return math.ceil(math.log(_RISK) / math.log(percentile / 100))


def timing_inputs(batch_set: Feed, batch_size: int) -> list[NDArray[Any]]:
    """A few full batches of real samples. A set smaller than one batch is repeated to fill it."""
    shape = (batch_size, *batch_set.sample_shape)
    fitting = _INPUT_BYTES // (math.prod(shape) * batch_set.dtype.itemsize)
    count = max(1, min(_MOST_INPUTS, fitting, batch_set.sample_count // batch_size))
    batches = [batch.data for batch in islice(batch_set.read(batch_size), count)]
    return [data if len(data) == batch_size else np.resize(data, shape) for data in batches]


def time_calls(
    call: Callable[[NDArray[Any]], object], inputs: Sequence[NDArray[Any]], budget_s: float
) -> Sequence[float]:
    """Seconds for each call: after a warm-up, for `budget_s` and until there are enough for a median."""
    with gc_paused():
        _call_for(call, inputs, budget_s * _WARM_UP_SHARE, least_calls=1)
        return _call_for(call, inputs, budget_s, least_calls=calls_needed(50))


def _trace_for(
    backend: PipelinedBackend, inputs: Sequence[NDArray[Any]], span_s: float, least_batches: int
) -> NDArray[np.float64]:
    """A row for each field of Trace, and a column for each batch."""
    values, width = array("d"), len(Trace._fields)
    deadline = perf_counter() + span_s
    with closing(backend.trace(inputs)) as traces:
        for trace in traces:
            values.extend(trace)
            if perf_counter() >= deadline and len(values) >= least_batches * width:
                break
    return np.asarray(values).reshape(-1, width).T


def _spread(ms: NDArray[np.float64]) -> Spread:
    return Spread(
        median=float(np.median(ms)), mean=float(ms.mean()), min=float(ms.min()), max=float(ms.max())
    )


def _call_for(
    call: Callable[[NDArray[Any]], object], inputs: Sequence[NDArray[Any]], span_s: float, least_calls: int
) -> Sequence[float]:
    seconds = array("d")
    deadline = perf_counter() + span_s
    for batch in cycle(inputs):
        start = perf_counter()
        call(batch)
        end = perf_counter()
        seconds.append(end - start)
        if end >= deadline and len(seconds) >= least_calls:
            break
    return seconds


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
    """The worst of scatter, drift and stalls, as a share of the median."""
    low, median, high = np.percentile(ms, (25, 50, 75))
    half = (len(ms) + 1) // 2
    drift = abs(np.median(ms[:half]) - np.median(ms[-half:]))
    return float(max(high - low, drift, ms.mean() - median) / median)
