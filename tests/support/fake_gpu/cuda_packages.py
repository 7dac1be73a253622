"""The driver, `cuda.bindings.runtime` and `pycuda.driver`, each on top of a FakeDevice."""

import functools
from enum import IntEnum
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np

from tests.support.fake_gpu.device import ERROR_TEXTS, OUT_OF_MEMORY, Event, Held, StatusError, Stream

ErrorCode = IntEnum(
    "cudaError_t",
    {
        "cudaSuccess": 0,
        "cudaErrorMemoryAllocation": 2,
        "cudaErrorInsufficientDriver": 35,
        "cudaErrorInvalidDevice": 101,
        "cudaErrorNotReady": 600,
        "cudaErrorIllegalAddress": 700,
        "cudaErrorStreamCaptureInvalidated": 901,
    },
)
MemcpyKind = IntEnum("cudaMemcpyKind", {"cudaMemcpyHostToDevice": 1, "cudaMemcpyDeviceToHost": 2})
CaptureMode = IntEnum("cudaStreamCaptureMode", {"cudaStreamCaptureModeThreadLocal": 1})


def module_of(name, members):
    module = module_from_spec(ModuleSpec(name, None))  # importing timm asks for the spec of tensorrt
    vars(module).update(members)
    return module


def driver_library(device):
    """What ctypes finds in libcuda, or None."""

    def store(reference, value):
        reference._obj.value = value
        return 0

    def name(buffer, _size, handle):
        buffer.value = device.names[handle.value].encode()
        return 0

    def bus_id(buffer, _size, handle):
        buffer.value = f"ffff:ff:{handle.value:02x}.0".encode()
        return 0

    library = SimpleNamespace(
        cuInit=lambda _flags: 0 if device.names else 100,
        cuDeviceGetCount=lambda count: store(count, len(device.names)),
        cuDeviceGet=store,
        cuDriverGetVersion=lambda version: store(version, 13020),
        cuDeviceGetName=name,
        cuDeviceGetAttribute=lambda out, which, _handle: store(out, device.compute_capability[which - 75]),
        cuDeviceGetPCIBusId=bus_id,
    )
    return library if device.has_driver else None


def cuda_runtime_module(device):
    def properties(index):
        return SimpleNamespace(name=device.names[index].encode())

    def copy(target, source, count, kind, stream):
        name = "h2d" if kind is MemcpyKind.cudaMemcpyHostToDevice else "d2h"
        device.copy(name, target, source, count, stream)

    def instantiate(graph, _flags):
        return device.create(Held("graph instance", device.get(graph, "graph").work))

    def releaser(kind):
        return lambda handle: device.release(handle, kind)

    with_value = {
        "cudaGetDeviceProperties": properties,
        "cudaRuntimeGetVersion": lambda: 13000,
        "cudaDriverGetVersion": lambda: 13020,
        "cudaGetErrorString": lambda error: ERROR_TEXTS[error].encode(),
        "cudaMalloc": lambda size: device.allocate(size),
        "cudaMallocHost": lambda size: device.allocate(size, pinned=True),
        "cudaStreamCreate": lambda: device.create(Stream()),
        "cudaEventCreate": lambda: device.create(Event()),
        "cudaEventElapsedTime": device.elapsed_ms,
        "cudaStreamEndCapture": device.end_capture,
        "cudaGraphInstantiate": instantiate,
    }
    status_only = {
        "cudaSetDevice": device.select,
        "cudaGetLastError": lambda: device.call("last error"),
        "cudaFree": releaser("device memory"),
        "cudaFreeHost": releaser("pinned memory"),
        "cudaStreamDestroy": releaser("stream"),
        "cudaEventDestroy": releaser("event"),
        "cudaGraphDestroy": releaser("graph"),
        "cudaGraphExecDestroy": releaser("graph instance"),
        "cudaMemcpyAsync": copy,
        "cudaEventRecord": device.record,
        "cudaStreamWaitEvent": lambda stream, event, _flags: device.stream_wait(stream, event),
        "cudaEventSynchronize": device.host_wait,
        "cudaStreamSynchronize": device.drain,
        "cudaStreamBeginCapture": lambda stream, _mode: device.begin_capture(stream),
        "cudaGraphLaunch": device.launch_graph,
    }

    def status_first(function, length):
        @functools.wraps(function)
        def call(*args):
            try:
                return (ErrorCode.cudaSuccess, function(*args))[:length]
            except StatusError as error:
                return (ErrorCode(error.args[0]), None)[:length]

        return call

    members = {enum.__name__: enum for enum in (ErrorCode, MemcpyKind, CaptureMode)}
    for length, functions in ((2, with_value), (1, status_only)):
        members |= {name: status_first(function, length) for name, function in functions.items()}
    return module_of("cuda.bindings.runtime", members)


