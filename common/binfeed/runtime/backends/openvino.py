"""The `openvino` backend, on OpenVINO's CPU, GPU and NPU devices."""

import os
import re
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError, cpu_name
from binfeed.runtime.backends.emulated_fp16 import with_real_float16
from binfeed.runtime.backends.input_choice import split_inputs
from binfeed.runtime.backends.saturation import SATURATING, Sums, can_saturate, needs_8_bits, plan_sums
from binfeed.runtime.backends.session import (
    DATA_DEPENDENT,
    UNREADABLE,
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    OutputChoice,
    OutputFault,
    Session,
)
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.model_file import total_bytes
from binfeed.runtime.models.onnx import OnnxFile
from binfeed.runtime.models.openvino_ir import IrModel

_PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_THREADS = "INFERENCE_NUM_THREADS"
_HINTS = {"fp32": "f32", "fp16": "f16"}
_TYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "int8"}
_WEIGHTED = re.compile("convolution|fullyconnected|gemm|matmul", re.IGNORECASE)
_SHAPES_KEPT = 3  # a batch size, its short last batch, and the one before


@dataclass(frozen=True)
class OpenVinoDevice(Device):
    """One of OpenVINO's devices, by its own `name`, such as GPU.1."""

    name: str = "CPU"

    def __str__(self) -> str:
        return self.name.lower().replace(".", ":")

    def hardware_name(self, threads: int | None = None) -> str:
        if self.name == "CPU":
            return super().hardware_name(threads)
        try:
            return str(_core().get_property(self.name, "FULL_DEVICE_NAME"))
        except RuntimeError as error:
            seen = ", ".join(str(OpenVinoDevice(name=name)) for name in _core().available_devices)
            raise DeviceUnavailableError(
                f"OpenVINO has no device {self} here, only {seen}. Install its driver, or pass --device cpu."
            ) from error


class OpenVinoSession(Session):
    """Compiles the model for each shape of batch, since an NPU takes no other and the rest are faster so."""

    def __init__(self, model: Model, device: OpenVinoDevice, options: BackendOptions) -> None:
        self.model_name, self._device = model.name, device
        source = model if isinstance(model, IrModel) else model.onnx_file()
        file = source if isinstance(source, OnnxFile) else None
        if file and options.precision == "fp32":
            file.require_float32("run")
        try:
            self._model = _core().read_model(str(source.files[0]))
        except RuntimeError as error:
            raise self._load_failure(error) from error
        self.model_bytes = total_bytes(source.files)
        self._input_names = _names(self._model.inputs)
        self._describe_inputs(options)
        self._output_names = _names(self._model.outputs)
        specs = list(map(_spec, self._output_names, self._model.outputs))

        precision = options.precision or ("fp16" if file and file.float_type == "float16" else "fp32")
        self._config: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY"}
        if _computes_in(device, precision):  # or a CPU would choose bfloat16, and a GPU float16
            self._config[_PRECISION_HINT] = _HINTS[precision]
        is_quantised = any(step.get_type_name() == "FakeQuantize" for step in self._model.get_ops())
        narrow_type = file.narrow_type if file else ("int8" if is_quantised else None)
        sums = Sums()
        if device.name == "CPU":
            self._config[_THREADS] = options.thread_count
        if device.name == "CPU" and narrow_type:
            sums = self._sums_of_ir(source) if isinstance(source, IrModel) else plan_sums(source)
        if sums.widen:
            self._config["LP_TRANSFORMS_MODE"] = False  # values are rounded to 8 bits, and summed as floats
        if sums.note:
            self.note(sums.note)

        self._request = lru_cache(_SHAPES_KEPT)(self._compile)
        planned = options.sample_shape if self.input.takes_samples(options.sample_shape or ()) else None
        rows = self.input.shape[0] or next(iter(options.batch_sizes), 1)
        compiled = self._request((rows, *(planned or self.input.shape[1:]))).get_compiled_model()
        outputs: dict[str, TensorSpec | OutputFault] = {}
        has_fixed_output = any(port.get_partial_shape().is_static for port in compiled.outputs)
        needs_fixed = has_fixed_output and options.output_name is None and not options.any_length
        for name, spec, port in zip(self._output_names, specs, compiled.outputs, strict=True):
            varies = needs_fixed and port.get_partial_shape().is_dynamic
            outputs[name] = DATA_DEPENDENT if varies else spec or UNREADABLE
        self.output_choice: OutputChoice = OutputChoice(model.name, self.input, outputs, options)
        computed = "int8" if sums.widen else _computed_precision(compiled, device)
        if narrow_type and "int" not in computed:  # its values are rounded all the same
            computed = f"{narrow_type} (computed in {computed})"
        versions = {"openvino": _import_openvino().__version__.partition("-")[0]}
        # OpenVINO may take fewer threads than it is offered, such as one for each physical core.
        hardware = (
            cpu_name(compiled.get_property(_THREADS)) if device.name == "CPU" else device.hardware_name()
        )
        self.info = BackendInfo(
            BACKEND.name, str(device), hardware, computed + sums.remark, versions, emulated=sums.widen
        )

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        self.input.check(batch)
        try:
            results = self._request(batch.shape).infer(
                [inputs[name] for name in self._input_names], share_inputs=True
            )
        except RuntimeError as error:
            raise self.failure(batch, _cause(error)) from error
        return self.output_choice.pick(
            dict(zip(self._output_names, results.to_tuple(), strict=True)), len(batch)
        )

    def close(self) -> None:
        del self._request, self._model

    def _compile(self, shape: tuple[Any, ...]) -> Any:
        shapes = {self.input.name: [-1 if side is None else side for side in shape]}
        if None not in shape:
            shapes |= {each.name: list(each.shape(shape)) for each in self.further_inputs}
        try:
            self._model.reshape({self._input_names.index(name): sides for name, sides in shapes.items()})
            return _core().compile_model(self._model, self._device.name, self._config).create_infer_request()
        except RuntimeError as error:
            raise self._load_failure(error) from error

    def _describe_inputs(self, options: BackendOptions) -> None:
        ports = dict(zip(self._input_names, self._model.inputs, strict=True))
        specs = [_spec(name, port) or TensorSpec(name, np.dtype(object), ()) for name, port in ports.items()]
        self.input, self.further_inputs = split_inputs(self.model_name, specs, options)
        if not self.input.shape:
            port = ports[self.input.name]
            raise BinfeedError(
                f"The input of {self.model_name} is {port.get_element_type().get_type_name()}"
                f"{port.get_partial_shape()}. "
                "Export it to take a batch of floats or integers, with the batch as the first dimension."
            )

    def _sums_of_ir(self, model: IrModel) -> Sums:
        if not can_saturate(model.metadata):
            return Sums()
        constants = (step for step in self._model.get_ops() if step.get_type_name() == "Constant")
        signed = [step.data for step in constants if step.get_element_type().get_type_name() == "i8"]
        # Without any, the graph quantises float weights itself.
        is_safe = any(each.ndim > 1 for each in signed) and not any(map(needs_8_bits, signed))
        return Sums() if is_safe else SATURATING

    def _load_failure(self, error: RuntimeError) -> BinfeedError:
        return BinfeedError(
            f"OpenVINO cannot load {self.model_name} on {self._device}: {first_line(_cause(error))}. "
            "Export the model again, or upgrade OpenVINO."
        )


