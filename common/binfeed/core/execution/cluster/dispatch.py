"""Hands units to a cluster's nodes, a bounded number at a time, and again where a worker died."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from binfeed.core.errors import BinfeedError
from binfeed.core.execution.cluster.node_requirements import Expectation, NodeRequirements
from binfeed.core.execution.cluster.on_node import Outcome
from binfeed.core.execution.threads import UnitRunner
from binfeed.core.progress import warn
from binfeed.core.text import counted, reason_table, some_names

ATTEMPTS = 4

_TASKS_PER_CPU = 2  # so that the next is there when one ends
_TASK_S = 0.5  # quick units share a task, since a task costs about as much as an image
_MOST_UNITS_IN_TASK = 256
_POLL_S = 1.0
_ANSWER_S = 120.0
_WIND_DOWN_S = 5.0
_WAY_OUT = (
    "Every node needs the data and the output folder at the same paths, and the same packages. "
    "Correct that, or take those nodes out of the cluster."
)


class Cluster:
    """A connected Ray cluster whose nodes all meet `needs`. `most_tasks` bounds the tasks in flight."""

    def __init__(self, ray: ModuleType, needs: NodeRequirements, most_tasks: int | None) -> None:
        self._ray, self._most_tasks = ray, most_tasks
        # Retries are ours, to split a task and name its unit.
        self._task = ray.remote(max_retries=0)(_task_function())
        self._expectation = ray.put(Expectation.of(needs))
        self._unfit: dict[str, str] = {}
        self._warned: set[str] = set()
        self._names: dict[str, str] = {}
        self._check_nodes()

    def _nodes(self) -> dict[str, dict[str, float]]:
        """Give the resources of each node that can be given work."""
        nodes = {}
        for node in self._ray.nodes():
            key = node["NodeID"]
            self._names[key] = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {key[:8]})"
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1 and key not in self._unfit:
                nodes[key] = node["Resources"]
        return nodes

    def _check_nodes(self) -> None:
        if not (nodes := self._nodes()):
            raise BinfeedError("No node of the Ray cluster has a CPU to offer. Start its workers first.")
        pinned = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        checks = {
            self._task.options(num_cpus=0, scheduling_strategy=pinned(node, soft=False)).remote(
                [self._expectation], pickle.dumps([])
            ): node
            for node in nodes
        }
        answered, silent = self._ray.wait(list(checks), num_returns=len(checks), timeout=_ANSWER_S)
        self._unfit.update((checks[check], f"gave no answer in {_ANSWER_S:g} s") for check in silent)
        for check in answered:
            # Should a node that has just died live on, it meets the check again in its first task.
            if (answer := self._receive(check)) and answer[1].unfit:
                self._unfit[checks[check]] = answer[1].unfit
        if self._unfit:
            raise self._refusal()

    def _refusal(self) -> BinfeedError:
        table = reason_table([(self._names[node], fault) for node, fault in self._unfit.items()])
        return BinfeedError(
            f"{counted(len(self._unfit), 'Ray node')} cannot do the work:\n{table}\n{_WAY_OUT}"
        )

    def _receive(self, task: Any) -> tuple[str, Outcome] | None:
        """Fetch a task's node and outcome, or None if its worker or node died."""
        try:
            node, answer = self._ray.get(task)
        except self._ray.exceptions.RayTaskError:
            raise
        except self._ray.exceptions.RayError:
            return None
        return node, Outcome(unfit=answer) if isinstance(answer, str) else pickle.loads(answer)

    def map(
        self,
        work: Callable[[Any], Any],
        units: Sequence[Any],
        collect: Callable[[Any], None],
        *,
        run: UnitRunner,
        worker_bytes: int,
    ) -> None:
        """Do `Executor.map` on the nodes. `work` reaches each process once; a task carries only its units."""
        shared = [self._expectation, self._ray.put((work, run))]
        queue = _Queue(units)
        in_flight: dict[Any, list[int]] = {}
        nodes, counted_at = self._wait_for_nodes(), time.monotonic()
        try:
            while queue or in_flight:
                if time.monotonic() - counted_at > _POLL_S:
                    nodes, counted_at = self._wait_for_nodes(), time.monotonic()
                window = self._most_tasks or _TASKS_PER_CPU * int(sum(each["CPU"] for each in nodes.values()))
                task = self._task.options(**self._placement(nodes.values(), worker_bytes))
                while queue and len(in_flight) < window:
                    positions = queue.take(window)
                    in_flight[task.remote(shared, pickle.dumps([units[each] for each in positions]))] = (
                        positions
                    )
                self._ray.wait(list(in_flight), timeout=_POLL_S)
                for ended in self._ray.wait(list(in_flight), num_returns=len(in_flight), timeout=0)[0]:
                    self._handle(self._receive(ended), in_flight.pop(ended), queue, collect)
        finally:
            for running in in_flight:
                self._ray.cancel(running, force=True)
            if in_flight:
                self._ray.wait(list(in_flight), num_returns=len(in_flight), timeout=_WIND_DOWN_S)

    def _wait_for_nodes(self) -> dict[str, dict[str, float]]:
        deadline = time.monotonic() + _ANSWER_S
        while not (nodes := self._nodes()):
            if self._unfit:
                raise self._refusal()
            if time.monotonic() > deadline:
                raise BinfeedError("The Ray cluster has lost all its workers. Repeat the command to resume.")
            time.sleep(_POLL_S)
        return nodes

    def _placement(self, nodes: Iterable[dict[str, float]], worker_bytes: int) -> dict[str, Any]:
        """Give Ray's options for a task. One that needs more memory than any node has would wait for ever."""
        memory = min(worker_bytes, int(max(node.get("memory", 0) for node in nodes)))
        elsewhere = {"ray.io/node-id": f"!in({','.join(self._unfit)})"} if self._unfit else None
        return {"num_cpus": 1, "memory": memory or None, "label_selector": elsewhere}

    def _handle(
        self,
        answer: tuple[str, Outcome] | None,
        positions: list[int],
        queue: "_Queue",
        collect: Callable[..., None],
    ) -> None:
        if answer is None:
            queue.retry_after_death(positions)
            return
        node, outcome = answer
        for warning in outcome.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)
        if outcome.unfit:
            if node not in self._unfit:
                self._unfit[node] = outcome.unfit
                self._wait_for_nodes()
                warn(f"The Ray node {self._names.get(node, node)} gets no work: it {outcome.unfit}.")
            queue.put_back(positions)
            return
        queue.record_time(len(outcome.results), outcome.work_s)
        for result in outcome.results:
            collect(result)
        if outcome.error:
            raise outcome.error


