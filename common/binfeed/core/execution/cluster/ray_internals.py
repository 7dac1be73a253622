"""Every use of Ray's private names and undocumented variables. Read it again before allowing a newer Ray.

Most of them keep Ray from contacting hosts outside the cluster, for which it has no public setting.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

from binfeed.core.errors import BinfeedError

CONNECT_S = 5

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
_JOIN_ATTEMPTS = "RAY_gcs_server_port_wait_time_s"


def import_ray() -> ModuleType:
    """Import Ray with its usage reports and its search for an outside address turned off."""
    os.environ.update(_SWITCHES)
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(CONNECT_S))
    return import_module("ray")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep a head node that is started in this block from starting the dashboard's process.

    With the dashboard and usage statistics both off, Ray still starts that process for its usage module
    alone, which asks three clouds' metadata servers where it is. No setting prevents that.
    """
    node, start = _private("node", "Node"), _private("node", "Node.start_api_server")
    node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = start


@contextmanager
def one_attempt_to_join() -> Iterator[None]:
    """Make `ray.init` give up on a cluster after one attempt, not twenty."""
    before = os.environ.get(_JOIN_ATTEMPTS)
    os.environ[_JOIN_ATTEMPTS] = "1"
    try:
        yield
    finally:
        del os.environ[_JOIN_ATTEMPTS]
        if before is not None:
            os.environ[_JOIN_ATTEMPTS] = before


def resolve_address(address: str) -> str:
    """Give the HOST:PORT that Ray would connect to for `address`, which may be "auto"."""
    return str(_private("services", "canonicalize_bootstrap_address")(address))


def is_node() -> bool:
    """Whether a Ray node runs on this machine."""
    return bool(_private("services", "find_node_ids")())


def _private(module: str, name: str) -> Any:
    """Fetch one of Ray's private names. A Ray that lacks it is refused before anything starts."""
    ray = import_ray()
    try:
        return attrgetter(name)(import_module(f"ray._private.{module}"))
    except (ImportError, AttributeError) as error:
        raise BinfeedError(
            f"binfeed cannot keep Ray {ray.__version__} from contacting outside hosts, or waiting on a wrong "
            f"address: it has no {module}.{name}. Install the version in binfeed's requirements.txt."
        ) from error
