"""Runs units of work in several processes of threads, where one process's GIL could not keep up."""

import multiprocessing
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from binfeed.core.errors import BinfeedError
from binfeed.core.execution.processes import (
    START_METHOD,
    cause_of_death,
    die_with_parent,
    picklable_error,
    start_process,
)
from binfeed.core.execution.threads import Result, Unit, UnitRunner, run_in_threads

MOST_THREADS = 8
"""In one process. Python holds the GIL for 8% of a decoder's time, so 12 would only just be kept busy."""

_EXIT_S = 30.0


def for_many_cores(run: UnitRunner, workers: int) -> UnitRunner:
    """Give the way to run that keeps so many workers busy."""
    return (
        run_in_pools if run is run_in_threads and workers > MOST_THREADS and START_METHOD == "fork" else run
    )


def run_in_pools(
    work: Callable[[Unit], Result], units: Sequence[Unit], *, workers: int, collect: Callable[[Result], None]
) -> None:
    """Fork a pool of threads for every few workers. Units are begun in order. This is a `UnitRunner`."""
    context = multiprocessing.get_context("fork")
    taken, count = context.Value("q", 0), -(-workers // MOST_THREADS)
    pools: dict[Any, Any] = {}
    try:
        for place in range(count):
            ours, theirs = context.Pipe(duplex=False)
            threads = len(range(place, workers, count))
            process = context.Process(target=_serve, args=(theirs, work, units, taken, threads), daemon=True)
            with theirs:
                start_process(process)
            pools[ours] = process
        left = len(units)
        while left:
            for pipe in wait(list(pools)):
                collect(_received(pipe, pools[pipe]))
                left -= 1
    finally:
        for process in pools.values():
            process.kill()
        for pipe, process in pools.items():
            process.join(_EXIT_S)
            pipe.close()


def _received(pipe: Any, process: Any) -> Any:
    try:
        outcome = pipe.recv()
    except EOFError:
        process.join(_EXIT_S)
        raise BinfeedError(
            f"A worker process {cause_of_death(process.exitcode)}. Repeat the command."
        ) from None
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


def _serve(
    pipe: Connection, work: Callable[[Any], Any], units: Sequence[Any], taken: Any, threads: int
) -> None:
    """Do the next unit on each thread, until none is left. Then wait, so that any exit is a fault."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    sending = threading.Lock()

    def serve() -> None:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(units):
                return
            try:
                outcome = pickle.dumps((work(units[index]),))
            except Exception as error:
                outcome = pickle.dumps(picklable_error(error))
            with sending:
                pipe.send_bytes(outcome)

    for _ in range(threads):
        threading.Thread(target=serve, daemon=True).start()
    threading.Event().wait()
