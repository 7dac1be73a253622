"""The cuda-bindings adapter and its double, against the real package."""

import inspect

import pytest

from binfeed.runtime.backends.tensorrt.cuda import Cuda
from tests.contract import cuda_calls
from tests.contract.real import names_in_binfeed, on_linux, real_surface, run_beside, sources
from tests.contract.surface import differences, names_in_source, public_surface
from tests.support.fake_gpu.cuda_packages import cuda_runtime_module
from tests.support.fake_gpu.device import FakeDevice
from tools.fetch_contracts import cuda_bindings_folder

pytestmark = on_linux


@pytest.fixture
def double():
    return cuda_runtime_module(FakeDevice())


def faults_of(module):
    surface = public_surface(module)
    fields = vars(module.cudaGetDeviceProperties(0)[1])
    surface |= {f"cudaDeviceProp.{name}": {"kind": "value"} for name in fields}
    real = real_surface(cuda_bindings_folder(), "cuda.bindings.runtime", surface)
    for entry in (*surface.values(), *real.values()):
        for overload in (entry or {}).get("overloads", ()):  # the double takes no keywords
            overload[:] = [[f"arg{index}", required] for index, (_, required) in enumerate(overload)]
    return differences(surface, real)


def test_all_that_the_double_offers_is_real(double):
    assert faults_of(double) == []


def test_every_name_in_the_source_is_one_of_the_doubles(double):
    (source,) = sources("cuda_bindings.py")
    used = names_in_binfeed("runtime", "cuda_bindings.py")
    used |= {f"cudaError_t.{name}" for name in names_in_source(source, "codes")}
    assert {"cudaGetLastError", "cudaError_t.cudaSuccess"} <= used <= set(public_surface(double))


def test_the_real_package_takes_each_call_of_the_adapter_and_answers_as_the_double_does(double):
    methods = {name for name in dir(Cuda) if not name.startswith("_")}
    assert methods <= names_in_source(inspect.getsource(cuda_calls), "cuda")
    expected = cuda_calls.exercise(double)
    functions = {name for name, entry in public_surface(double).items() if entry["kind"] == "function"}
    assert set(expected["calls"]) == functions
    assert expected["error"] == ["out of memory", True]
    assert run_beside(cuda_bindings_folder(), cuda_calls.__file__) == expected


def test_slips_are_caught(double):
    double.cudaGraphInstantiate = lambda graph: None
    double.cudaStreamSynchronise = double.cudaStreamSynchronize
    names = [fault.partition(":")[0] for fault in faults_of(double)]
    assert names == ["cudaGraphInstantiate", "cudaStreamSynchronise"]
