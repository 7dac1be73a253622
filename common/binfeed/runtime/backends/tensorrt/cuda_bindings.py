"""CUDA through NVIDIA's cuda-bindings, whose calls return a status first and raise nothing."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from binfeed.runtime.backends.tensorrt.cuda import Bytes, CudaError, Event, Stream, releasing, version_text


class CudaBindings:
    """`Cuda` on `runtime`, the module cuda.bindings.runtime. It leaves nothing for `stack` to undo."""

    has_graphs = True

    def __init__(self, runtime: Any, gpu: int, stack: ExitStack) -> None:
        self._runtime = runtime
        self._call("cudaSetDevice", gpu)
        properties = self._call("cudaGetDeviceProperties", gpu)
        self.name: str = properties.name.partition(b"\0")[0].decode(errors="replace")
        self.versions: Mapping[str, str] = {
            "cuda": version_text(self._call("cudaRuntimeGetVersion")),
            "cuda-driver": version_text(self._call("cudaDriverGetVersion")),
        }

    def device_memory(self, size: int) -> AbstractContextManager[int]:
        return self._owned("cudaMalloc", "cudaFree", size)

    @contextmanager
    def pinned_memory(self, size: int) -> Iterator[Bytes]:
        with self._owned("cudaMallocHost", "cudaFreeHost", size) as address:
            yield np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def stream(self) -> AbstractContextManager[Stream]:
        return self._owned("cudaStreamCreate", "cudaStreamDestroy")

    def event(self) -> AbstractContextManager[Event]:
        return self._owned("cudaEventCreate", "cudaEventDestroy")

    def handle(self, stream: Stream) -> int:
        return int(stream)

    def copy_to_device(self, address: int, pinned: Bytes, stream: Stream) -> None:
        kind = self._runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", address, pinned.ctypes.data, pinned.nbytes, kind, stream)

    def copy_to_host(self, pinned: Bytes, address: int, stream: Stream) -> None:
        kind = self._runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", pinned.ctypes.data, address, pinned.nbytes, kind, stream)

    def record(self, event: Event, stream: Stream) -> None:
        self._call("cudaEventRecord", event, stream)

    def stream_wait(self, stream: Stream, event: Event) -> None:
        self._call("cudaStreamWaitEvent", stream, event, 0)

    def host_wait(self, event: Event) -> None:
        self._call("cudaEventSynchronize", event)

    def drain(self, stream: Stream) -> None:
        self._call("cudaStreamSynchronize", stream)

    def elapsed_ms(self, start: Event, end: Event) -> float:
        return float(self._call("cudaEventElapsedTime", start, end))

    @contextmanager
    def graph(self, stream: Stream, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        with ExitStack() as stack:
            graph = self._capture(stream, enqueue)
            stack.enter_context(releasing(lambda: self._call("cudaGraphDestroy", graph)))
            instance = stack.enter_context(
                self._owned("cudaGraphInstantiate", "cudaGraphExecDestroy", graph, 0)
            )
            yield lambda: self._call("cudaGraphLaunch", instance, stream)

    def _capture(self, stream: Stream, enqueue: Callable[[], None]) -> Any:
        mode = self._runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            self._call("cudaStreamBeginCapture", stream, mode)
            enqueue()
        except BaseException:
            with suppress(CudaError):  # the stream is of no use until its capture has ended, however badly
                self._call("cudaGraphDestroy", self._call("cudaStreamEndCapture", stream))
            raise
        return self._call("cudaStreamEndCapture", stream)

    @contextmanager
    def _owned(self, create: str, destroy: str, *args: object) -> Iterator[Any]:
        resource = self._call(create, *args)
        with releasing(lambda: self._call(destroy, resource)):
            yield resource

    def _call(self, name: str, *args: object) -> Any:
        status, *values = getattr(self._runtime, name)(*args)
        codes = self._runtime.cudaError_t
        if status != codes.cudaSuccess:
            self._runtime.cudaGetLastError()  # clears it, or a later call would be blamed
            text = self._runtime.cudaGetErrorString(status)[1]
            cause = text.decode(errors="replace") if text else f"error {int(status)}"
            raise CudaError(name, cause, out_of_memory=status == codes.cudaErrorMemoryAllocation)
        return values[0] if values else None
