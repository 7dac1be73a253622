"""Asks NVIDIA's management library, NVML, for the driver's version and a timed GPU's state."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from binfeed.core.speed import GpuState
from binfeed.runtime.backends.devices import Device

_PERIOD_S = 0.1
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"  # a constant of Linux


def driver_version() -> dict[str, str]:
    """Give the driver's entry among a run's versions, if NVML is here to tell it."""
    import pynvml

    with suppress(pynvml.NVMLError), _started(pynvml):
        return {"nvidia-driver": pynvml.nvmlSystemGetDriverVersion()}
    return {}


@contextmanager
def watching(device: Device) -> Iterator[GpuState]:
    """Sample a GPU that this process is using, on another thread. The state is whole after the block."""
    import pynvml

    state, done = GpuState(), threading.Event()

    def watch(handle: object) -> None:
        # Under MIG the handle is the whole card's, whose other instances neither share nor slow this one.
        is_whole = not _is_partitioned(pynvml, handle)
        sees_all = _sees_every_process()
        while True:
            if is_whole:
                _sample_use(pynvml, handle, state, sees_all)
            _sample_clocks(pynvml, handle, state)
            if done.wait(_PERIOD_S):
                return

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            stack.enter_context(_started(pynvml))
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(device.pci_bus_id())
            thread = threading.Thread(target=watch, args=[handle], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
        yield state


@contextmanager
def _started(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def _is_partitioned(nvml: Any, handle: object) -> bool:
    with suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _sees_every_process() -> bool:
    """Tell the host from a container, from which the driver hides the processes outside it."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == _HOSTS_PID_NAMESPACE
    return False


def _sample_use(nvml: Any, handle: object, state: GpuState, sees_all: bool) -> None:
    with suppress(nvml.NVMLError):
        used = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used  # without the driver's reserve
        state.peak_memory_bytes = max(state.peak_memory_bytes or 0, used)
    with suppress(nvml.NVMLError):
        # Counted and not told apart, since some drivers give a container the host's process ids.
        others = len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) - 1
        if others > 0 or (others == 0 and sees_all):
            state.other_processes = max(state.other_processes or 0, others)


def _sample_clocks(nvml: Any, handle: object, state: GpuState) -> None:
    with suppress(nvml.NVMLError):
        reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        causes = {
            "its power limit": nvml.nvmlClocksEventReasonSwPowerCap,
            "heat": nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown,
            "a hardware slowdown": nvml.nvmlClocksEventReasonHwSlowdown,
        }
        seen = state.throttled_by or []
        state.throttled_by = [cause for cause, bits in causes.items() if reasons & bits or cause in seen]
