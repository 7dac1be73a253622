"""Runs independent units of work on the cores that this process may use."""

from binfeed.execution.cores import cgroup_cpu_quota, usable_cores
from binfeed.execution.threads import Runner, run_in_threads, stop_if_cancelled

__all__ = ["Runner", "cgroup_cpu_quota", "run_in_threads", "stop_if_cancelled", "usable_cores"]
