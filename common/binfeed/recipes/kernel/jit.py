"""Compiles the kernel, and caches the result outside the package folder, which may be read-only."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash

from binfeed.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def step(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    configured, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())
    try:
        return cast(Function, numba.njit(function, cache=True, **_OPTIONS))
    finally:
        numba.config.CACHE_DIR = configured


@cache
def _cache_folder() -> Path:
    # numba watches only the entry point's own file, so the folder's name covers the others.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    version = xxhash.xxh3_64_hexdigest(sources)
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, f"binfeed-{version}")
    return cache_folder("numba") / version
