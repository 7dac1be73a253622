"""Has numba turn the kernel into LLVM code that needs neither Python nor numba to run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from binfeed.images.kernel.layout import ARGUMENTS

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing may raise or allocate: both would call into numba's runtime.
_OPTIONS = {"error_model": "numpy", "boundscheck": False}


def step(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, forceinline=True, **unwrapped, **_OPTIONS))


def llvm_code(entry_point: Callable[..., None]) -> tuple[str, str]:
    """The optimised module, and the name of `entry_point` in it."""
    compiled = numba.cfunc(numba.void(*[numba.intp] * ARGUMENTS), **_OPTIONS)(entry_point)
    return compiled.inspect_llvm(), compiled.native_name
