"""The half of `tensorrt` that runs engines. ONNX Runtime computes the outputs."""

from pathlib import Path

import onnx

from binfeed.runtime.models.onnx import import_onnxruntime
from tests.support.fake_gpu.context import IExecutionContext
from tests.support.fake_gpu.device import OUT_OF_MEMORY, StatusError
from tests.support.fake_gpu.engine_format import VERSIONS, parse_engine
from tests.support.fake_gpu.runtime_types import (
    DataType,
    ExecutionContextAllocationStrategy,
    ILogger,
    IOutputAllocator,
    Owned,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    nptype,
)

_FROM_ONNX = {"float16": "HALF", "bfloat16": "BF16"}


class Runtime(Owned):
    _device = _version = None

    def __init__(self, logger):
        if not self._device.has_driver or not self._device.names:
            self._device.misuse("TensorRT crashes without a driver and a GPU")
        assert logger._initialised
        try:
            self._own(self._device, logger, "runtime")
        except StatusError:
            raise TypeError("pybind11::init(): factory function returned nullptr") from None

    DLA_core = -1
    num_DLA_cores = property(lambda self: self._device.dla_cores)  # noqa: N815

    def deserialize_cuda_engine(self, serialized_engine):
        prefix = "IRuntime::deserializeCudaEngine: Error Code"
        try:
            description, model = parse_engine(serialized_engine)
        except ValueError as error:
            return self._error(f"{prefix} 1: Serialization ({error})", None)
        if description["version"] != self._version:
            return self._error(
                f"{prefix} 6: API Usage Error (The engine plan file is not compatible with this version of "
                f"TensorRT, expecting library version {self._version} got \n..)",
                None,
            )
        if tuple(description.get("compute_capability", ())) not in ((), self._device.compute_capability):
            return self._error(
                f"{prefix} 6: The engine plan file is generated on an incompatible device", None
            )
        for plugin in description.get("plugins", ()):
            if plugin not in Path("/proc/self/maps").read_text():
                return self._error(f"{prefix} 4: API Usage Error (Cannot find plugin: {plugin})", None)
        if description.get("dla") and not 0 <= self.DLA_core < self._device.dla_cores:
            return self._error(f"{prefix} 3: API Usage Error (No DLA core is set)", None)
        try:
            return ICudaEngine(self, description, model)
        except StatusError as error:
            cause = "out of memory" if error.args[0] == OUT_OF_MEMORY else "unspecified launch failure"
            return self._error(f"[defaultAllocator.cpp::allocate] Error Code 1: Cuda Runtime ({cause})", None)


class ICudaEngine(Owned):
    def __init__(self, runtime, description, model):
        self._own(runtime._device, runtime._logger, "engine")
        self._runtime, self._description = runtime, description
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._inputs = {each.name: each for each in self._session.get_inputs()}
        self._outputs = {each.name: each for each in self._session.get_outputs()}
        self._tensors = self._inputs | self._outputs
        self._varying = _varying_outputs(onnx.load_from_string(model).graph)
        for message in description.get("warnings", ()):
            self._logger.log(ILogger.Severity.WARNING, message)

    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: len(self._description["profiles"]) or 1)
    device_memory_size_v2 = property(lambda self: self._description.get("scratch_bytes", 4096))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode[
            "INPUT" if name in self._inputs else "OUTPUT" if name in self._outputs else "NONE"
        ]

    def get_tensor_dtype(self, name):
        kind = self._tensors[name].type[len("tensor(") : -1]
        return DataType[self._stated("dtypes", name, _FROM_ONNX.get(kind, kind.upper()))]

    def get_tensor_shape(self, name):
        return tuple(size if isinstance(size, int) else -1 for size in self._tensors[name].shape)

    def get_tensor_format(self, name, profile_index=0):
        assert 0 <= profile_index < self.num_optimization_profiles
        return TensorFormat[self._stated("formats", name, "LINEAR")]

    def get_tensor_location(self, name):
        return TensorLocation[self._stated("locations", name, "DEVICE")]

    def get_tensor_profile_shape(self, name, profile_index):
        if -1 not in self.get_tensor_shape(name):
            return [self.get_tensor_shape(name)] * 3
        return list(map(tuple, self._description["profiles"][profile_index][name]))

    def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
        try:
            return IExecutionContext(self, strategy)
        except StatusError as error:
            cause = (
                "OutOfMemory (Requested size was 4096 bytes.)" if error.args[0] == OUT_OF_MEMORY else "Cuda"
            )
            return self._error(f"[executionContext.cpp::ExecutionContext] Error Code 2: {cause}", None)

    def _stated(self, key, name, default):
        return self._description.get(key, {}).get(name, default)


def _varying_outputs(graph):
    """Give the axes of each output that no input decides, if the graph selects by the data."""
    if not any(node.op_type in ("NonZero", "NonMaxSuppression") for node in graph.node):
        return {}
    known = {"", *(side.dim_param for each in graph.input for side in each.type.tensor_type.shape.dim)}
    sides = {each.name: [side.dim_param for side in each.type.tensor_type.shape.dim] for each in graph.output}
    return {name: [side not in known for side in sides[name]] for name in sides if set(sides[name]) - known}


class IPluginRegistry:
    def __init__(self, device):
        self._libraries = device.plugin_libraries

    def load_library(self, plugin_path):
        """None if its plugins are registered already."""
        is_new = plugin_path not in self._libraries
        self._libraries.append(plugin_path)
        return object() if is_new else None


def runtime_members(device, major):
    enums = (DataType, TensorFormat, TensorIOMode, TensorLocation, ExecutionContextAllocationStrategy)
    return {
        member.__name__: member
        for member in (
            *enums,
            ILogger,
            ICudaEngine,
            IExecutionContext,
            IOutputAllocator,
            IPluginRegistry,
            nptype,
        )
    } | {
        "__version__": VERSIONS[major],
        "Runtime": type("Runtime", (Runtime,), {"_device": device, "_version": VERSIONS[major]}),
        "get_plugin_registry": lambda: IPluginRegistry(device),
        "init_libnvinfer_plugins": lambda logger, namespace: True,
    }
