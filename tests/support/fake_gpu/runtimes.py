"""PyTorch, ONNX Runtime and NVML on a GPU that is not there. The real runtimes compute on the CPU.

The `cuda` fixture is for tests that hold on the double and, under BINFEED_TEST_GPU=1, on hardware. They need
no TensorRT.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pynvml
import pytest

from binfeed.runtime.backends import gpu_state
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.models.onnx import import_onnxruntime
from tests.support.fake_gpu.fixtures import ON_HARDWARE, installed_double

_CUDA = "CUDAExecutionProvider"


class _Stream:
    """Time is simulated, and work takes what the device's `duration_ms` says."""

    def __init__(self, _device=None):
        self.time_ms = 0.0

    def wait_event(self, event):
        self.time_ms = max(self.time_ms, event.time_ms)


@contextmanager
def _torch_on(device, patch):
    import torch

    current, order, current_gpu = [_Stream()], [], [0]
    device.torch_contexts = set()

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.time_ms, self.number = stream.time_ms, len(order)
            order.append(self)

        def synchronize(self):
            device.call("host wait")
            for event in order[: self.number + 1]:
                event.is_done = True

        def elapsed_time(self, end):
            assert (self.is_done, end.is_done) == (True, True)
            return end.time_ms - self.time_ms

    @contextmanager
    def stream(chosen):
        current.append(chosen)
        yield
        current.pop()
        device.torch_contexts.add(current_gpu[-1])  # PyTorch sets the current GPU's stream again

    @contextmanager
    def on_gpu(index):
        current_gpu.append(index)
        yield
        current_gpu.pop()

    def work(name):
        device.call(name)
        current[-1].time_ms += device.duration_ms[name]

    class OnTheCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.Tensor.pin_memory:
                args[0].is_staged = True
                return args[0]
            if function is torch.conv2d:
                work("compute")
            if kwargs.get("non_blocking"):
                assert args[1] == "cpu" or args[0].is_staged, "a copy from pageable memory"
                work("d2h" if args[1] == "cpu" else "h2d")
            args = ["cpu" if isinstance(each, str) and each.startswith("cuda") else each for each in args]
            return function(*args, **kwargs)

    def synchronize(_device):
        current[0].time_ms = 0.0  # as new streams have it

    members = {"Stream": _Stream, "Event": Event, "stream": stream, "current_stream": lambda _: current[0]}
    for name, member in (members | {"synchronize": synchronize, "device": on_gpu}).items():
        patch.setattr(torch.cuda, name, member)
    with OnTheCpu():
        yield


def _onnx_runtime_on(device, patch):
    """The CUDA provider takes every node but the quantised operators, as the real one does."""
    onnxruntime = import_onnxruntime()
    real_session, bind_output = onnxruntime.InferenceSession, onnxruntime.IOBinding.bind_output

    class Session(real_session):
        def __init__(self, model, options, providers, **more):
            self.on_gpu = providers[0][0] == _CUDA
            if self.on_gpu:
                device.call("start provider")
                # These rewrites come before any provider is asked, and the later ones are the CPU's own.
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            super().__init__(model, options, ["CPUExecutionProvider"], **more)

        def get_providers(self):
            return [_CUDA] * self.on_gpu + super().get_providers()

        def get_provider_graph_assignment_info(self):
            return [
                SimpleNamespace(
                    ep_name=part.ep_name if node.op_type.startswith("QLinear") else _CUDA,
                    get_nodes=[node].copy,
                )
                for part in super().get_provider_graph_assignment_info()
                for node in part.get_nodes()
            ]

    def bind_on_gpu(binding, name, device_type, device_id):
        assert (device_type, device_id) == ("cuda", 0)
        bind_output(binding, name)

    patch.setattr(onnxruntime, "InferenceSession", Session)
    patch.setattr(onnxruntime, "get_available_providers", lambda: [_CUDA, "CPUExecutionProvider"])
    patch.setattr(onnxruntime.IOBinding, "bind_output", bind_on_gpu)


def _nvml_on(device, patch):
    """Each answer is an attribute of the result: a value, or an error to raise."""
    told = SimpleNamespace(memory=SimpleNamespace(used=3 << 30), processes=["this one"], reasons=0)
    told.mig, told.on_host = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED), True
    patch.setattr(gpu_state, "_sees_every_process", lambda: told.on_host)

    def answer(name, *expected):
        def query(handle, *arguments):
            assert handle in (Device(0).pci_bus_id(), Device(1).pci_bus_id())
            assert arguments == expected
            if isinstance(value := getattr(told, name), Exception):
                raise value
            return value

        return query

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.95.05",
        "nvmlDeviceGetHandleByPciBusId": str,
        "nvmlDeviceGetMemoryInfo": answer("memory", pynvml.nvmlMemory_v2),
        "nvmlDeviceGetMigMode": answer("mig"),
        "nvmlDeviceGetComputeRunningProcesses": answer("processes"),
        "nvmlDeviceGetCurrentClocksEventReasons": answer("reasons"),
    }.items():
        patch.setattr(pynvml, name, function)
    return told


@contextmanager
def _installed_runtimes():
    with installed_double() as gpu, pytest.MonkeyPatch.context() as patch, _torch_on(gpu.device, patch):
        patch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
        _onnx_runtime_on(gpu.device, patch)
        yield SimpleNamespace(device=gpu.device, nvml=_nvml_on(gpu.device, patch))


@pytest.fixture
def fake_cuda():
    with _installed_runtimes() as double:
        yield double


@pytest.fixture(
    params=[pytest.param(ON_HARDWARE, marks=pytest.mark.cuda, id="real" if ON_HARDWARE else "double")]
)
def cuda(request):
    if request.param:
        Device(0).hardware_name()  # with no GPU this raises, so the test fails
        yield
    else:
        with _installed_runtimes():
            yield
