"""Takes the cuda-bindings adapter through all that it does. As a script, it does so on the real package.

With no GPU each real call checks its arguments and then fails, so a success is put in the failure's place.
"""

import ctypes
import json
import re
from contextlib import ExitStack

from binfeed.runtime.backends.tensorrt.cuda import CudaError
from binfeed.runtime.backends.tensorrt.cuda_bindings import CudaBindings

_HOST_MEMORY = (ctypes.c_uint8 * 64)()


class Recorder:
    """Notes how many arguments and results each call has."""

    def __init__(self, runtime, answer):
        self.runtime, self.answer, self.calls, self.fail_next = runtime, answer, {}, False

    def __getattr__(self, name):
        member = getattr(self.runtime, name)
        if isinstance(member, type):
            return member

        def call(*args):
            result = member(*args)
            self.calls[name] = [len(args), len(result)]
            if self.fail_next:
                self.fail_next = False
                return (self.runtime.cudaError_t.cudaErrorMemoryAllocation, *result[1:])
            return self.answer(self.runtime, member, result)

        return call


def exercise(runtime, answer=lambda _runtime, _function, result: result):
    recorder = Recorder(runtime, answer)
    cuda = CudaBindings(recorder, 0, ExitStack())
    with cuda.stream() as stream, cuda.event() as event:
        assert isinstance(cuda.handle(stream), int)
        with cuda.device_memory(64) as address, cuda.pinned_memory(64) as pinned:
            cuda.copy_to_device(address, pinned, stream)
            with cuda.graph(stream, lambda: cuda.copy_to_host(pinned, address, stream)) as launch:
                launch()
                cuda.record(event, stream)
                cuda.stream_wait(stream, event)
                cuda.host_wait(event)
            cuda.elapsed_ms(event, event)
        recorder.fail_next = True
        try:
            cuda.drain(stream)
        except CudaError as error:
            return {"calls": recorder.calls, "error": [error.cause, error.out_of_memory]}
    return None


def _as_if_it_worked(runtime, function, result):
    """The values have the types that the function's docstring gives."""
    if result[0] == runtime.cudaError_t.cudaSuccess:
        return result
    returns = function.__doc__.partition("Returns\n-------")[2]
    plain = {"int": 13000, "float": 1.0, "Any": ctypes.addressof(_HOST_MEMORY)}
    kinds = re.findall(r"^\w+ : \W*(?:py:obj:`~\.)?(\w+)", returns, re.MULTILINE)
    values = [plain[kind] if kind in plain else getattr(runtime, kind)() for kind in kinds]
    assert len(values) == len(result) - 1, function
    return (runtime.cudaError_t.cudaSuccess, *values)


if __name__ == "__main__":
    from cuda.bindings import runtime as real

    print(json.dumps(exercise(real, _as_if_it_worked)))
