"""The memory that this process and its workers may use."""

import os
from contextlib import suppress
from pathlib import Path

from binfeed.execution.cores import CGROUP_MEMBERSHIP, CGROUP_MOUNT, cgroup_folders

_SHARE_FOR_WORKERS = 0.75  # the rest is for the plan, the libraries and files on their way to the disk


def usable_memory() -> int:
    """The bytes that the machine has available now, capped by the limit of its container or Slurm job."""
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError, IndexError):
        available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return min(available, cgroup_memory_limit(CGROUP_MOUNT, CGROUP_MEMBERSHIP) or available)


def cgroup_memory_limit(mount: Path, membership: Path) -> int | None:
    """The tightest limit, in bytes, on this process's cgroup (v1 or v2) and those above it."""
    limits = []
    for folder in cgroup_folders(mount, membership, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" means no limit
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def workers_that_fit(workers: int, worker_bytes: int) -> int:
    """As many of `workers` as there is memory for, and at least one."""
    if not worker_bytes:
        return workers
    return min(workers, max(1, int(usable_memory() * _SHARE_FOR_WORKERS) // worker_bytes))
