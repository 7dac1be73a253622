"""Starts or joins a Ray cluster, which then talks to nobody else and prints nothing on standard output."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

from binfeed.core.errors import BinfeedError
from binfeed.core.execution.cluster import ray_internals
from binfeed.core.execution.resources import usable_cores
from binfeed.core.text import printable

LOCAL = "local"

_OBJECT_STORE_BYTES = 400 << 20  # the largest object is CIFAR's pixels
_WAY_OUT = "Give the HOST:PORT that `ray start --head` printed, or --ray local."


@contextmanager
def connected(address: str, local_cpus: int | None) -> Iterator[ModuleType]:
    """Yield the `ray` module. Leaving ends this run's tasks, and a local cluster."""
    if address == LOCAL:  # keeps other users of the machine out, and Ray from saving a token at home
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = ray_internals.import_ray()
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
        ray_internals.without_api_server(),
    ):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            num_gpus=0,
            resources=ray_internals.NO_TPU,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **settings,
        )


def _join(ray: ModuleType, address: str, settings: dict[str, Any]) -> None:
    """Join a running cluster. The address is tried first, since Ray would retry a wrong one for minutes."""
    with _failing_as(f"Cannot reach a Ray cluster at {printable(address)}", _WAY_OUT):
        found = ray_internals.resolve_address(address)
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), ray_internals.CONNECT_S).close()
    if not ray_internals.is_node():
        raise BinfeedError(
            f"This machine is not a node of the Ray cluster at {printable(address)}. Run binfeed on one, "
            f"or first join with: ray start --address {printable(found)} --num-cpus 0"
        )
    with (
        _failing_as(f"Cannot join the Ray cluster at {printable(address)}", _WAY_OUT),
        ray_internals.one_attempt_to_join(),
    ):
        ray.init(found, **settings)


@contextmanager
def _failing_as(failure: str, way_out: str) -> Iterator[None]:
    """Turn whatever Ray raises into a BinfeedError."""
    try:
        yield
    except BinfeedError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise BinfeedError(f"{failure}: {printable(cause).rstrip('.')}. {way_out}") from error
