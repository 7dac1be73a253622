"""A real Ray cluster on loopback, and producers that misbehave on it."""

import os
import secrets
import signal
import tempfile
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from binfeed.core.execution.cluster.ray_internals import NO_TPU, without_api_server
from binfeed.core.execution.sample_timeout import working_on
from binfeed.core.progress import warn
from tests.support.sets import Samples, sample

CHECKOUT = Path(__file__).parents[2]

# Python's start-up runs this in each of Ray's processes. It stops a request before anything is sent.
_FENCE = """
import sys

def fence(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with open({log!r}, "a") as log:
            print(event, repr(host), sys.argv[0], file=log)
        raise OSError("not loopback")

sys.addaudithook(fence)
"""


@contextmanager
def fenced_in():
    """Yield the environment for Ray's processes. Fails if one of them reached past loopback."""
    with tempfile.TemporaryDirectory(
        prefix="r", ignore_cleanup_errors=True
    ) as name:  # sockets need short paths
        folder = Path(name)
        (folder / "sitecustomize.py").write_text(_FENCE.format(log=str(folder / "outside")))
        yield {
            "RAY_TMPDIR": name,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PYTHONPATH": f"{name}{os.pathsep}{CHECKOUT}",
        }
        assert not (folder / "outside").exists(), (folder / "outside").read_text()
        assert list(folder.glob("ray/session_*/logs/raylet.out"))
        assert not list(folder.glob("ray/session_*/logs/dashboard.*"))


@contextmanager
def two_nodes():
    # Ray would take half a minute to give a node up for dead.
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    with fenced_in() as environment, patch.dict(os.environ, environment), without_api_server():
        cluster = import_module("ray.cluster_utils").Cluster(shutdown_at_exit=True)
        try:
            add_node(cluster, include_dashboard=False, no_monitor=True, _system_config=impatient)
            add_node(cluster)
            yield cluster
        finally:
            cluster.shutdown()


def add_node(cluster, *, packages=None, **settings):
    """`packages` is a folder that goes ahead of the installed ones."""
    path = os.pathsep.join(filter(None, (str(packages or ""), os.environ["PYTHONPATH"])))
    with patch.dict(os.environ, PYTHONPATH=path):
        return cluster.add_node(resources=NO_TPU, node_ip_address="127.0.0.1", **settings)


def node_id():
    return import_module("ray").get_runtime_context().get_node_id()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def log(name, line):
    with open(name, "a") as file:
        print(line, file=file)


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


class Mortal(Samples):
    """Kills its own process at the source `at`, so many `times`. It logs its arrivals and its rows."""

    def __init__(self, at, times):
        super().__init__()
        self.at, self.times = at, times

    def __setstate__(self, state):
        vars(self).update(state)
        log("arrivals", os.getpid())

    def fill(self, record, row):
        if record.source == self.at and len(lines("deaths")) < self.times:
            log("deaths", os.getpid())
            os.kill(os.getpid(), signal.SIGKILL)
        log("nodes", node_id())
        super().fill(record, row)


class Complaining(Samples):
    """Warns as it arrives on a node, and for each row."""

    def __setstate__(self, state):
        vars(self).update(state)
        warn("on arrival,\nin two lines")

    def fill(self, record, row):
        warn("at work")
        super().fill(record, row)


class Gated(Samples):
    """Logs that it has come to a source in `at`, and waits there for the file `go`."""

    def __init__(self, at, note=os.getpid):
        super().__init__()
        self.at, self.note = at, note

    def fill(self, record, row):
        if record.source in self.at:
            log("waiting", self.note())
            wait_until(Path("go").exists)
        super().fill(record, row)


class Treacherous(Samples):
    """Streams as a video's producer does, but crashes on one source and hangs on another."""

    def check(self, record):
        with working_on(record.source):
            if record.source == "c1/1.jpg":
                os.abort()
            if record.source == "c0/3.jpg":
                time.sleep(60)

    def stream(self, record, write):
        self.check(record)
        write(sample(record).data.cast("B"))
        return {}