def _computed_precision(compiled: Any, device: OpenVinoDevice) -> str:
    """Name the types that the weighted layers were compiled in, with their numbers if they differ."""
    types: Counter[str] = Counter()
    with suppress(RuntimeError):  # an NPU does not show its layers
        for step in compiled.get_runtime_model().get_ops():
            facts = step.get_rt_info()
            if _WEIGHTED.search(facts["layerType"].astype(str)):
                name = facts["runtimePrecision"].astype(str).lower()
                if device.name == "CPU":  # there that is the weights' type, if they are kept compressed
                    name = step.get_input_element_type(0).get_type_name()
                types[_TYPE_NAMES.get(name, name)] += 1
    if len(types) > 1:
        return " and ".join(
            f"{name} ({count} of {types.total()} layers)" for name, count in types.most_common()
        )
    name = next(iter(types), None) or compiled.get_property(_PRECISION_HINT).get_type_name()
    return _TYPE_NAMES.get(name, name)


def _cause(error: RuntimeError) -> RuntimeError:
    """Leave out the lines that only say where in OpenVINO's source the error passed."""
    lines = (line.strip(" -") for line in str(error).splitlines() if not re.search(r"\.[ch]pp:\d+:$", line))
    return RuntimeError(" ".join(filter(None, lines)))


def _names(ports: list[Any]) -> list[str]:
    return [port.get_any_name() if port.get_names() else str(index) for index, port in enumerate(ports)]


def _spec(name: str, port: Any) -> TensorSpec | None:
    """Describe an input or output, unless NumPy lacks its type."""
    kind, shape = port.get_element_type(), port.get_partial_shape()
    if not re.fullmatch("[fiu](8|16|32|64)|boolean", kind.get_type_name()):
        return None
    sides = () if shape.rank.is_dynamic else (side.get_length() if side.is_static else None for side in shape)
    return TensorSpec(name, np.dtype(kind.to_dtype()), tuple(sides))


def _import_openvino() -> Any:
    require_extra("openvino", "The openvino backend")
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # or the import itself sends an event
    import openvino

    return openvino


@cache
def _core() -> Any:
    return _import_openvino().Core()


def _computes_in(device: OpenVinoDevice, precision: str) -> bool:
    return precision.upper() in _core().get_property(device.name, "OPTIMIZATION_CAPABILITIES")


def _devices(text: str | None) -> list[Device]:
    match = re.fullmatch(r"CPU|[GN]PU(\.[0-9]{1,4})?", (text or "cpu").strip().upper().replace(":", "."))
    if match is None:
        raise UsageError(f"The openvino backend has no device {text!r}. Use cpu, gpu, gpu:N or npu.")
    return [OpenVinoDevice(name=match[0])]


def _probe(device: Device, options: BackendOptions) -> None:
    assert isinstance(device, OpenVinoDevice)
    name = device.hardware_name()
    if options.precision in _HINTS and not _computes_in(device, options.precision):
        raise DeviceUnavailableError(
            f"OpenVINO cannot compute in {options.precision} on {device} ({name}). "
            "Leave --precision out, or pass --backend onnxruntime."
        )


def _open(model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> Session:
    assert isinstance(device, OpenVinoDevice)
    session = stack.enter_context(closing(OpenVinoSession(model, device, options)))
    emulates = model.has_onnx and not _computes_in(device, "fp16")
    return with_real_float16(session, model.onnx_file()) if emulates else session


BACKEND = Backend(
    name="openvino",
    title="OpenVINO",
    forms=frozenset({"onnx", "ir"}),
    options=frozenset({"output_name", "inputs", "threads"}),
    precisions=("fp32", "fp16"),
    probe=_probe,
    open=_open,
    devices=_devices,
    only_by_name=True,
)
