"""Runs units of work in processes, so that a sample that hangs or crashes costs only itself."""

import ctypes
import faulthandler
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
from binfeed.execution.sample_timeout import DEFAULT_TIME_LIMIT_S, Watch, begin_watch
from binfeed.execution.threads import Result, Unit

ON, DONE, FAILED = "on", "done", "failed"

_PR_SET_PDEATHSIG = 1


def serve(
    pipe: Connection, work: Callable[[Any], Any], time_limit_s: float, fatal: Mapping[str, BrokenSampleError]
) -> None:
    """Answer each unit from `pipe` with (DONE, result) or (FAILED, error), after any (ON, source)."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends us
    _die_with_parent()
    _keep_quiet()
    begin_watch(Watch(time_limit_s, lambda source: pipe.send((ON, source)), fatal))
    with suppress(EOFError, ConnectionError):
        while True:
            unit = pipe.recv()
            try:
                pipe.send((DONE, work(unit)))
            except Exception as error:
                pipe.send((FAILED, portable(error)))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        threading.Thread(target=follow, daemon=True).start()
    if os.getppid() != parent.pid:
        os._exit(1)


def _keep_quiet() -> None:
    """Decoders print from C, without the file's name. What Python prints still reaches standard error."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is reported, and its dump would be gigabytes
    with suppress(OSError):
        sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def portable(error: Exception) -> Exception:
    """Pickling loses the traceback, and some errors cannot be rebuilt at all."""
    story = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a worker process:\n{story}")
    return copy


# A fork inherits torch and OpenMMLab, which take seconds to import. Elsewhere, forking is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_POLL_S = 0.5
_SUSPENDED_S = 2.0
_WIND_DOWN_S = 1.0


class Processes:
    """A `Runner` whose units mark each sample with `working_on`. It remembers those that ended a worker."""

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
        executor: list[_Worker] = []

        def hire(unit: Unit) -> None:
            executor.append(_Worker(work, self._time_limit_s, self._fatal))
            executor[-1].start()
            executor[-1].give(unit)

        try:
            while waiting and len(executor) < workers:
                hire(waiting.popleft())
            while busy := [worker for worker in executor if worker.is_busy]:
                for worker in _wait_for_news(busy):
                    if not worker.hear(collect):
                        worker.end(_WIND_DOWN_S)
                        executor.remove(worker)
                        self._blame(worker)
                        hire(worker.unit)
                    elif waiting and not worker.is_busy:
                        worker.give(waiting.popleft())
        finally:
            for worker in executor:
                worker.kill()
            deadline = time.monotonic() + _WIND_DOWN_S
            for worker in executor:
                worker.end(max(0.0, deadline - time.monotonic()))

    def _blame(self, worker: "_Worker") -> None:
        code = worker.process.exitcode
        if worker.source is None:
            raise BinfeedError(f"A worker process {_fate(code)}. Repeat the command.")
        if code != -signal.SIGALRM:
            self._fatal[worker.source] = BrokenSampleError("crashed", f"its worker {_fate(code)}")
        elif not worker.was_suspended:
            reason = f"not decoded after {self._time_limit_s:g} s; if it is only long, raise --time-limit"
            self._fatal[worker.source] = BrokenSampleError("timed-out", reason)


class _Worker:
    """The parent's view of one process. `source` is the sample that it is on."""

    def __init__(
        self, work: Callable[[Any], Any], time_limit_s: float, fatal: Mapping[str, BrokenSampleError]
    ) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, self._far_end = context.Pipe()
        self.process = context.Process(
            target=serve, args=(self._far_end, work, time_limit_s, fatal), daemon=True
        )
        self.is_busy = self.was_suspended = False
        self.unit: Any = None
        self.source: str | None = None

    def start(self) -> None:
        # Until the worker ignores Ctrl-C, one would print its traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self.process.start()
        except OSError as error:
            raise BinfeedError(
                f"Cannot start a worker process: {error.strerror}. Use fewer --workers."
            ) from error
        finally:
            self._far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def give(self, unit: object) -> None:
        self.unit, self.is_busy = unit, True
        with suppress(ConnectionError):  # `hear` finds it dead
            self.pipe.send(unit)

    def hear(self, collect: Callable[[Any], None]) -> bool:
        """Take in one message. False means that the process has died."""
        try:
            if not self.pipe.poll():
                return False
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            return False
        if kind == ON:
            self.source, self.was_suspended = value, False
        elif kind == DONE:
            self.is_busy = False
            collect(value)
        elif kind == FAILED:
            raise value
        return True

    def kill(self) -> None:
        if self.process.pid is not None:
            self.process.kill()

    def end(self, patience_s: float) -> None:
        if self.process.pid is not None:
            self.process.join(patience_s)
            self.process.kill()
        self.pipe.close()


def _wait_for_news(busy: Sequence[_Worker]) -> list[_Worker]:
    """Those that have a message or have died. A pipe alone would not do: a worker's child may hold it."""
    before = time.monotonic()
    ready = wait([worker.pipe for worker in busy], _POLL_S)
    if time.monotonic() - before > _SUSPENDED_S:  # the alarms ran on during Ctrl-Z
        for worker in busy:
            worker.was_suspended = True
    return [worker for worker in busy if worker.pipe in ready or not worker.process.is_alive()]


def _fate(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out; fewer --workers need less"
    if exit_code is not None and exit_code < 0:
        return f"crashed ({signal.strsignal(-exit_code)})"
    return f"crashed (exit code {exit_code})"
