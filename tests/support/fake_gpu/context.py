"""The double's execution context, which queues ONNX Runtime's work on the FakeDevice."""

import math
from types import SimpleNamespace

import numpy as np

from tests.support.fake_gpu.device import StatusError, Work
from tests.support.fake_gpu.runtime_types import (
    NUMPY_TYPES,
    ExecutionContextAllocationStrategy,
    Owned,
    nptype,
)

_MOST_LENGTH = 256  # of an axis that depends on the data, as far as get_max_output_size knows


class IExecutionContext(Owned):
    def __init__(self, engine, strategy):
        self._own(engine._device, engine._logger, "execution context")
        self._engine = engine
        self._scratch = None if strategy is ExecutionContextAllocationStrategy.USER_MANAGED else ()
        self._profile, self._shapes, self._addresses, self._allocators = 0, {}, {}, {}
        # Apart from the context, so that work in a queue does not keep it alive.
        self._state = SimpleNamespace(revision=0, enqueued=None, captured=False)

    def set_device_memory(self, memory, size):
        self._device.bytes_at(memory, size)
        if size >= self._engine.device_memory_size_v2:
            self._scratch = (memory,)
        self._state.revision += 1

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not self._works("set profile") or not 0 <= profile_index < self._engine.num_optimization_profiles:
            self._error("IExecutionContext::setOptimizationProfileAsync: Error Code 3")
            raise RuntimeError("Error in set optimization profile async.")
        if self._state.captured:
            self._device.misuse("a profile switched after a capture, which has been reported to fault")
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

    def set_output_allocator(self, name, output_allocator):
        assert output_allocator._initialised
        if name not in self._engine._outputs:
            return self._error("IExecutionContext::setOutputAllocator: Error Code 3: API Usage Error")
        self._allocators[name] = output_allocator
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
            math.prod(_MOST_LENGTH if side < 0 else side for side in shape)
            * np.dtype(NUMPY_TYPES.get(self._engine.get_tensor_dtype(name).name, "f4")).itemsize
        )

    def execute_async_v3(self, stream_handle):
        device, state, revision = self._device, self._state, self._state.revision
        stream = device.get(stream_handle, "stream")
        unset = set(self._engine._tensors) - set(self._addresses) or self._scratch is None
        if not self._works("enqueue") or unset or None in self._input_shapes().values():
            return self._error("IExecutionContext::enqueueV3: Error Code 3: API Usage Error")
        if stream.captured is None:
            state.enqueued = revision
        elif not self._engine._description.get("capturable", True) or self._engine._varying:
            stream.capture_broken = True
            return self._error(
                "Error Code 1: Cuda Runtime (operation not permitted when stream is capturing)"
            )
        elif state.enqueued != revision:
            device.misuse("a graph captured before the context's first enqueue with this shape")
        state.captured |= stream.captured is not None
        session, addresses, outputs = (
            self._engine._session,
            dict(self._addresses),
            list(self._engine._outputs),
        )
        feed = {name: self._view(name, zeros) for name, zeros in self._zeros().items()}

        if self._allocators:  # the host waits for the shapes, and is told them before the call returns
            device.drain(stream_handle)
            for name, array in zip(outputs, session.run(outputs, feed), strict=True):
                if allocator := self._allocators.get(name):
                    request = name, addresses[name], max(array.nbytes, 1), 256, stream_handle
                    addresses[name] = allocator.reallocate_output_async(*request)
                    if not addresses[name]:
                        return self._error(
                            f"IExecutionContext::enqueueV3: Error Code 2: no memory for {name}"
                        )
                    allocator.notify_shape(name, array.shape)

        def check():
            if state.revision != revision:
                device.misuse("a graph launched after its context's shapes or addresses changed")

        def run():
            for name, array in zip(outputs, session.run(outputs, feed), strict=True):
                device.bytes_at(addresses[name], array.nbytes)[:] = array.reshape(-1).view(np.uint8)

        written = (*(addresses[name] for name in outputs), *self._scratch, self._handle)
        device.launch(stream_handle, Work("compute", run, tuple(map(addresses.get, feed)), written, check))
        return True

    def _view(self, name, zeros):
        """An input's memory by its dimensions. CHW4 has (n, c, h, w) at [n][c / 4][h][w][c % 4]."""
        address = self._addresses[name]
        if self._engine.get_tensor_format(name, self._profile).name != "CHW4":
            return self._device.bytes_at(address, zeros.nbytes).view(zeros.dtype).reshape(zeros.shape)
        rows, channels, height, width = zeros.shape
        assert channels <= 4
        memory = self._device.bytes_at(address, rows * height * width * 4 * zeros.itemsize)
        return memory.view(zeros.dtype).reshape(rows, height, width, 4).transpose(0, 3, 1, 2)[:, :channels]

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
        if name in engine._varying:
            return tuple(
                -1 if varies else size for size, varies in zip(declared, engine._varying[name], strict=True)
            )
        if declared and all(isinstance(size, int) for size in declared):
            return tuple(declared)
        return engine._session.run([name], self._zeros())[0].shape
