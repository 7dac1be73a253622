"""What happens inside a worker process."""

import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from binfeed.errors import BrokenSampleError
from binfeed.execution.watch import Watch, begin_watch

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