class _Queue:
    """The positions of the units that wait. One whose worker has died gets a task of its own from then on."""

    def __init__(self, units: Sequence[Any]) -> None:
        self._units = units
        self._waiting = deque(range(len(units)))
        self._deaths: Counter[int] = Counter()
        self._done, self._spent_s = 0, 0.0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self, window: int) -> list[int]:
        in_task_time = int(_TASK_S * self._done / self._spent_s) if self._spent_s else 1
        size = min(in_task_time, _MOST_UNITS_IN_TASK, len(self._waiting) // window)
        positions = [self._waiting.popleft()]
        while len(positions) < size and not (self._deaths[positions[0]] or self._deaths[self._waiting[0]]):
            positions.append(self._waiting.popleft())
        return positions

    def record_time(self, count: int, seconds: float) -> None:
        self._done += count
        self._spent_s += seconds

    def put_back(self, positions: Sequence[int]) -> None:
        self._waiting.extendleft(reversed(positions))

    def retry_after_death(self, positions: Sequence[int]) -> None:
        self._deaths.update(positions)
        if self._deaths[positions[0]] >= ATTEMPTS:
            raise BinfeedError(
                f"A Ray worker died {ATTEMPTS} times on {_name(self._units[positions[0]])}. Its node may be "
                "out of memory, or a sample may crash its decoder. Repeat the command with fewer --workers."
            )
        self.put_back(positions)


def _name(unit: Any) -> str:
    """Name a unit for a message: a batch file by its name, or some records by their sources."""
    return str(unit.name) if hasattr(unit, "name") else some_names([record.source for record in unit])


def _task_function() -> Callable[..., tuple[str, bytes | str]]:
    """Make the function that Ray runs. A nested one is sent whole, so a node without binfeed can answer."""

    def binfeed_task(shared: Sequence[Any], units: bytes) -> tuple[str, bytes | str]:
        import ray

        node = ray.get_runtime_context().get_node_id()
        try:
            from binfeed.core.execution.cluster.on_node import serve

            return node, pickle.dumps(serve(shared, pickle.loads(units)))
        except Exception as error:
            return node, f"cannot run binfeed ({type(error).__name__}: {error})"

    return binfeed_task
