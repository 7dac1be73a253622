"""What the `onnxruntime` backend does only on a GPU."""

import io
import re
from collections.abc import Generator, Sequence
from contextlib import redirect_stdout
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from binfeed.core.errors import first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import counted, some_names
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.session import Arrays
from binfeed.runtime.backends.timing import Trace
from binfeed.runtime.models.onnx import OnnxFile, import_onnxruntime

CUDA = "CUDAExecutionProvider"
ONLY_FATAL_LOGS = 4  # errors arrive as exceptions

_INSTALL = "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
_WITH_WEIGHTS = re.compile("Conv|Gemm|MatMul|Attention|LSTM|GRU|RNN")  # QLinearConv and its like too


def open_on_gpu(model: str | bytes, settings: Any, device: Device, *, tf32: bool) -> Any:
    """Open an InferenceSession, or raise DeviceUnavailableError where CUDA is to blame."""
    onnxruntime = import_onnxruntime()
    onnxruntime.set_default_logger_severity(ONLY_FATAL_LOGS)  # providers speak through this one
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = (CUDA, {"device_id": device.gpu, "use_tf32": int(tf32)})
    try:
        with library_logs_hidden(), redirect_stdout(io.StringIO()) as printed:
            if hasattr(onnxruntime, "preload_dlls"):  # from 1.21: finds the CUDA libraries that pip installed
                onnxruntime.preload_dlls()
            session = onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if cause := _cuda_failure(error):
            raise _cannot_start(device, cause) from error
        raise
    # A provider whose libraries are missing is dropped with no more than a log line.
    if CUDA not in session.get_providers():
        missing = re.findall(r"Failed to load ([^\s:]+)", printed.getvalue())
        raise _cannot_start(device, f"{some_names(missing) or 'its CUDA provider'} did not load")
    return session


def require_cuda(device: Device) -> None:
    """Run one convolution. An old driver, a missing cuDNN or a GPU without kernels shows no sooner."""
    from onnx.parser import parse_model

    onnxruntime = import_onnxruntime()
    if CUDA not in onnxruntime.get_available_providers():
        raise DeviceUnavailableError(f"This build of ONNX Runtime has no CUDA support. Run: {_INSTALL}")
    model = parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        probe (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] z) { y = Neg(x) z = Conv(x, y) }""")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, ONLY_FATAL_LOGS
    try:
        session = open_on_gpu(model.SerializeToString(), settings, device, tf32=False)
        session.disable_fallback()
        session.run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})
    except DeviceUnavailableError:
        raise
    except Exception as error:
        raise _cannot_start(device, _cuda_failure(error) or first_line(error)) from error


def _cuda_failure(error: Exception) -> str | None:
    """Cut CUDA's own words out of a message, which wraps them in C++ signatures and the host's name."""
    match = re.search(r"(CUDA|CUDNN|CUBLAS)(_FE)? (failure|error) [^;\n]+", str(error))
    return match[0].rstrip(". ") if match else None


def _cannot_start(device: Device, cause: str) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"ONNX Runtime could not start CUDA on {device}: {cause}. Check that the GPU is free, and that it, "
        "the driver, CUDA and cuDNN suit this build of ONNX Runtime, or pass --device cpu."
    )


class Placement(NamedTuple):
    """What really runs on the GPU: remarks on the device's name and on the precision, and any warnings."""

    on_device: list[str]
    on_precision: list[str]
    warnings: list[str]


def placement(session: Any, file: OnnxFile, device: Device, *, tf32: bool) -> Placement:
    """Count the nodes that were left on the CPU, which ONNX Runtime does without a word."""
    if hasattr(session, "get_provider_graph_assignment_info"):
        parts = session.get_provider_graph_assignment_info()
        nodes = [(node.op_type, part.ep_name) for part in parts for node in part.get_nodes()]
        on_cpu = [operator for operator, provider in nodes if provider != CUDA]
        count = f"{len(on_cpu):,} of {counted(len(nodes), 'node')} on the CPU"
        found = Placement([count] if on_cpu else [], [], [])
    else:
        on_cpu = []
        unknown = "This ONNX Runtime is too old to tell which nodes it leaves on the CPU. Upgrade it."
        found = Placement([], [], [unknown])
    float_type = file.float_type or "float32"
    if heavy := [operator for operator in on_cpu if _WITH_WEIGHTS.search(operator)]:
        found.warnings.append(
            f"ONNX Runtime leaves {counted(len(heavy), 'node')} with weights on the CPU "
            f"({some_names(sorted(set(heavy)))}), so the timings are not the GPU's. It has no CUDA kernels "
            "for them. For INT8 on a GPU, run a model with Q/DQ nodes on --backend tensorrt."
        )
    elif file.quantised_type and not file.integer_type:
        found.on_precision.append(f"Q/DQ, computed in {float_type}")
        found.warnings.append(
            f"On a GPU, ONNX Runtime computes in {float_type} between Q/DQ nodes, so the timings are not "
            f"{file.quantised_type}'s. --backend tensorrt gives those."
        )
    if tf32 and float_type == "float32" and device.has_tf32() and not (heavy and file.narrow_type):
        found.on_precision.append("TF32 allowed")
    return found


def trace(
    session: Any, device: Device, batches: Sequence[Arrays], outputs: Sequence[str]
) -> Generator[Trace, None, None]:
    """Run batches in turn through IO binding, which lets the host wait for each stage and time it.

    The launch is not timed apart: that would leave the wait to synchronize_outputs, which some builds skip.
    """
    binding = session.io_binding()
    for inputs in cycle(batches):
        start = perf_counter()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)  # copies it to the device that reads it
        binding.synchronize_inputs()
        uploaded = perf_counter()
        for name in outputs:  # afresh, or the last batch's would fix their shapes
            binding.bind_output(name, "cuda", device.gpu)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        computed = perf_counter()
        binding.copy_outputs_to_cpu()
        end = perf_counter()
        seconds = uploaded - start, computed - uploaded, end - computed, end - start
        yield Trace(0, *(each * 1000 for each in seconds))
