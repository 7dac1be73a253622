"""The names of the pycuda adapter and its double, against the source that defines pycuda.driver."""

import re

import pytest

from tests.contract.real import fetched, names_in_binfeed, on_linux
from tests.contract.surface import public_surface
from tests.support.fake_gpu.cuda_packages import pycuda_driver_module
from tests.support.fake_gpu.device import FakeDevice
from tools.fetch_contracts import pycuda_folder

pytestmark = on_linux


@pytest.fixture(scope="module")
def real_names():
    assert "from pycuda._driver import *" in (fetched(pycuda_folder()) / "driver.py").read_text()
    source = re.sub(r"//.*", "", (pycuda_folder() / "wrap_cudadrv.cpp").read_text())
    names = set(re.findall(r'(?:py::def\("|DEF_SIMPLE_FUNCTION\w*\(|DECLARE_EXC\()(\w+)', source))
    # Each class is declared in a block of its own.
    for name, block in re.findall(r'py::class_<[^;"]*"(\w+)"(.*?)\n  \}', source, re.DOTALL):
        members = re.findall(r'\.(?:def\("|add_property\("|DEF_SIMPLE_METHOD\w*\()(\w+)', block)
        names |= {name, *(f"{name}.{member}" for member in members)}
    return names


@pytest.fixture
def double():
    return pycuda_driver_module(FakeDevice())


def unknown(module, real_names):
    return {name for name in public_surface(module) if not name.endswith(".__init__")} - real_names


def test_all_that_the_double_offers_is_real(double, real_names):
    assert {"Event.time_till", "Stream.handle", "mem_alloc"} <= set(public_surface(double))
    assert unknown(double, real_names) == set()


def test_every_name_in_the_source_is_real(real_names):
    assert {"Context.pop", "MemoryError"} <= names_in_binfeed("driver", "cuda_pycuda.py") <= real_names


def test_slips_are_caught(double, real_names):
    double.Stream.time_till = double.Event.time_till  # a real name, on the wrong class
    double.mem_free = print
    assert unknown(double, real_names) == {"Stream.time_till", "mem_free"}
