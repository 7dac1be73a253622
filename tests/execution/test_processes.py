import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.execution.processes import Processes
from binfeed.execution.sample_timeout import restart_clock, timeout_paused, working_on

LIMIT_S = 0.5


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
            elif name == "slow disk":
                with timeout_paused():
                    time.sleep(2 * LIMIT_S)
            elif name == "slow but moving":
                for _ in range(10):
                    time.sleep(LIMIT_S / 5)
                    restart_clock()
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


def test_a_slow_disk_is_not_a_hang():
    assert {kind for _, kind in outcomes(Processes(LIMIT_S), ["slow disk", "slow but moving"])} == {"fine"}


def test_an_error_arrives_with_its_traceback_and_ends_the_other_workers():
    with pytest.raises(ZeroDivisionError) as caught:
        Processes()(lambda unit: time.sleep(60) if unit else 1 / 0, [1, 0], workers=2, collect=pytest.fail)
    assert "1 / 0" in caught.value.__notes__[0]
    assert not multiprocessing.active_children()


def test_a_death_between_samples_blames_none():
    with pytest.raises(BinfeedError, match=r"A worker process crashed \(exit code 3\)"):
        Processes()(lambda _: act("a") and os._exit(3), [1], workers=1, collect=pytest.fail)


PARENT = """
import ctypes, os, sys
from binfeed.execution.processes import Processes
from binfeed.execution.watch import working_on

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


def test_a_suspended_run_is_not_a_hang():
    parent = start_parent(1.5, 0.5)
    time.sleep(0.1)
    os.killpg(parent.pid, signal.SIGSTOP)
    time.sleep(2.2)
    os.killpg(parent.pid, signal.SIGCONT)
    assert parent.communicate(timeout=20)[0] == b"None\n"
