"""CUDA through pycuda, which raises its errors and has no graphs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from binfeed.core.errors import first_line
from binfeed.runtime.backends.tensorrt.cuda import Bytes, CudaError, Event, Stream, releasing, version_text


class PyCuda:
    """`Cuda` on `driver`, the module pycuda.driver. The GPU's context is current until `stack` closes.

    pycuda destroys a stream or an event with its last reference, so each is held in a list of one.
    """

    has_graphs = False

    def __init__(self, driver: Any, gpu: int, stack: ExitStack) -> None:
        self._driver = driver
        with _checked(driver, "start-up"):
            driver.init()
            _primary_context(driver, gpu).push()
            stack.enter_context(releasing(lambda: _pop(driver)))
            self.name: str = driver.Device(gpu).name()
            self.versions: Mapping[str, str] = {
                "cuda": ".".join(map(str, driver.get_version()[:2])),
                "cuda-driver": version_text(driver.get_driver_version()),
            }

    @contextmanager
    def device_memory(self, size: int) -> Iterator[int]:
        with _checked(self._driver, "cuMemAlloc"):
            allocation = self._driver.mem_alloc(size)
        with releasing(lambda: self._free(allocation)):
            yield int(allocation)

    @contextmanager
    def pinned_memory(self, size: int) -> Iterator[Bytes]:
        with _checked(self._driver, "cuMemHostAlloc"):
            array = self._driver.pagelocked_empty(size, np.uint8)
        with releasing(lambda: self._free(array.base)):
            yield array

    def stream(self) -> AbstractContextManager[Stream]:
        return self._held("cuStreamCreate", self._driver.Stream)

    def event(self) -> AbstractContextManager[Event]:
        return self._held("cuEventCreate", self._driver.Event)

    def handle(self, stream: Stream) -> int:
        return int(stream[0].handle)

    def copy_to_device(self, address: int, pinned: Bytes, stream: Stream) -> None:
        with _checked(self._driver, "cuMemcpyHtoDAsync"):
            self._driver.memcpy_htod_async(address, pinned, stream[0])

    def copy_to_host(self, pinned: Bytes, address: int, stream: Stream) -> None:
        with _checked(self._driver, "cuMemcpyDtoHAsync"):
            self._driver.memcpy_dtoh_async(pinned, address, stream[0])

    def record(self, event: Event, stream: Stream) -> None:
        with _checked(self._driver, "cuEventRecord"):
            event[0].record(stream[0])

    def stream_wait(self, stream: Stream, event: Event) -> None:
        with _checked(self._driver, "cuStreamWaitEvent"):
            stream[0].wait_for_event(event[0])

    def host_wait(self, event: Event) -> None:
        with _checked(self._driver, "cuEventSynchronize"):
            event[0].synchronize()

    def drain(self, stream: Stream) -> None:
        with _checked(self._driver, "cuStreamSynchronize"):
            stream[0].synchronize()

    def elapsed_ms(self, start: Event, end: Event) -> float:
        with _checked(self._driver, "cuEventElapsedTime"):
            return float(start[0].time_till(end[0]))

    def graph(
        self, stream: Stream, enqueue: Callable[[], None]
    ) -> AbstractContextManager[Callable[[], None]]:
        raise CudaError("stream capture", "pycuda does not offer it")

    @contextmanager
    def _held(self, call: str, create: Callable[[], object]) -> Iterator[list[object]]:
        with _checked(self._driver, call):
            held = [create()]
        with releasing(held.clear):
            yield held

    def _free(self, allocation: Any) -> None:
        with _checked(self._driver, "cuMemFree"):
            allocation.free()


@cache
def _primary_context(driver: Any, gpu: int) -> Any:
    """Retain the context for good. pycuda would release it under TensorRT's own state."""
    return driver.Device(gpu).retain_primary_context()


def _pop(driver: Any) -> None:
    with _checked(driver, "cuCtxPopCurrent"):
        driver.Context.pop()


@contextmanager
def _checked(driver: Any, call: str) -> Iterator[None]:
    try:
        yield
    except driver.Error as error:
        cause = first_line(error).rpartition(" failed: ")[2]
        raise CudaError(call, cause, out_of_memory=isinstance(error, driver.MemoryError)) from error
