"""The half of `tensorrt` that runs engines. ONNX Runtime computes the outputs."""

import math
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from binfeed.backends.onnx_runtime import import_onnxruntime
from tests.support.fake_gpu.device import OUT_OF_MEMORY, Held, StatusError, Work
from tests.support.fake_gpu.engine_format import VERSIONS, parse_engine

DataType = Enum("DataType", "FLOAT HALF BF16 INT8 INT32 INT64 BOOL UINT8 FP8 INT4")
TensorFormat = Enum("TensorFormat", "LINEAR CHW4 CHW32 HWC8")
TensorIOMode = Enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = Enum("TensorLocation", "DEVICE HOST")
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")

_NUMPY = {"FLOAT": "float32", "HALF": "float16"} | {
    name: name.lower() for name in ("INT8", "INT32", "INT64", "BOOL", "UINT8")
}
_FROM_ONNX = {"float16": "HALF", "bfloat16": "BF16"}


class ILogger:
    Severity = Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")

    def __init__(self):
        self._initialised = True

    def log(self, severity, msg):
        raise NotImplementedError


def nptype(trt_type):
    if trt_type.name not in _NUMPY:
        raise TypeError("Could not resolve TensorRT datatype to an equivalent numpy datatype.")
    return np.dtype(_NUMPY[trt_type.name]).type


class _Owned:
    """Released with its last reference."""

    _handle = None

    def _own(self, device, logger, kind):
        self._device, self._logger, self._kind = device, logger, kind
        self._handle = device.create(Held(kind))

    def _error(self, message, result=False):
        self._logger.log(ILogger.Severity.ERROR, message)
        return result

    def __del__(self):
        if self._handle:
            if self._device.current is None:
                self._device.faults.append(f"{self._kind} outlived its CUDA context")
            self._device.release_quietly(self._handle, self._kind)


class Runtime(_Owned):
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


class ICudaEngine(_Owned):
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


class IExecutionContext(_Owned):
    def __init__(self, engine, strategy):
        self._own(engine._device, engine._logger, "execution context")
        self._engine = engine
        self._scratch = None if strategy is ExecutionContextAllocationStrategy.USER_MANAGED else ()
        self._profile, self._shapes, self._addresses = 0, {}, {}
        # Apart from the context, so that work in a queue does not keep it alive.
        self._state = SimpleNamespace(revision=0, enqueued=None)

    def set_device_memory(self, memory, size):
        self._device.bytes_at(memory, size)
        if size >= self._engine.device_memory_size_v2:
            self._scratch = (memory,)
        self._state.revision += 1

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not self._works("set profile") or not 0 <= profile_index < self._engine.num_optimization_profiles:
            return self._error("IExecutionContext::setOptimizationProfileAsync: Error Code 3")
        self._profile, self._shapes = profile_index, {}
        self._state.revision += 1
        self._device.launch(stream_handle, Work("profile switch", lambda: None, writes=(self._handle,)))
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self._engine.get_tensor_profile_shape(name, self._profile)
        fits = len(shape) == len(least) and all(
            a <= b <= c for a, b, c in zip(least, shape, most, strict=True)
        )
        if not self._works("set shape") or not fits:
            return self._error("IExecutionContext::setInputShape: Error Code 3: API Usage Error")
        self._shapes[name] = tuple(shape)
        self._state.revision += 1
        return True

    def set_tensor_address(self, name, memory):
        if not self._works("set address") or name not in self._engine._tensors:
            return self._error("IExecutionContext::setTensorAddress: Error Code 3: API Usage Error")
        self._addresses[name] = memory
        self._state.revision += 1
        return True

    def infer_shapes(self):
        if not self._works("infer shapes"):
            raise RuntimeError("infer_shapes() failed")
        return [name for name in self._engine._inputs if -1 in self.get_tensor_shape(name)]

    def get_tensor_shape(self, name):
        engine = self._engine
        if name in engine._inputs or name in engine._description.get("data_dependent", ()):
            return self._shapes.get(name, engine.get_tensor_shape(name))
        return self._output_shape(name) or engine.get_tensor_shape(name)

    def get_max_output_size(self, name):
        shape = self._output_shape(name) if name in self._engine._outputs else None
        if not self._works("max output size") or shape is None:
            return -1
        return (
            math.prod(shape) * np.dtype(_NUMPY.get(self._engine.get_tensor_dtype(name).name, "f4")).itemsize
        )

    def execute_async_v3(self, stream_handle):
        device, state, revision = self._device, self._state, self._state.revision
        stream = device.get(stream_handle, "stream")
        unset = set(self._engine._tensors) - set(self._addresses) or self._scratch is None
        if not self._works("enqueue") or unset or None in self._input_shapes().values():
            return self._error("IExecutionContext::enqueueV3: Error Code 3: API Usage Error")
        if stream.captured is None:
            state.enqueued = revision
        elif not self._engine._description.get("capturable", True):
            stream.capture_broken = True
            return self._error(
                "Error Code 1: Cuda Runtime (operation not permitted when stream is capturing)"
            )
        elif state.enqueued != revision:
            device.misuse("a graph captured before the context's first enqueue with this shape")
        session, addresses, outputs = (
            self._engine._session,
            dict(self._addresses),
            list(self._engine._outputs),
        )
        feed = {
            name: device.bytes_at(addresses[name], zeros.nbytes).view(zeros.dtype).reshape(zeros.shape)
            for name, zeros in self._zeros().items()
        }

        def check():
            if state.revision != revision:
                device.misuse("a graph launched after its context's shapes or addresses changed")

        def run():
            for name, array in zip(outputs, session.run(outputs, feed), strict=True):
                device.bytes_at(addresses[name], array.nbytes)[:] = array.reshape(-1).view(np.uint8)

        written = (*(addresses[name] for name in outputs), *self._scratch, self._handle)
        device.launch(stream_handle, Work("compute", run, tuple(map(addresses.get, feed)), written, check))
        return True

    def _works(self, call):
        try:
            self._device.call(call)
        except StatusError:
            return False
        return True

    def _input_shapes(self):
        shapes = {
            name: self._shapes.get(name, self._engine.get_tensor_shape(name)) for name in self._engine._inputs
        }
        return {name: None if -1 in shape else shape for name, shape in shapes.items()}

    def _zeros(self):
        dtype = self._engine.get_tensor_dtype
        return {name: np.zeros(shape, nptype(dtype(name))) for name, shape in self._input_shapes().items()}

    def _output_shape(self, name):
        shapes, engine = self._input_shapes(), self._engine
        if None in shapes.values():
            return None
        sizes = {}
        for each, shape in shapes.items():
            sizes |= dict(zip(engine._inputs[each].shape, shape, strict=True))
        sizes.pop(None, None)
        declared = [sizes.get(size, size) for size in engine._outputs[name].shape]
        if declared and all(isinstance(size, int) for size in declared):
            return tuple(declared)
        return engine._session.run([name], self._zeros())[0].shape


def runtime_members(device, major):
    enums = (DataType, TensorFormat, TensorIOMode, TensorLocation, ExecutionContextAllocationStrategy)
    return {
        member.__name__: member for member in (*enums, ILogger, ICudaEngine, IExecutionContext, nptype)
    } | {
        "__version__": VERSIONS[major],
        "Runtime": type("Runtime", (Runtime,), {"_device": device, "_version": VERSIONS[major]}),
        "init_libnvinfer_plugins": lambda logger, namespace: True,
    }
