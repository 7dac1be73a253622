"""The cores and memory that this process may use, and a pause for the garbage collector."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

_SHARE_FOR_WORKERS = 0.75  # the rest is for the plan, the libraries and files on their way to the disk


def usable_cores() -> int:
    """Count the cores in this process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_cpu_quota(CGROUP_MOUNT, CGROUP_MEMBERSHIP)
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def total_memory() -> int:
    """Give the machine's memory in bytes, capped by the limit of the container or Slurm job."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, _cgroup_memory_limit(CGROUP_MOUNT, CGROUP_MEMBERSHIP) or installed)


def usable_memory() -> int:
    """Give the bytes of `total_memory` that are available now."""
    with suppress(OSError, ValueError, IndexError):
        available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
        return min(available, total_memory())
    return total_memory()


def workers_that_fit(workers: int, worker_bytes: int) -> int:
    """Reduce `workers` to as many as there is memory for, and at least one."""
    if not worker_bytes:
        return workers
    return min(workers, max(1, int(usable_memory() * _SHARE_FOR_WORKERS) // worker_bytes))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the garbage collector off, around timed code or code that makes very many objects."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def cgroup_cpu_quota(mount: Path, membership: Path) -> float | None:
    """Give the tightest quota, in cores, on this process's cgroup and those above it."""
    quotas = []
    for folder in _cgroup_folders(mount, membership, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" means no quota, as does -1
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if allowed > 0:
                    quotas.append(allowed / period)
    return min(quotas, default=None)


def _cgroup_memory_limit(mount: Path, membership: Path) -> int | None:
    """Give the tightest limit, in bytes, on this process's cgroup (v1 or v2) and those above it."""
    limits = []
    for folder in _cgroup_folders(mount, membership, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" means no limit
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _cgroup_folders(mount: Path, membership: Path, controller: str) -> set[Path]:
    """List where this process's cgroup (v1 or v2) and those above it may keep a controller's limits."""
    folders = {mount, mount / controller}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                folders.update(mount / controllers / part for part in (relative, *relative.parents))
    return folders
