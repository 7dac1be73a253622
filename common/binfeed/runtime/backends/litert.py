"""The `litert` backend, which runs TFLite files on the CPU."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.input_choice import split_inputs
from binfeed.runtime.backends.session import (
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
from binfeed.runtime.models.tflite import TfliteModel

_PACKAGE = "ai-edge-litert"


class LiteRtSession(Session):
    """Takes a quantised input as it is, and gives a quantised output as the values that it stands for."""

    def __init__(self, model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> None:
        from ai_edge_litert.interpreter import Interpreter

        assert isinstance(model, TfliteModel)
        content = model.files[0].read_bytes()
        self.model_name, self.model_bytes, self._model = model.name, len(content), model
        self.input, self.further_inputs = split_inputs(model.name, list(model.inputs.values()), options)
        if not self.input.shape or self.input.dtype.kind == "O":
            raise BinfeedError(f"{model.name} takes no batch of floats or integers. Convert it to take one.")
        try:
            self._interpreter = Interpreter(model_content=content, num_threads=options.thread_count)
        except (ValueError, RuntimeError) as error:
            raise self._load_failure(error) from error
        self._shapes: list[tuple[int, ...]] = []
        outputs = {each.name: _as_returned(each) for each in model.outputs.values()}
        self.output_choice: OutputChoice = OutputChoice(model.name, self.input, outputs, options)
        hardware, versions = device.hardware_name(options.threads), {_PACKAGE: version(_PACKAGE)}
        self.info = BackendInfo(BACKEND.name, str(device), hardware, model.precision, versions)

    def run(self, inputs: Arrays) -> Arrays:
        batch, interpreter = inputs[self.input.name], self._interpreter
        self.input.check(batch)
        tensors = {index: inputs[spec.name] for index, spec in self._model.inputs.items()}
        if (shapes := [each.shape for each in tensors.values()]) != self._shapes:
            try:
                for index, tensor in tensors.items():
                    interpreter.resize_tensor_input(index, tensor.shape)
                interpreter.allocate_tensors()
            except (ValueError, RuntimeError) as error:
                raise self._load_failure(error) from error
            self._shapes = shapes
        outputs = {}
        try:
            for index, tensor in tensors.items():
                interpreter.set_tensor(index, tensor)
            interpreter.invoke()
            for index, spec in self._model.outputs.items():
                if spec.name in self.output_choice.names:
                    output = interpreter.get_tensor(index)
                    outputs[spec.name] = spec.quantisation.to_real(output) if spec.quantisation else output
        except (ValueError, RuntimeError) as error:
            raise self.failure(batch, error) from error
        return self.output_choice.pick(outputs, len(batch))

    def _load_failure(self, error: Exception) -> BinfeedError:
        return BinfeedError(
            f"LiteRT cannot prepare {self.model_name}: {first_line(error)}. Try --batch-size 1. A file with "
            "Flex or Edge TPU operators needs its own runtime, which --run can call."
        )


def _as_returned(output: TensorSpec) -> TensorSpec | OutputFault:
    if output.dtype.kind == "O":
        return UNREADABLE
    return replace(output, dtype=np.dtype(np.float32), quantisation=None) if output.quantisation else output


def _devices(text: str | None) -> list[Device]:
    if text is not None and text.strip().lower() != "cpu":
        raise UsageError(f"The litert backend has no device {text!r}. Use cpu, or reach another with --run.")
    return [Device()]


BACKEND = Backend(
    name="litert",
    title="LiteRT",
    forms=frozenset({"tflite"}),
    options=frozenset({"output_name", "inputs", "threads"}),
    precisions=(),
    probe=lambda device, options: None,
    open=LiteRtSession,
    devices=_devices,
    extra="litert",
)
