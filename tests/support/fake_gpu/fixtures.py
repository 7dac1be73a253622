"""Fixtures that stand the double in for NVIDIA's packages, or use the real ones under BINFEED_TEST_GPU=1.

`gpu` is for tests that hold on both, and marks them `gpu`. `fake_gpu` is always the double, in both TensorRT
versions and through both adapters. `one_fake_gpu` is the default one of those four. A test on the double
fails if it leaves a misuse or a leak behind.
"""

import gc
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from binfeed.runtime.backends import devices
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.backends.tensorrt.cuda import open_cuda
from binfeed.runtime.backends.tensorrt.library import import_tensorrt, major_version, make_logger
from tests.support.fake_gpu import builder
from tests.support.fake_gpu.cuda_packages import (
    cuda_runtime_module,
    driver_library,
    module_of,
    pycuda_driver_module,
)
from tests.support.fake_gpu.device import FakeDevice
from tests.support.fake_gpu.runtime import runtime_members

ADAPTERS = ("cuda-bindings", "pycuda")
ON_HARDWARE = os.environ.get("BINFEED_TEST_GPU") == "1"

_DOUBLES = [(major, adapter) for major in (10, 11) for adapter in ADAPTERS]


@dataclass
class Gpu:
    """`device` is the FakeDevice, or None on real hardware."""

    trt: object
    adapter: str
    device: FakeDevice | None

    @property
    def major(self):
        return major_version(self.trt)

    @property
    def flags(self):
        return ["--cuda-adapter", self.adapter]

    def options(self, **options):
        return BackendOptions(cuda_adapter=self.adapter, **options)

    def build(self, onnx_file, *profiles):
        """An engine made without binfeed, with no TF32. A profile is {input: (min, opt, max)}."""
        path = Path(onnx_file).with_suffix(".engine")
        with open_cuda(Device(0), self.adapter):
            path.write_bytes(_built(self.trt, onnx_file, profiles))
        return path


def _built(trt, onnx_file, profiles):
    logger = make_logger(trt)
    maker = trt.Builder(logger)
    network, config = maker.create_network(0), maker.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(onnx_file)), logger.errors
    config.clear_flag(trt.BuilderFlag.TF32)
    for shapes in profiles:
        profile = maker.create_optimization_profile()
        for name, (least, best, most) in shapes.items():
            profile.set_shape(name, least, best, most)
        assert config.add_optimization_profile(profile) >= 0, logger.errors
    engine = maker.build_serialized_network(network, config)
    assert engine is not None, logger.errors
    return bytes(engine)


def tensorrt_module(device, major):
    return module_of("tensorrt", builder.builder_members(major) | runtime_members(device, major))


@contextmanager
def installed_double(major=11, adapter="cuda-bindings"):
    device = FakeDevice()
    modules = [tensorrt_module(device, major), cuda_runtime_module(device), pycuda_driver_module(device)]
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(builder, "workshop", builder.Workshop())
        patch.setattr(devices, "_load_driver", lambda: driver_library(device))
        yield Gpu(modules[0], adapter, device)
    if device.live:
        gc.collect()
    assert not device.problems(), device.problems()


def _name(double):
    return "-".join(map(str, double))


@pytest.fixture(
    params=[
        pytest.param(each, marks=pytest.mark.gpu, id=_name(each))
        for each in ([("real", adapter) for adapter in ADAPTERS] if ON_HARDWARE else _DOUBLES)
    ]
)
def gpu(request):
    if ON_HARDWARE:  # with no GPU, TensorRT or adapter this raises, so the test fails
        with open_cuda(Device(0), request.param[1]):
            trt = import_tensorrt(Device(0))
        yield Gpu(trt, request.param[1], None)
    else:
        with installed_double(*request.param) as double:
            yield double


@pytest.fixture(params=_DOUBLES, ids=_name)
def fake_gpu(request):
    with installed_double(*request.param) as double:
        yield double


@pytest.fixture
def one_fake_gpu():
    with installed_double() as double:
        yield double
