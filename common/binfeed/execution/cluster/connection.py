"""Starts or joins a Ray cluster, which then talks to nobody else and prints nothing on standard output."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

from binfeed.core.errors import BinfeedError
from binfeed.core.text import printable
from binfeed.execution.resources import usable_cores

LOCAL = "local"

NO_TPU = {"TPU": 0}
"""Resources for a node. Where Ray finds a device that could be a TPU, it asks Google's metadata server."""

# Ray reads these as it is imported.
_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, this makes Ray take loopback for its own address. Else it aims a socket at 8.8.8.8 to
    # find one, and listens on all interfaces. A cluster that is joined tells the address of our node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would pack up the working folder, data and all, and install packages for it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONNECT_S = 5
_OBJECT_STORE_BYTES = 400 << 20  # the largest object is CIFAR's pixels
_WAY_OUT = "Give the HOST:PORT that `ray start --head` printed, or --ray local."


def import_ray() -> ModuleType:
    os.environ.update(_SWITCHES)
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(_CONNECT_S))
    return import_module("ray")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start a head node within this.

    With the dashboard and usage statistics both off, Ray still starts the dashboard's process for its usage
    module alone, which asks three clouds' metadata servers where it is. No setting prevents that.
    """
    import_ray()
    node = import_module("ray._private.node").Node
    if not hasattr(node, "start_api_server"):
        raise BinfeedError(
            "binfeed cannot keep this version of Ray from contacting outside hosts. Install the version in "
            "binfeed's requirements.txt, or start a cluster yourself and give its address."
        )
    with patch.object(node, "start_api_server"):
        yield


@contextmanager
def connected(address: str, local_cpus: int | None) -> Iterator[ModuleType]:
    """Yield the `ray` module. Leaving ends this run's tasks, and a local cluster."""
    if address == LOCAL:  # keeps other users of the machine out, and Ray from saving a token at home
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = import_ray()
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    on_termination = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(sys.stderr):  # Ray prints news of dead workers whatever the settings
        try:
            if address == LOCAL:
                _start(ray, local_cpus or usable_cores(), quiet)
            else:
                _join(ray, address, quiet)
            if signal.getsignal(signal.SIGTERM) != on_termination:  # Ray puts its own handler there
                signal.signal(signal.SIGTERM, on_termination)
            yield ray
        finally:
            ray.shutdown()


def _start(ray: ModuleType, cpus: int, settings: dict[str, Any]) -> None:
    with (
        _failing_as("Cannot start Ray", "Leave --ray out: one machine does not need it."),
        without_api_server(),
    ):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=0,
            resources=NO_TPU,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **settings,
        )


def _join(ray: ModuleType, address: str, settings: dict[str, Any]) -> None:
    """Left to itself, Ray would try a wrong address for many minutes."""
    services = import_module("ray._private.services")
    with _failing_as(f"Cannot reach a Ray cluster at {printable(address)}", _WAY_OUT):
        found = services.canonicalize_bootstrap_address(address)
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    if not services.find_node_ids():
        raise BinfeedError(
            f"This machine is not a node of the Ray cluster at {printable(address)}. Run binfeed on one, "
            f"or first join with: ray start --address {printable(found)} --num-cpus 0"
        )
    with (
        _failing_as(f"Cannot join the Ray cluster at {printable(address)}", _WAY_OUT),
        patch.dict(os.environ, RAY_gcs_server_port_wait_time_s="1"),  # one attempt, not twenty
    ):
        ray.init(found, **settings)


@contextmanager
def _failing_as(failure: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except BinfeedError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise BinfeedError(f"{failure}: {printable(cause).rstrip('.')}. {way_out}") from error
