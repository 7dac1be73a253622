"""A loaded engine, and its execution contexts.

TensorRT's objects are released with their last reference. They are kept in attributes and never in local
variables, where a traceback would keep them beyond the memory and the CUDA context that they use.

In the CHW4 format, up to four channels lie in memory as N x H x W x 4. binfeed knows such an input by that
shape, so that a batch is copied as it is. Only TensorRT's own calls get the dimensions N x C x H x W.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.core.doubts import Caveat, doubt
from binfeed.core.errors import BinfeedError, describe_os_error, first_line
from binfeed.core.text import counted, tensor_type
from binfeed.runtime.backends.input_choice import split_inputs
from binfeed.runtime.backends.session import BackendOptions, OutputChoice, OutputFault
from binfeed.runtime.backends.tensorrt.library import OUT_OF_MEMORY, load_plugins
from binfeed.runtime.backends.tensorrt.profiles import Profile, Profiles, Shape
from binfeed.runtime.models.engine import EngineMetadata
from binfeed.runtime.models.model import TensorSpec
from binfeed.runtime.models.ultralytics import header_bytes

_CHW4_CHANNELS = 4
_DLA_ROW_BYTES = 64
_REBUILD = "Build it again here, with: binfeed build-engine"
_NO_MEMORY = (
    "the GPU is out of memory",
    "Free the GPU (nvidia-smi shows what holds it), or use smaller batches.",
)
# What TensorRT's log says, what that means, and the way out. The first match counts.
_LOAD_FAULTS = {
    OUT_OF_MEMORY: _NO_MEMORY,
    r"version tag|this version of tensorrt|library version": (
        "another version of TensorRT built it",
        _REBUILD,
    ),
    r"incompatible (device|platform)|target runtime platform": ("it is for another kind of GPU", _REBUILD),
    r"plugin": ("it needs a plugin that is not loaded", "Pass the plugin's library with --plugin."),
    r"host.?code": ("it holds host code, which binfeed does not run", _REBUILD),
    r"\bdla": ("it needs a DLA core", "Pass --dla-core, on a machine that has one."),
    r"magic.?tag": ("it is not an engine, or its start is damaged", "Copy or build it again."),
    r"": ("it is truncated or damaged", "Copy or build it again."),
}


class Engine:
    """An engine file in TensorRT. `load` it with the device current, and `close` it even if that failed."""

    def __init__(self, trt: Any, path: Path) -> None:
        self.path = path
        self._trt = trt
        self._runtime: Any = None
        self._engine: Any = None
        self._chw4_channels: int | None = None

    def load(self, metadata: EngineMetadata | None, options: BackendOptions) -> None:
        self.logger = load_plugins(self._trt, options.plugins)
        try:
            self._runtime = self._trt.Runtime(self.logger)
        except TypeError as error:  # how the bindings report a null pointer
            raise self.failure("start") from error
        if options.dla_core is not None:
            if options.dla_core >= (cores := self._runtime.num_DLA_cores):
                raise BinfeedError(
                    f"There is no DLA core {options.dla_core}: TensorRT {self._trt.__version__} sees "
                    f"{counted(cores, 'core')} here. Leave --dla-core out to use the GPU."
                )
            self._runtime.DLA_core = options.dla_core
        self.logger.errors.clear()  # a plugin that was registered twice explains nothing below
        try:
            content = self.path.read_bytes()
        except OSError as error:
            raise BinfeedError(f"Cannot read {self.path}: {describe_os_error(error)}") from error
        self._engine = self._runtime.deserialize_cuda_engine(content[header_bytes(content) :])
        if self._engine is None:
            raise self._load_failure(metadata)
        self.any_length = options.any_length
        self._describe(options)

    def close(self) -> None:
        self._engine = None
        self._runtime = None

    def new_context(self) -> Any:
        """Make a context without working memory, so that contexts which never run together can share it."""
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._engine.create_execution_context(strategy)

    def new_allocator(self, addresses: Mapping[str, int], sizes: Mapping[str, int]) -> Any:
        """Make an IOutputAllocator that hands out these buffers, and keeps the `shapes` that it is told.

        TensorRT calls it within a launch, for each output whose shape depends on the data.
        """
        base = self._trt.IOutputAllocator

        class Allocator(base):  # type: ignore[misc, valid-type]
            def __init__(self) -> None:
                base.__init__(self)
                self.shapes: dict[str, Shape] = {}

            def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
                return addresses[tensor_name] if size <= sizes[tensor_name] else 0  # which fails the launch

            def reallocate_output_async(
                self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
            ) -> int:
                return self.reallocate_output(tensor_name, memory, size, alignment)

            def notify_shape(self, tensor_name: str, shape: Any) -> None:
                self.shapes[tensor_name] = tuple(shape)

        return Allocator()

    def dimensions(self, shape: Shape) -> Shape:
        """Give a batch's shape as TensorRT names it."""
        return (shape[0], self._chw4_channels, *shape[1:-1]) if self._chw4_channels else shape

    def input_shapes(self, shape: Shape) -> dict[TensorSpec, Shape]:
        """Give each input's shape for a batch of `shape`."""
        return {self.input: shape} | {each.spec: each.shape(shape) for each in self.further_inputs}

    def failure(self, action: str) -> BinfeedError:
        """Make the error for a call that returned False or None, whose cause is only in the log."""
        logged = self.logger.take_errors()
        way_out = "Check the GPU with nvidia-smi, and that the engine runs in trtexec."
        if re.search(OUT_OF_MEMORY, logged, re.IGNORECASE):
            return BinfeedError(f"TensorRT cannot {action}: {_NO_MEMORY[0]}. {_NO_MEMORY[1]}")
        return BinfeedError(f"TensorRT cannot {action}: {first_line(Exception(logged))}. {way_out}")

    def _load_failure(self, metadata: EngineMetadata | None) -> BinfeedError:
        logged, version = self.logger.take_errors(), self._trt.__version__
        cause, way_out = next(
            fault for sign, fault in _LOAD_FAULTS.items() if re.search(sign, logged, re.IGNORECASE)
        )
        if metadata and metadata.tensorrt_version != version and (cause, way_out) != _NO_MEMORY:
            cause, way_out = f"TensorRT {metadata.tensorrt_version} built it", _REBUILD
        return BinfeedError(
            f"TensorRT {version} cannot load {self.path}: {cause}. {way_out}\n"
            f"TensorRT's log: {first_line(Exception(logged))}."
        )

    def _describe(self, options: BackendOptions) -> None:
        trt = self._trt
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if name not in inputs]
        for name in names:
            if self._engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
                way_out = "Build the engine without that tensor."
                raise self._unusable(name, "is a shape tensor, kept on the host", way_out)
        specs = [self._input_spec(name, any_format=True) for name in inputs]
        main, self.further_inputs = split_inputs(self.path, specs, options)
        shape = tuple(self._engine.get_tensor_shape(main.name))
        is_one_vector_a_pixel = len(shape) == 4 and 0 < shape[1] <= _CHW4_CHANNELS
        if self._formats(main.name) == {trt.TensorFormat.CHW4} and is_one_vector_a_pixel:
            self._chw4_channels = shape[1]
        for name in inputs:
            self._input_spec(name, any_format=name == main.name and bool(self._chw4_channels))
        if not shape:
            way_out = "Build the engine with the batch as the first dimension."
            raise self._unusable(main.name, "is a scalar", way_out)
        self.is_dynamic = -1 in shape
        count = self._engine.num_optimization_profiles if self.is_dynamic else 1
        listed = [self._profile(main.name, index, shape) for index in range(count)]
        self.profiles = Profiles(self.path, listed)
        self.input = TensorSpec(main.name, main.dtype, self.profiles.common_shape())
        outputs = {name: self._spec(name) for name in self.output_names}
        self.outputs = OutputChoice(self.path, self.input, outputs, options)
        self.caveats: list[Caveat] = []
        self.scratch_bytes: int = self._engine.device_memory_size_v2
        row_bytes = shape[-1] * _CHW4_CHANNELS * main.dtype.itemsize
        if self._chw4_channels and row_bytes % _DLA_ROW_BYTES and self._runtime.num_DLA_cores:
            finding = (
                f"A DLA core may read the CHW4 rows of {self.path} as padded to {_DLA_ROW_BYTES} bytes, and "
                "binfeed does not pad them. If the engine is for DLA, its outputs would be wrong."
            )
            self.caveats.append(doubt("dla-padding", finding, "Build it with a linear input"))

    def _profile(self, name: str, index: int, shape: Shape) -> Profile:
        shapes = self._engine.get_tensor_profile_shape(name, index) if -1 in shape else [shape] * 3
        if self._chw4_channels:
            shapes = [(rows, *sides, _CHW4_CHANNELS) for rows, _, *sides in shapes]
        return Profile(index, *map(tuple, shapes))

    def _input_spec(self, name: str, *, any_format: bool) -> TensorSpec:
        if isinstance(spec := self._spec(name, any_format=any_format), OutputFault):
            raise self._unusable(name, *spec)
        return spec

    def _spec(self, name: str, *, any_format: bool = False) -> TensorSpec | OutputFault:
        """Describe a tensor, or say why the host cannot read or write it."""
        kind = self._engine.get_tensor_dtype(name)
        try:
            dtype = np.dtype(self._trt.nptype(kind))
        except TypeError:
            return OutputFault(
                f"is {kind.name}, a type that NumPy lacks", "Build the engine with a cast to float32 there."
            )
        if not any_format and (others := self._formats(name) - {self._trt.TensorFormat.LINEAR}):
            return OutputFault(
                f"has the format {min(other.name for other in others)}",
                "Build the engine with linear formats, or with CHW4 for an input of images with up to four "
                "channels.",
            )
        shape = self._engine.get_tensor_shape(name)
        return TensorSpec(name, dtype, tuple(None if size < 0 else size for size in shape))

    def _formats(self, name: str) -> set[Any]:
        profiles = range(self._engine.num_optimization_profiles)
        return {self._engine.get_tensor_format(name, index) for index in profiles}

    def _unusable(self, name: str, cause: str, way_out: str) -> BinfeedError:
        return BinfeedError(f"The tensor {name} of {self.path} {cause}. {way_out}")


