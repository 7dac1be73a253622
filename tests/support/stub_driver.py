"""A libcuda.so.1 that reports a driver and one GPU, and can compute nothing."""

import subprocess

_SOURCE = """
#include <stdlib.h>
#include <string.h>
int cuDriverGetVersion(int *version) { *version = atoi(getenv("STUB_CUDA_VERSION")); return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stub GPU", size); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    int capability = atoi(getenv("STUB_CAPABILITY"));
    *value = which == 75 ? capability / 10 : which == 76 ? capability % 10 : 0;
    return 0;
}
"""
# ONNX Runtime's CUDA provider loads only where these exist.
_UNSUPPORTED = (
    "cuCtxGetCurrent cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuCtxSetCurrent cuDevicePrimaryCtxRelease_v2 "
    "cuDevicePrimaryCtxRetain cuDeviceTotalMem_v2 cuGetErrorName cuGetErrorString cuMemGetInfo_v2 "
    "cuTensorMapEncodeTiled"
)


def stub_driver(folder, cuda_version, capability=90):
    """Build it in `folder`, and give the variables that load it. `cuda_version` is such as 13000.

    `capability` is the GPU's compute capability, times ten.
    """
    # Never the working folder itself, which importing cv2 puts on the path of libraries.
    library = folder / "stub-driver" / "libcuda.so.1"
    library.parent.mkdir(exist_ok=True)
    if not library.exists():
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        rest = "".join(f"int {name}() {{ return 801; }}\n" for name in _UNSUPPORTED.split())
        subprocess.run(command, input=_SOURCE + rest, text=True, check=True)
    return {
        "LD_LIBRARY_PATH": str(library.parent),
        "STUB_CUDA_VERSION": str(cuda_version),
        "STUB_CAPABILITY": str(capability),
    }
