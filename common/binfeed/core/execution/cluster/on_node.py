"""The worker's side of a Ray task: check the node, fetch the work, and do the task's units."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from binfeed.core.execution.cluster.node_requirements import Expectation
from binfeed.core.execution.processes import picklable_error
from binfeed.core.execution.threads import UnitRunner, run_in_threads
from binfeed.core.progress import captured_warnings


@dataclass
class Outcome:
    """A task's answer: why its node is `unfit`, or else the `results` that came before any `error`."""

    unfit: str | None = None
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None
    warnings: list[str] = field(default_factory=list)
    work_s: float = 0.0


_ready: dict[str, tuple[Callable[[Any], Any], UnitRunner]] = {}


def serve(shared: Sequence[Any], units: Sequence[Any]) -> Outcome:
    """Do `units`. `shared` are Ray's references to the expectation and the work, fetched once a process.

    No process does a unit before it has met the expectation, whenever its node joined.
    """
    key = shared[-1].hex()
    with captured_warnings() as warnings:
        outcome = Outcome(warnings=warnings)
        if key not in _ready:
            _ready.clear()
            outcome.unfit = _set_up(key, *shared)
        if units and not outcome.unfit:
            _do_units(*_ready[key], units, outcome)
    return outcome


def _do_units(work: Callable[[Any], Any], run: UnitRunner, units: Sequence[Any], outcome: Outcome) -> None:
    start = time.monotonic()
    try:
        if run is run_in_threads:  # a new thread would need new buffers
            outcome.results.extend(map(work, units))
        else:
            run(work, units, workers=1, collect=outcome.results.append)
    except Exception as error:
        outcome.error = picklable_error(error)
    outcome.work_s = time.monotonic() - start


def _set_up(key: str, expectation_reference: Any, work_reference: Any = None) -> str | None:
    """Check this node, and fetch the work into `_ready`. Returns why the node is unfit, if it is."""
    import ray

    try:
        expectation: Expectation = ray.get(expectation_reference)
        fault = expectation.check_node()
        if work_reference and not fault:
            _ready[key] = ray.get(work_reference)
    except Exception as error:
        cause = getattr(error, "client_exc", error)  # Ray wraps whatever unpickling raises
        return f"cannot set up the work ({type(cause).__name__}: {str(cause).strip().rstrip('.')})"
    return fault