class Context:
    """An execution context whose every call is checked. `stream` is the handle of the one that it uses.

    It keeps to one profile, because a switch after the capture of a CUDA graph has been reported to fault.
    """

    def __init__(self, engine: Engine, stream: int) -> None:
        self._engine, self._stream = engine, stream
        self._context = engine.new_context()
        self._require(self._context is not None, "make an execution context")

    def select(self, profile: Profile) -> None:
        """Choose the context's profile, once and before anything else."""
        try:
            self._context.set_optimization_profile_async(profile.index, self._stream)
        except RuntimeError as error:
            raise self._engine.failure(f"select profile {profile.index}") from error

    def close(self) -> None:
        self._context = None

    def use_scratch(self, address: int, size: int) -> None:
        self._context.set_device_memory(address, size)

    def bind(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            self._require(self._context.set_tensor_address(name, address), f"bind {name}")

    def use_allocator(self, name: str, allocator: Any) -> None:
        self._require(self._context.set_output_allocator(name, allocator), f"allocate {name}")

    def set_shape(self, shape: Shape) -> None:
        action = f"take {tensor_type(self._engine.input.dtype, shape)}"
        dimensions = self._engine.dimensions(shape)
        self._require(self._context.set_input_shape(self._engine.input.name, dimensions), action)
        for each in self._engine.further_inputs:
            self._require(self._context.set_input_shape(each.name, each.shape(shape)), action)
        try:
            self._require(not self._context.infer_shapes(), action)
        except RuntimeError as error:
            raise self._engine.failure(action) from error

    def output_shape(self, name: str) -> Shape:
        return tuple(self._context.get_tensor_shape(name))

    def most_output_bytes(self, name: str) -> int:
        size: int = self._context.get_max_output_size(name)
        self._require(size >= 0, f"tell the size of {name}")
        return size

    def enqueue(self) -> None:
        self._require(self._context.execute_async_v3(self._stream), "launch a batch")

    def _require(self, worked: bool, action: str) -> None:
        if not worked:
            raise self._engine.failure(action)
