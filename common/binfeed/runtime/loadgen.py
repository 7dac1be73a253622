"""Runs a session under MLCommons' LoadGen, which sends the queries, times them and judges the test.

Queries are answered on the thread that made the session, in batches of one size, so no backend sees a new
shape while it is timed.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.resources import gc_paused
from binfeed.core.extras import require_extra
from binfeed.core.files import writing
from binfeed.core.flags import option
from binfeed.core.progress import note
from binfeed.core.publishing import Draft
from binfeed.core.speed import UnderLoad
from binfeed.runtime.answers import named_inputs
from binfeed.runtime.backends.session import Arrays, Session
from binfeed.runtime.library_calls import deferring_signals
from binfeed.runtime.views import Feed

_MOST_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 30
_MOST_TRIALS = 10
_RATE_PRECISION = 0.05
_LONGEST_TRIAL_S = 300.0
_NOTED_FROM_S = 2.0
_LONGEST_LATENCY_MS = 3_600_000
_RESULT_MARK = ":::MLLOG "


class _Scenario(NamedTuple):
    """One of LoadGen's scenarios, with the keys in its log. Its `percentile` needs `least_queries`."""

    name: str
    samples_a_query: int | None
    least_queries: int
    percentile: int | None = None
    latency_key: str | None = None
    rate_key: str | None = None


