"""The little of CUDA that binfeed uses. cuda_bindings.py and cuda_pycuda.py each offer it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, first_line
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError, require_gpu
from binfeed.runtime.backends.session import CudaAdapter

# Each adapter has its own types for these, and only it looks inside.
Stream = Any
Event = Any
Bytes = NDArray[np.uint8]

# The library that each needs, its class here, and what follows "pip install" in an error.
_ADAPTERS = {
    "cuda-bindings": ("cuda.bindings.runtime", "cuda_bindings:CudaBindings", "cuda-bindings"),
    "pycuda": ("pycuda.driver", "cuda_pycuda:PyCuda", "pycuda, or leave --cuda-adapter out."),
}


class CudaError(BinfeedError):
    """A CUDA call failed."""

    def __init__(self, call: str, cause: str, *, out_of_memory: bool = False) -> None:
        way_out = (
            "Use a smaller batch size, or free the GPU: nvidia-smi shows what holds it."
            if out_of_memory
            else "Check the GPU with nvidia-smi."
        )
        super().__init__(f"CUDA's {call} failed: {cause}. {way_out}")
        self.cause, self.out_of_memory = cause, out_of_memory


class Cuda(Protocol):
    """One GPU's calls, each of which may raise CudaError. A resource lasts until its block ends."""

    name: str
    versions: Mapping[str, str]
    has_graphs: bool

    def device_memory(self, size: int) -> AbstractContextManager[int]: ...

    def pinned_memory(self, size: int) -> AbstractContextManager[Bytes]: ...

    def stream(self) -> AbstractContextManager[Stream]: ...

    def event(self) -> AbstractContextManager[Event]: ...

    def handle(self, stream: Stream) -> int:
        """Give the stream as TensorRT takes it."""

    def copy_to_device(self, address: int, pinned: Bytes, stream: Stream) -> None: ...

    def copy_to_host(self, pinned: Bytes, address: int, stream: Stream) -> None: ...

    def record(self, event: Event, stream: Stream) -> None: ...

    def stream_wait(self, stream: Stream, event: Event) -> None:
        """Hold the stream's later work back until `event`. The host goes on."""

    def host_wait(self, event: Event) -> None: ...

    def drain(self, stream: Stream) -> None:
        """Wait for all the stream's work."""

    def elapsed_ms(self, start: Event, end: Event) -> float: ...

    def graph(
        self, stream: Stream, enqueue: Callable[[], None]
    ) -> AbstractContextManager[Callable[[], None]]:
        """Capture what `enqueue` puts on the stream, without running it. Gives the call that launches it."""


@contextmanager
def open_cuda(device: Device, adapter: CudaAdapter = "cuda-bindings") -> Iterator[Cuda]:
    """Make the device's primary context current on this thread, which is where TensorRT looks for it."""
    require_gpu(device, "TensorRT")
    assert device.gpu is not None
    package, ours, install = _ADAPTERS[adapter]
    try:
        library = import_module(package)
    except ImportError as error:
        way_out = f"Run: pip install {install}"
        raise DeviceUnavailableError(f"{adapter} does not load: {first_line(error)}. {way_out}") from error
    with ExitStack() as stack:
        try:
            cuda = resolve_name(f"binfeed.runtime.backends.tensorrt.{ours}")(library, device.gpu, stack)
        except CudaError as error:
            raise _cannot_start(device.gpu, error) from error
        yield cuda


@contextmanager
def releasing(release: Callable[[], object]) -> Iterator[None]:
    """Call `release` after the block. After a fault every CUDA call fails, so the first error stands."""
    try:
        yield
    except BaseException:
        with suppress(CudaError):
            release()
        raise
    release()


def _cannot_start(gpu: int, error: CudaError) -> BinfeedError:
    if error.out_of_memory:
        return BinfeedError(
            f"cuda:{gpu} is out of memory before anything is loaded. "
            "Free it (nvidia-smi shows what holds it), or pass another --device."
        )
    return DeviceUnavailableError(
        f"CUDA does not start on cuda:{gpu}: {error.cause}. Check with nvidia-smi that the GPU is free, and "
        "that the driver suits the installed CUDA packages (CUDA 13 needs driver 580 or newer)."
    )


def version_text(number: int) -> str:
    """Write CUDA's 13020 as 13.2."""
    return f"{number // 1000}.{number % 1000 // 10}"
