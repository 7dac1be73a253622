"""Runs preprocess-volo with the kernel compiled for AVX2 alone, whatever else the CPU has."""

import runpy

from binfeed.data.images.kernel import machine_code

if __name__ == "__main__":
    machine_code.host_cpu = lambda: ("x86-64-v3", "")
    runpy.run_module("binfeed.scripts.preprocess_volo", run_name="__main__")