def pycuda_driver_module(device):
    error = type("Error", (Exception,), {})
    errors = {name: type(name, (error,), {}) for name in ("MemoryError", "LogicError")}
    started, pushed = [], []

    def raising(function, *args, **keywords):
        try:
            return function(*args, **keywords)
        except StatusError as status:
            kind = errors["MemoryError" if status.args[0] == OUT_OF_MEMORY else "LogicError"]
            raise kind(f"cuSomething failed: {ERROR_TEXTS[status.args[0]]}") from None

    class Context:
        def __init__(self, index):
            self._index = index

        def push(self):
            before = device.current
            raising(device.select, self._index)
            pushed.append(before)
            device.live["context", len(pushed)] = Held("pushed context")  # pycuda aborts at exit over one

        @staticmethod
        def pop():
            del device.live["context", len(pushed)]
            device.current = pushed.pop()

    class Device:
        def __init__(self, index):
            if not started:
                raise errors["LogicError"]("cuDeviceGet failed: initialization error")
            self._index = index

        def name(self):
            return device.names[self._index]

        def retain_primary_context(self):
            return Context(self._index)

    class Counted:
        """Released with its last reference, as pycuda's streams and events are."""

        _handle = None

        def __init__(self):
            self._handle = raising(device.create, self._model())

        def __del__(self):
            if self._handle:
                device.release_quietly(self._handle, self._model.kind)

    class PyStream(Counted):
        _model = Stream
        handle = property(lambda self: self._handle)

        def synchronize(self):
            raising(device.drain, self._handle)

        def wait_for_event(self, event):
            raising(device.stream_wait, self._handle, event._handle)

    class PyEvent(Counted):
        _model = Event

        def record(self, stream):
            raising(device.record, self._handle, stream.handle)

        def synchronize(self):
            raising(device.host_wait, self._handle)

        def time_till(self, end):
            return raising(device.elapsed_ms, self._handle, end._handle)

    class DeviceAllocation:
        def __init__(self, size):
            self._address = raising(device.allocate, size)

        def __int__(self):
            return self._address

        def free(self):
            raising(device.release, self._address, "device memory")

    class PagelockedHostAllocation:
        def __init__(self, size):
            self._address = raising(device.allocate, size, pinned=True)
            self._data = device.live[self._address].data
            self.__array_interface__ = self._data.__array_interface__

        def free(self):
            raising(device.release, self._address, "pinned memory")

    def pagelocked_empty(shape, dtype):
        assert np.dtype(dtype) == np.uint8, "the double has only bytes"
        return np.asarray(PagelockedHostAllocation(shape))

    def memcpy_htod_async(dest, src, stream):
        raising(device.copy, "h2d", int(dest), src.ctypes.data, src.nbytes, stream.handle)

    def memcpy_dtoh_async(dest, src, stream):
        raising(device.copy, "d2h", dest.ctypes.data, int(src), dest.nbytes, stream.handle)

    named = (Context, Device, DeviceAllocation, PagelockedHostAllocation)
    functions = (pagelocked_empty, memcpy_htod_async, memcpy_dtoh_async)
    members = {member.__name__: member for member in (error, *errors.values(), *named, *functions)}
    members |= {
        "Stream": PyStream,
        "Event": PyEvent,
        "init": lambda: started.append(True),
        "get_version": lambda: (13, 0, 0),
        "get_driver_version": lambda: 13020,
        "mem_alloc": DeviceAllocation,
    }
    return module_of("pycuda.driver", members)
