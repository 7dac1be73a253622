"""The cores that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_cpu_quota(CGROUP_MOUNT, CGROUP_MEMBERSHIP)
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def cgroup_folders(mount: Path, membership: Path, controller: str) -> set[Path]:
    """Where this process's cgroup (v1 or v2) and those above it may keep a controller's limits."""
    folders = {mount, mount / controller}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                folders.update(mount / controllers / part for part in (relative, *relative.parents))
    return folders


def cgroup_cpu_quota(mount: Path, membership: Path) -> float | None:
    """The tightest quota, in cores, on this process's cgroup and those above it."""
    quotas = []
    for folder in cgroup_folders(mount, membership, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" means no quota, as does -1
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if allowed > 0:
                    quotas.append(allowed / period)
    return min(quotas, default=None)
