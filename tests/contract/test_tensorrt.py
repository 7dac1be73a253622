"""The double and binfeed's source, against NVIDIA's own bindings. That proves names, and no behaviour."""

import enum
import functools
import re

import pytest

from tests.contract.real import names_in_binfeed, on_linux, real_surface, run_beside, sources
from tests.contract.surface import attributes_set_in_source, differences, public_surface
from tests.support.fake_gpu.cuda_packages import module_of
from tests.support.fake_gpu.device import FakeDevice
from tests.support.fake_gpu.engine_format import VERSIONS
from tests.support.fake_gpu.fixtures import tensorrt_module
from tools.fetch_contracts import TENSORRT_VERSIONS, tensorrt_folder

pytestmark = on_linux
each_version = pytest.mark.parametrize("major", TENSORRT_VERSIONS)

ON_THE_REAL_CLASSES = """
import inspect, json, types
import tensorrt_bindings as trt
from binfeed.runtime.backends.tensorrt import build as build_network, engine, library

logger = library.make_logger(trt)
logger.log(trt.ILogger.Severity.ERROR, "kept")
logger.log(trt.ILogger.Severity.INFO, "dropped")
trt.init_libnvinfer_plugins(logger, "")
null_pointers = []
for make in (trt.Builder, trt.Runtime):  # the stub libraries give a null pointer
    try:
        make(logger)
    except TypeError as error:
        null_pointers.append("nullptr" in str(error))
config = types.SimpleNamespace()
with build_network._interruptible(trt, config):
    goes_on = config.progress_monitor.step_complete("phase", 0)
allocator = engine.Engine(trt, None).new_allocator({"boxes": 4096}, {"boxes": 64})
allocator.notify_shape("boxes", trt.Dims((0, 4)))
callbacks = {name: each for name, each in vars(type(allocator)).items() if not name.startswith("_")}
print(json.dumps({
    "documented": {  # the bindings state these nowhere else
        name: f"def {name}({', '.join(inspect.signature(each).parameters)}):" in trt.IOutputAllocator.__doc__
        for name, each in callbacks.items()
    },
    "shapes": allocator.shapes,
    "addresses": [allocator.reallocate_output_async("boxes", 0, size, 256, 0) for size in (64, 65)],
    "version": trt.__version__,
    "errors": logger.errors,
    "null_pointers": null_pointers,
    "monitor": [isinstance(config.progress_monitor, trt.IProgressMonitor), goes_on],
    "strongly_typed": int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED),
    "shape": tuple(trt.Dims((-1, 3))),
}))
"""


@functools.cache
def double(major):
    return public_surface(tensorrt_module(FakeDevice(), major))


def against_real(major, surface):
    return differences(surface, real_surface(tensorrt_folder(major), "tensorrt_bindings", surface))


@each_version
def test_all_that_the_double_offers_is_real(major):
    assert {"Builder.create_network", "IExecutionContext.execute_async_v3"} <= set(double(major))
    assert against_real(major, double(major)) == []


def test_every_name_in_the_source_is_one_of_the_doubles():
    used = {name for name in names_in_binfeed("trt") if not name.startswith("__version__.")}
    assert "BuilderFlag.TF32" in used
    assert used - set(double(10)) == set()
    assert used - set(double(11)) == {"BuilderFlag.FP16", "BuilderFlag.INT8"}


@each_version
def test_what_the_source_makes_has_a_constructor_and_what_it_sets_a_setter(major):
    made = {f"{name}.__init__" for text in sources() for name in re.findall(r"trt\.([A-Z]\w+)\(", text)}
    pairs = {pair for text in sources() for pair in attributes_set_in_source(text)}
    assigned = {name for owner, name in pairs if owner != "self"}
    candidates = {name for name in double(major) if name.rpartition(".")[2] in assigned}
    real = real_surface(tensorrt_folder(major), "tensorrt_bindings", made | candidates)
    assert {"Builder.__init__", "Runtime.DLA_core"} <= set(real)
    assert [name for name in made if not real[name]["overloads"]] == []
    assert {name.rpartition(".")[2] for name in candidates if real[name]["writable"]} == assigned


@each_version
def test_the_logger_the_monitor_and_the_allocator_work_on_the_real_classes(major):
    flags = tensorrt_module(FakeDevice(), major).NetworkDefinitionCreationFlag
    assert run_beside(tensorrt_folder(major), "-c", ON_THE_REAL_CLASSES) == {
        "documented": dict.fromkeys(["reallocate_output", "reallocate_output_async", "notify_shape"], True),
        "shapes": {"boxes": [0, 4]},
        "addresses": [4096, 0],
        "version": VERSIONS[major],
        "errors": ["kept"],
        "null_pointers": [True, True],
        "monitor": [True, True],
        "strongly_typed": int(flags.STRONGLY_TYPED),
        "shape": [-1, 3],
    }


def test_the_double_of_10_fails_against_11():
    missing = ["BuilderFlag.FP16: does not exist", "BuilderFlag.INT8: does not exist"]
    assert against_real(11, double(10)) == missing


def test_each_kind_of_slip_is_caught():
    class Config:
        def __init__(self):
            self.max_workspace_size = 0

        def set_timing_cache(self, cache, ignore_mismatch=False): ...
        def set_memory_pool_limit(self, pool_size, pool): ...
        def set_flag(self, flag, value): ...
        def clear_flag(self): ...
        def get_flag(self, which): ...
        def flags(self): ...

        num_optimization_profiles = property(print, print)

    members = {"IBuilderConfig": Config, "DataType": enum.Enum("DataType", "FLOAT FP16")}
    faults = against_real(11, public_surface(module_of("tensorrt", members)))
    assert {fault.partition(":")[0].partition(".")[2] for fault in faults} == {
        "max_workspace_size", "set_timing_cache", "set_memory_pool_limit", "set_flag", "clear_flag",
        "get_flag", "flags", "num_optimization_profiles", "FP16",
    }  # fmt: skip
