"""Loads the kernel's machine code, which is compiled once for each CPU and kept outside the package.

`njit(cache=True, nogil=True)` would need no loader, but imports numba in every process. From a warm cache it
takes 0.65 s and 121 MiB, where this takes 0.03 s and 45 MiB (x86-64). Compiling costs both about 3 s.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash

from binfeed.core.errors import BinfeedError
from binfeed.core.files import cache_folder, replacing
from binfeed.data.images.kernel import FILTERS

_SYMBOL = "binfeed_resample"
_CHECKSUM_BYTES = 16
_MAPPED: list[object] = []  # the code lives as long as these do


def host_cpu() -> tuple[str, str]:
    """Give LLVM's name for this CPU, and its features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def load_kernel(cpu: str, features: str) -> Callable[..., None]:
    """Give `passes.kernel` as a C function, which runs without the GIL. It is compiled once for a CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    facts = (sources, FILTERS, llvmlite.__version__, llvm.get_process_triple(), cpu, features)
    path = cache_folder("kernel") / f"{xxhash.xxh3_64_hexdigest(repr(facts).encode())}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum == xxhash.xxh3_128_digest(code):
            return _link(code)
    code = _compile(cpu, features)
    kernel = _link(code)
    with suppress(BinfeedError), replacing(path) as draft:  # a full disk costs only time
        draft.write_bytes(code + xxhash.xxh3_128_digest(code))
    return kernel


def _link(code: bytes) -> Callable[..., None]:
    linker = llvm.create_lljit_compiler(suppress_errors=True)
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_SYMBOL)
    try:
        linked = library.link(linker, "kernel")
    except RuntimeError as error:  # its message lists every symbol
        raise RuntimeError("this numba's code does not run without numba") from error
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_ssize_t] * 3, ctypes.c_char_p)(linked[_SYMBOL])
    _MAPPED.append((linked, linker))
    return kernel


def _compile(cpu: str, features: str) -> bytes:
    from binfeed.data.images.kernel.passes import llvm_code

    text, name = llvm_code()
    module = llvm.parse_assembly(text)
    # With one way in, LLVM can drop numba's unused paths for errors and reference counts.
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == name:
            symbol.name = _SYMBOL
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # The linker may map code and constants gigabytes apart, and aborts if an offset then overflows.
    machine = target.create_target_machine(cpu, features, opt=3, reloc="static", codemodel="large")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
