"""What happens inside one of Ray's worker processes."""

import io
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from typing import Any

from binfeed.execution.cluster.node_requirements import Expectation
from binfeed.execution.processes import portable
from binfeed.execution.threads import Runner, run_in_threads


@dataclass
class Outcome:
    """`unfit` tells why the node did nothing. `results` are those before any `error`."""

    unfit: str | None = None
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None
    warnings: list[str] = field(default_factory=list)
    work_s: float = 0.0


_ready: dict[str, tuple[Callable[[Any], Any], Runner]] = {}


def serve(shared: Sequence[Any], units: Sequence[Any]) -> Outcome:
    """`shared` are Ray's references to the expectation and the work, which a process fetches only once.

    No process does a unit before it has met the expectation, whenever its node joined.
    """
    outcome = Outcome()
    key = shared[-1].hex()
    if key not in _ready:
        _ready.clear()
        with redirect_stderr(io.StringIO()) as said:
            outcome.unfit = _set_up(key, *shared)
        outcome.warnings = [line for line in said.getvalue().splitlines() if line.startswith("Warning: ")]
    if outcome.unfit or not units:
        return outcome
    work, run = _ready[key]
    start = time.monotonic()
    try:
        if run is run_in_threads:  # a new thread would need new buffers
            outcome.results.extend(map(work, units))
        else:
            run(work, units, workers=1, collect=outcome.results.append)
    except Exception as error:
        outcome.error = portable(error)
    outcome.work_s = time.monotonic() - start
    return outcome


def _set_up(key: str, expectation_reference: Any, work_reference: Any = None) -> str | None:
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