# A stream's result is the early-stopping estimate: a latency that the percentile is 99% sure to be within.
_SCENARIOS = {
    "single-stream": _Scenario("SingleStream", 1, 64, 90, "early_stopping_latency_ss"),
    "multi-stream": _Scenario("MultiStream", 8, 662, 99, "early_stopping_latency_ms"),
    "server": _Scenario(
        "Server", 1, 662, 99, "result_99.00_percentile_latency_ns", "result_completed_samples_per_sec"
    ),
    "offline": _Scenario("Offline", None, 64, rate_key="result_samples_per_second"),
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The scenario to run, if any. `max_latency_ms` is the server's bound on the 99th percentile."""

    scenario: str | None = option("--scenario", None)
    max_latency_ms: float | None = option("--max-latency", None)

    def __post_init__(self) -> None:
        if self.scenario == "server" and self.max_latency_ms is None:
            raise UsageError(
                "--scenario server finds the highest rate within a latency. Give --max-latency MS."
            )
        if self.scenario != "server" and self.max_latency_ms is not None:
            raise UsageError("For bench, --max-latency is the bound of --scenario server. Give that too.")
        if self.max_latency_ms is not None and not 0 < self.max_latency_ms <= _LONGEST_LATENCY_MS:
            raise UsageError(
                f"--max-latency is {self.max_latency_ms:g}. Give above 0, up to {_LONGEST_LATENCY_MS:,} ms."
            )
        if self.scenario:
            require_extra("loadgen", "--scenario")

    @property
    def samples_a_query(self) -> int | None:
        return _SCENARIOS[self.scenario].samples_a_query if self.scenario else None


class _Trial(NamedTuple):
    """One LoadGen test at `rate` samples a second: the values in its detailed log, and its logs by kind."""

    rate: float
    samples: int
    was_stopped: bool
    values: dict[str, Any]
    logs: dict[str, bytes]

    @property
    def valid(self) -> bool:
        return bool(self.values["result_validity"] == "VALID") and not self.was_stopped


def measure_under_load(
    session: Session,
    feed: Feed,
    batch_size: int,
    throughput: float,
    options: LoadOptions,
    budget_s: float,
    draft: Draft,
) -> UnderLoad:
    """Run the scenario, and put its logs in `draft`. `throughput` is what the plain timing loop reached."""
    assert options.scenario
    scenario = _SCENARIOS[options.scenario]
    system = _SystemUnderTest(session, feed, batch_size, options, budget_s)
    if options.max_latency_ms is None:
        trial = system.run_trial(throughput * 1.1)
        if not trial.values["result_min_duration_met"]:  # it ran out of queries, which it makes beforehand
            trial = system.run_trial(trial.rate * 3)
    else:
        trial = _highest_rate(system, throughput, max(budget_s, _LONGEST_TRIAL_S))
    for kind, text in trial.logs.items():
        with writing(draft.folder):
            draft.file(f"loadgen/mlperf_log_{kind}_bs{batch_size}.txt").write_bytes(text)
    values = {} if trial.was_stopped else trial.values  # its last queries were held back
    latency_ns = values.get(scenario.latency_key or "")  # 0 where there were too few queries for an estimate
    return UnderLoad(
        scenario=options.scenario,
        valid=trial.valid,
        throughput=values.get(scenario.rate_key or ""),
        percentile=scenario.percentile,
        latency_ms=latency_ns / 1e6 if latency_ns else None,
        max_latency_ms=options.max_latency_ms,
        samples=trial.samples,
        fault=None if trial.valid else _fault(trial, options),
    )


def _highest_rate(system: "_SystemUnderTest", capacity: float, longest_s: float) -> _Trial:
    """Bisect below `capacity`. Gives the fastest valid trial, else the slowest of all.

    LoadGen's own search needs a valid rate to start from, and a short test can pass above the capacity.
    """
    low, high, best = 0.0, capacity, None
    for _ in range(_MOST_TRIALS):
        trial = system.run_trial((low + high) / 2)
        low, high, best = (trial.rate, high, trial) if trial.valid else (low, trial.rate, best)
        is_next_too_long = best is None and system.expected_s(high / 2) > longest_s
        if high - low <= _RATE_PRECISION * high or is_next_too_long:
            break
    return best or trial


def _fault(trial: _Trial, options: LoadOptions) -> str:
    if options.max_latency_ms is not None:
        return (
            f"no rate down to {trial.rate:,.1f} samples/s keeps 99% of the queries within "
            f"{options.max_latency_ms:g} ms. Raise --max-latency, or try a smaller --batch-size."
        )
    reason = trial.values.get("result_invalid_reason") or trial.values.get("early_stopping_result")
    return f"the test was too short. Run it again. LoadGen says: {' '.join(str(reason).split())}"


class _SystemUnderTest:
    """Answers LoadGen's queries with the set's first samples, which it keeps in memory."""

    def __init__(
        self, session: Session, feed: Feed, batch_size: int, options: LoadOptions, budget_s: float
    ) -> None:
        import mlperf_loadgen

        self._loadgen, self._session, self._batch_size = mlperf_loadgen, session.for_timing(), batch_size
        self._options, self._budget_s = options, budget_s
        self._scenario = _SCENARIOS[str(options.scenario)]
        batch_set, self._views = feed.batch_set, feed.rows_a_sample
        fitting = _SAMPLE_BYTES // (math.prod(batch_set.sample_shape) * batch_set.dtype.itemsize)
        self._sample_count = max(1, min(_MOST_SAMPLES, fitting, batch_set.sample_count))
        rows = feed.first_rows(self._sample_count * self._views)
        self._rows = [
            named_inputs(session, row[None], batch_set, range(i, i + 1)) for i, row in enumerate(rows)
        ]
        self._errors: list[BaseException] = []

    def expected_s(self, rate: float) -> float:
        """Estimate how long a trial takes."""
        return max(self._budget_s, self._scenario.least_queries * self._query_s(rate))

    def _query_s(self, rate: float) -> float:
        """Give the time from one query to the next. A stream's query has whole batches to itself."""
        if self._scenario.rate_key or not self._scenario.samples_a_query:
            return 1 / rate
        batches = math.ceil(self._scenario.samples_a_query * self._views / self._batch_size)
        return batches * self._batch_size / self._views / rate

    def run_trial(self, rate: float) -> _Trial:
        """Run one test. `rate` is the server's arrivals a second, and otherwise a guess at the throughput."""
        loadgen = self._loadgen
        for _ in self._session.run_each([self._batch(np.arange(1))] * 3):  # another size may have run last
            pass
        self._answered = self._late = 0
        self._late_allowed = self.expected_s(rate) * rate / 100 + 1
        self._held: list[Any] = []
        # No progress bar, since drawing one would show in the 99th percentile.
        if (expected_s := self.expected_s(rate)) >= _NOTED_FROM_S:
            arrivals = f" and {rate:,.1f} queries/s" if self._options.max_latency_ms else ""
            note(
                f"LoadGen's test at batch size {self._batch_size}{arrivals} takes about {expected_s:,.0f} s."
            )
        with (
            tempfile.TemporaryDirectory(prefix="binfeed-") as folder,
            deferring_signals(self._errors.append),
            gc_paused(),
        ):
            logging = loadgen.LogSettings()
            logging.log_output.outdir, logging.enable_trace = folder, False
            system = loadgen.ConstructSUT(self._issue, self._flush)
            samples = loadgen.ConstructQSL(self._sample_count, self._sample_count, len, len)
            # By default, a file audit.config in the working folder would override the settings.
            loadgen.StartTestWithLogSettings(system, samples, self._settings(rate), logging, f"{folder}/none")
            loadgen.DestroyQSL(samples)
            loadgen.DestroySUT(system)
            logs = {
                kind: Path(folder, f"mlperf_log_{kind}.txt").read_bytes() for kind in ("summary", "detail")
            }
        if self._errors:
            raise self._errors[-1]
        return _Trial(rate, self._answered, self._is_stopping, _logged_values(logs["detail"]), logs)

    def _settings(self, rate: float) -> Any:
        settings = self._loadgen.TestSettings()
        settings.scenario = getattr(self._loadgen.TestScenario, self._scenario.name)
        settings.min_duration_ms = round(self._budget_s * 1000)
        settings.min_query_count = self._scenario.least_queries
        settings.single_stream_expected_latency_ns = 1e9 * self._query_s(rate)
        settings.multi_stream_expected_latency_ns = 1e9 * self._query_s(rate)
        settings.offline_expected_qps = settings.server_target_qps = rate
        if self._options.max_latency_ms is not None:
            settings.server_target_latency_ns = round(self._options.max_latency_ms * 1e6)
            # Queries that came due during a call then arrive together, and are timed from when they were due.
            settings.server_coalesce_queries = True
            settings.server_max_async_queries = 1  # so that holding queries back ends the test
        return settings

    @property
    def _is_stopping(self) -> bool:
        return bool(self._errors) or self._late > self._late_allowed

    def _issue(self, queries: Sequence[Any]) -> None:
        """LoadGen's callback. An exception that left it would crash the process, so it is kept for later."""
        before = self._answered
        try:
            if not self._is_stopping:
                self._answer(queries)
        except BaseException as error:
            self._errors.append(error)
        self._held += queries[self._answered - before :]
        if self._held and self._options.max_latency_ms is None:  # the other scenarios wait for each answer
            self._flush()

    def _answer(self, queries: Sequence[Any]) -> None:
        began, size, done = perf_counter(), self._batch_size, 0
        rows = np.add.outer([query.index * self._views for query in queries], range(self._views)).ravel()
        ends = range(size, len(rows) + size, size)
        with closing(self._session.run_each(self._batch(rows[end - size : end]) for end in ends)) as answers:
            for end, _ in zip(ends, answers, strict=True):
                finished = queries[done : end // self._views]
                self._complete(finished)
                done, self._answered = done + len(finished), self._answered + len(finished)
                # These are late whatever their wait before, and over 1% of them rule a server's rate out.
                if (perf_counter() - began) * 1000 > (self._options.max_latency_ms or math.inf):
                    self._late += len(finished)
                if self._is_stopping:
                    return

    def _batch(self, rows: NDArray[Any]) -> Arrays:
        """Gather a batch, which repeats its rows if they are too few."""
        if self._batch_size == 1:  # needs no copy
            return self._rows[int(rows[0])]
        chosen = [self._rows[row] for row in np.resize(rows, self._batch_size).tolist()]
        return {name: np.concatenate([each[name] for each in chosen]) for name in chosen[0]}

    def _complete(self, queries: Sequence[Any]) -> None:
        self._loadgen.QuerySamplesComplete(
            [self._loadgen.QuerySampleResponse(each.id, 0, 0) for each in queries]
        )

    def _flush(self) -> None:
        self._complete(self._held)
        self._held = []


def _logged_values(detail: bytes) -> dict[str, Any]:
    """Read a detailed log, whose lines are JSON unless they hold an undefined figure."""
    values = {}
    for line in detail.decode(errors="replace").splitlines():
        try:
            entry = json.loads(line.removeprefix(_RESULT_MARK))
        except ValueError:
            continue
        values[entry["key"]] = entry["value"]
    if "result_validity" not in values:
        raise BinfeedError("LoadGen's log has no result. Check the free space in the temporary folder.")
    return values
