"""The enums and the logger of the double's `tensorrt`, and what its objects share."""

import functools
import inspect
from enum import Enum

import numpy as np

from tests.support.fake_gpu.device import Held

DataType = Enum("DataType", "FLOAT HALF BF16 INT8 INT32 INT64 BOOL UINT8 FP8 INT4")
TensorFormat = Enum("TensorFormat", "LINEAR CHW4 CHW32 HWC8")
TensorIOMode = Enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = Enum("TensorLocation", "DEVICE HOST")
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")

NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"} | {
    name: name.lower() for name in ("INT8", "INT32", "INT64", "BOOL", "UINT8")
}


class ILogger:
    Severity = Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")

    def __init__(self):
        self._initialised = True

    def log(self, severity, msg):
        raise NotImplementedError


class IOutputAllocator:
    """Like the real one, it has no methods. A subclass's are looked up by name."""

    def __init__(self):
        self._initialised = True


def nptype(trt_type):
    if trt_type.name not in NUMPY_TYPES:
        raise TypeError("Could not resolve TensorRT datatype to an equivalent numpy datatype.")
    return np.dtype(NUMPY_TYPES[trt_type.name]).type


def _native(method):
    """A call into C++ leaves no frame in a traceback, and so no reference to its object."""

    @functools.wraps(method)
    def call(*args, **keywords):
        try:
            return method(*args, **keywords)
        except (RuntimeError, KeyboardInterrupt) as error:
            del args
            raise error.with_traceback(None) from None

    return call


class Owned:
    """Released with its last reference."""

    _handle = None

    def __init_subclass__(cls):
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _native(method))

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
