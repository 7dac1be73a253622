"""One way to run a command's units of work, on this machine or on a Ray cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

from binfeed.core.execution.cluster.connection import connected
from binfeed.core.execution.cluster.dispatch import Cluster
from binfeed.core.execution.cluster.node_requirements import NodeRequirements
from binfeed.core.execution.pools import for_many_cores
from binfeed.core.execution.resources import usable_cores, workers_that_fit
from binfeed.core.execution.threads import Result, Unit, UnitRunner, run_in_threads
from binfeed.core.progress import warn
from binfeed.core.text import byte_size, counted


class Executor:
    """Runs units of work here, or on the Ray cluster at the address `ray`.

    It connects only when there is work. `workers` of None means every core.
    """

    def __init__(self, workers: int | None, ray: str | None, needs: NodeRequirements) -> None:
        self._workers, self._address, self._needs = workers, ray, needs
        self._cluster: Cluster | None = None
        self._connection = ExitStack()
        self._told_of_memory = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @property
    def needs_connecting(self) -> bool:
        return bool(self._address) and self._cluster is None

    def connect(self) -> None:
        """Connect to the cluster, if any, and refuse it if a node is unfit for the work. Safe to repeat."""
        if self._address and not self._cluster:
            ray = self._connection.enter_context(connected(self._address, self._workers))
            self._cluster = Cluster(ray, self._needs, self._workers)

    def map(
        self,
        work: Callable[[Unit], Result],
        units: Sequence[Unit],
        collect: Callable[[Result], None],
        *,
        run: UnitRunner = run_in_threads,
        worker_bytes: int = 0,
    ) -> None:
        """Call `work` on each unit, and `collect` on each result, in any order but on this thread.

        `run` runs the units on whichever machine gets them, where a worker takes `worker_bytes` of memory.
        """
        if not units:
            return
        self.connect()
        if self._cluster:
            self._cluster.map(work, units, collect, run=run, worker_bytes=worker_bytes)
            return
        requested = min(len(units), usable_cores() if self._workers is None else self._workers)
        workers = workers_that_fit(requested, worker_bytes)
        if workers < requested and not self._told_of_memory:
            self._told_of_memory = True
            warn(
                f"There is memory for {counted(workers, 'worker')}, not {requested:,}: "
                f"each may take {byte_size(worker_bytes)}."
            )
        for_many_cores(run, workers)(work, units, workers=workers, collect=collect)
