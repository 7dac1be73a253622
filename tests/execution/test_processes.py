import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.execution.processes import Processes
from binfeed.core.execution.sample_timeout import restart_clock, timeout_paused, working_on

LIMIT_S = 2


def act(name):
    try:
        with working_on(name):
            with Path("started").open("a") as log:
                log.write(f"{name}\n")
            if name == "hang":
                ctypes.PyDLL(None).sleep(60)  # with the GIL held
            elif name in ("SIGSEGV", "SIGKILL"):
                signal.raise_signal(signal.Signals[name])
            elif name == "exit":
                os._exit(0)
            elif name == "hang after a write":
                with timeout_paused():
                    pass
                time.sleep(60)
    except BrokenSampleError as error:
        return name, error.kind
    return name, "fine"


def outcomes(run, names, workers=3):
    found = []
    run(act, names, workers=workers, collect=found.append)
    assert not multiprocessing.active_children()
    return sorted(found)


def test_a_hang_or_a_crash_costs_only_its_sample_and_only_once():
    kinds = {"a": "fine", "hang": "timed-out", "SIGSEGV": "crashed", "b": "fine", "SIGKILL": "crashed"}
    kinds |= {"exit": "crashed", "hang after a write": "timed-out", "c": "fine"}
    run = Processes(LIMIT_S)
    assert outcomes(run, list(kinds)) == sorted(kinds.items())
    assert outcomes(run, ["hang"]) == [("hang", "timed-out")]
    assert sorted(Path("started").read_text().splitlines()) == sorted(kinds)


def test_the_clock_stops_for_a_slow_disk_and_starts_again_on_progress():
    def seconds_left():
        return signal.getitimer(signal.ITIMER_REAL)[0]

    def work(name):
        with working_on(name):
            signal.setitimer(signal.ITIMER_REAL, 500)  # as if half the time had gone
            with timeout_paused():
                paused = seconds_left()
            resumed = seconds_left()
            restart_clock()
            return paused, resumed, seconds_left()

    found = []
    Processes(1000)(work, ["video"], workers=1, collect=found.extend)
    assert found == pytest.approx([0, 500, 1000], rel=0.2)


def test_an_error_arrives_with_its_traceback_and_ends_the_other_workers():
    with pytest.raises(ZeroDivisionError) as caught:
        Processes()(lambda unit: time.sleep(60) if unit else 1 / 0, [1, 0], workers=2, collect=pytest.fail)
    assert "1 / 0" in caught.value.__notes__[0]
    assert not multiprocessing.active_children()


def test_a_worker_that_is_slow_to_die_is_waited_for(monkeypatch):
    """On a busy machine, a killed process takes seconds to free its memory."""
    process_type = multiprocessing.process.BaseProcess
    kill = process_type.kill
    monkeypatch.setattr(process_type, "kill", lambda process: threading.Timer(1.5, kill, [process]).start())
    Processes()(abs, [1], workers=1, collect=lambda _: None)
    assert not multiprocessing.active_children()


def test_a_death_between_samples_blames_none():
    with pytest.raises(BinfeedError, match=r"A worker process crashed \(exit code 3\)"):
        Processes()(lambda _: act("a") and os._exit(3), [1], workers=1, collect=pytest.fail)


PARENT = """
import ctypes, os, sys
from binfeed.core.execution.processes import Processes
from binfeed.core.execution.sample_timeout import working_on

def work(seconds):
    with working_on("video"):
        print(os.getpid(), file=sys.stderr)
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

try:
    Processes(float(sys.argv[1]))(work, list(map(float, sys.argv[2:])), workers=2, collect=print)
except KeyboardInterrupt:
    sys.exit(130)
"""


def start_parent(limit_s, *seconds):
    command = [sys.executable, "-c", PARENT, *map(str, (limit_s, *seconds))]
    parent = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0)
    assert all(int(parent.stderr.readline()) != parent.pid for _ in seconds)
    return parent


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [(os.kill, signal.SIGKILL, -9), (os.kill, signal.SIGTERM, -15), (os.killpg, signal.SIGINT, 130)],
)
def test_workers_end_with_their_parent(send, number, code):
    parent = start_parent(100, 60, 60)
    send(parent.pid, number)
    # The workers hold standard error, so it ends only when they have.
    assert parent.communicate(timeout=20) == (b"", b"")
    assert parent.returncode == code


SUSPENDED_PARENT = """
import os, signal
from pathlib import Path
from binfeed.core.execution.processes import Processes
from binfeed.core.execution.sample_timeout import working_on

def work(name):
    with working_on(name):
        if not Path("stopped").exists():
            Path("stopped").touch()
            os.killpg(0, signal.SIGSTOP)
            signal.raise_signal(signal.SIGALRM)  # the time ran out meanwhile
    return name

Processes()(work, ["video"], workers=1, collect=print)
"""


def test_a_suspended_run_is_not_a_hang():
    command = [sys.executable, "-c", SUSPENDED_PARENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as parent:
        assert os.WIFSTOPPED(os.waitpid(parent.pid, os.WUNTRACED)[1])
        time.sleep(2.1)  # the shortest stop that counts as one; any longer will do
        os.killpg(parent.pid, signal.SIGCONT)
        assert parent.communicate(timeout=60)[0] == b"video\n"
