"""Runs units of work in processes, so that a sample that hangs or crashes costs only itself."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.execution.sample_timeout import DEFAULT_TIME_LIMIT_S, enable_timeout
from binfeed.core.execution.threads import Result, Unit

# A fork inherits torch and OpenMMLab, which take seconds to import. Elsewhere, forking is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_SOURCE, _DONE, _FAILED = "source", "done", "failed"  # the kinds of message from a worker
_POLL_S = 0.5
_SUSPENDED_S = 2.0  # a longer gap between two polls means that the run was stopped, as by Ctrl-Z
# A killed process has to free its memory first, which takes seconds on a busy machine.
# Only one that is stuck in the kernel, on a dead mount, takes this long.
_EXIT_S = 30.0
_PR_SET_PDEATHSIG = 1


class Processes:
    """A `UnitRunner` that uses processes, for units that mark each sample with `working_on`.

    A sample that hangs or crashes its worker is remembered as broken, and a new worker repeats the unit.
    """

    def __init__(self, time_limit_s: float | None = None) -> None:
        self._time_limit_s = time_limit_s or DEFAULT_TIME_LIMIT_S
        self._fatal: dict[str, BrokenSampleError] = {}

    def __call__(
        self,
        work: Callable[[Unit], Result],
        units: Sequence[Unit],
        *,
        workers: int,
        collect: Callable[[Result], None],
    ) -> None:
        if workers < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        waiting = deque(units)
        pool: list[_Worker] = []
        polled_at = resumed_at = time.monotonic()

        def start_worker(unit: Unit) -> None:
            pool.append(_Worker(work, self._time_limit_s, self._fatal))
            pool[-1].start()
            pool[-1].send(unit)

        try:
            while waiting and len(pool) < workers:
                start_worker(waiting.popleft())
            while busy := [worker for worker in pool if worker.is_busy]:
                ready = _poll(busy)
                if (now := time.monotonic()) - polled_at > _SUSPENDED_S:
                    resumed_at = now
                polled_at = now
                for worker in ready:
                    if not worker.receive(collect):
                        worker.close(time.monotonic() + _EXIT_S)
                        pool.remove(worker)
                        self._blame(worker, was_suspended=worker.source_began_at < resumed_at)
                        start_worker(worker.unit)
                    elif waiting and not worker.is_busy:
                        worker.send(waiting.popleft())
        finally:
            for worker in pool:
                worker.kill()
            deadline = time.monotonic() + _EXIT_S
            for worker in pool:
                worker.close(deadline)

    def _blame(self, worker: "_Worker", *, was_suspended: bool) -> None:
        """Record a dead worker's sample as broken, unless its time ran out while the run was stopped."""
        code = worker.process.exitcode
        if worker.source is None:
            raise BinfeedError(f"A worker process {cause_of_death(code)}. Repeat the command.")
        if code != -signal.SIGALRM:
            self._fatal[worker.source] = BrokenSampleError("crashed", f"its worker {cause_of_death(code)}")
        elif not was_suspended:
            reason = f"not decoded after {self._time_limit_s:g} s; if it is only long, raise --time-limit"
            self._fatal[worker.source] = BrokenSampleError("timed-out", reason)


def thread_local_objects() -> list[object]:
    """List this thread's thread-local objects, which it must hold on to while another thread starts workers.

    A forked child otherwise frees them, and PyAV's then wait for threads that the child lacks.
    """
    return [dict(vars(each)) for each in gc.get_objects() if type(each) is threading.local]


class _Worker:
    """The parent's view of one process. `source` is the sample that it is on."""

    def __init__(
        self, work: Callable[[Any], Any], time_limit_s: float, fatal: Mapping[str, BrokenSampleError]
    ) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, self._far_end = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(self._far_end, work, time_limit_s, fatal), daemon=True
        )
        self.is_busy = False
        self.unit: Any = None
        self.source: str | None = None
        self.source_began_at = 0.0

    def start(self) -> None:
        with self._far_end:
            start_process(self.process)

    def send(self, unit: object) -> None:
        self.unit, self.is_busy = unit, True
        with suppress(ConnectionError):  # `receive` finds it dead
            self.pipe.send(unit)

    def receive(self, collect: Callable[[Any], None]) -> bool:
        """Handle one message. Returns False if the process has died."""
        try:
            if not self.pipe.poll():
                return False
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            return False
        if kind == _SOURCE:
            self.source, self.source_began_at = value
        elif kind == _DONE:
            self.is_busy = False
            collect(value)
        elif kind == _FAILED:
            raise value
        return True

    def kill(self) -> None:
        if self.process.pid is not None:
            self.process.kill()

    def close(self, deadline: float) -> None:
        """Wait for a process that is ending, and release its pipe."""
        while self.process.is_alive() and time.monotonic() < deadline:
            self.process.join(_POLL_S)  # in steps, since `join` also waits for the worker's children
        self.kill()
        self.pipe.close()


def start_process(process: Any) -> None:
    # Until the worker ignores Ctrl-C, one would print its traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    # A child that collected our garbage, such as an ONNX Runtime session, would wait for threads it lacks.
    gc.freeze()
    try:
        process.start()
    except OSError as error:
        raise BinfeedError(
            f"Cannot start a worker process: {error.strerror}. Use fewer --workers."
        ) from error
    finally:
        gc.unfreeze()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _poll(busy: Sequence[_Worker]) -> list[_Worker]:
    """Wait for workers that have a message or have died. A dead one's child may hold its pipe open."""
    ready = wait([worker.pipe for worker in busy], _POLL_S)
    return [worker for worker in busy if worker.pipe in ready or not worker.process.is_alive()]


def cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out; fewer --workers need less"
    if exit_code is not None and exit_code < 0:
        return f"crashed ({signal.strsignal(-exit_code)})"
    return f"crashed (exit code {exit_code})"


def _serve(
    pipe: Connection, work: Callable[[Any], Any], time_limit_s: float, fatal: Mapping[str, BrokenSampleError]
) -> None:
    """Run a worker: answer each unit from `pipe` with its result or its error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends us
    die_with_parent()
    _silence_native_code()
    enable_timeout(time_limit_s, lambda source: pipe.send((_SOURCE, (source, time.monotonic()))), fatal)
    with suppress(EOFError, ConnectionError):
        while True:
            unit = pipe.recv()
            try:
                pipe.send((_DONE, work(unit)))
            except Exception as error:
                pipe.send((_FAILED, picklable_error(error)))


def die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        threading.Thread(target=follow, daemon=True).start()
    if os.getppid() != parent.pid:
        os._exit(1)


def _silence_native_code() -> None:
    """Discard what decoders print from C, which names no file. Python still writes to standard error."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is reported, and its dump would be gigabytes
    with suppress(OSError):
        sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def picklable_error(error: Exception) -> Exception:
    """Copy `error` so that it can be sent to another process, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a worker process:\n{trace}")
    return copy
