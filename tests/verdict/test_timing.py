import gc

import numpy as np
import pytest

import binfeed
from binfeed.runtime.backends import timing
from tests.support.sets import write_arrays


@pytest.mark.parametrize(
    ("calls", "supported"),
    [(4, ""), (5, "p50"), (28, "p50"), (29, "p50 p90"), (298, "p50 p90"), (299, "p50 p90 p99")],
)
def test_a_percentile_needs_enough_calls(calls, supported):
    latency = timing.summarise([0.002] * calls)
    assert [name for name in ("p50", "p90", "p99") if getattr(latency, name)] == supported.split()


def test_statistics_are_in_milliseconds():
    latency = timing.summarise(np.arange(1, 302) / 1000)
    figures = (latency.min, latency.p50, latency.mean, latency.p90, latency.p99, latency.max, latency.calls)
    assert figures == pytest.approx((1, 151, 151, 271, 298, 301, 301))


@pytest.mark.parametrize(
    ("seconds", "unstable"),
    [
        pytest.param([1, 1.03] * 50, False, id="steady"),
        pytest.param([1] * 99 + [3], False, id="one slow call"),
        pytest.param([0.8, 1.2] * 50, True, id="scatter"),
        pytest.param(np.linspace(1, 1.3, 100), True, id="drift"),
        pytest.param([1] * 99 + [30], True, id="a stall that lowers the throughput"),
    ],
)
def test_unstable_timings_are_recognised(seconds, unstable):
    assert timing.summarise(seconds).unstable is unstable


@pytest.mark.parametrize(("budget_s", "warm_up", "timed"), [(20, 2, 20), (0, 1, 5)])
def test_the_loop_warms_up_then_spends_its_budget(monkeypatch, budget_s, warm_up, timed):
    seen = []  # on this clock the first call takes 3 s, and each later one 1 s
    monkeypatch.setattr(timing, "perf_counter", lambda: len(seen) + 2 * bool(seen))
    assert list(timing.time_calls(seen.append, ["a", "b"], budget_s)) == [1] * timed
    assert len(seen) == warm_up + timed
    assert set(seen) == {"a", "b"}
    assert gc.isenabled()


@pytest.mark.parametrize(("size", "rows"), [(2, [[1, 2], [3, 4]]), (7, [[1, 2, 3, 4, 5, 1, 2]])])
def test_inputs_are_full_batches_of_real_samples(tmp_path, monkeypatch, size, rows):
    batch_set = write_arrays(tmp_path / "set", np.arange(1, 6, dtype=np.float32).reshape(5, 1), batch_size=4)
    timed = []

    def time_calls(call, inputs, budget_s):
        timed.extend(each["input"][:, 0].tolist() for each in inputs)
        return [1.0] * 5

    monkeypatch.setattr(timing, "time_calls", time_calls)
    binfeed.bench(batch_set, lambda batch: batch, batch_size=size)
    assert timed == rows
