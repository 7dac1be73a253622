"""The `function` backend: calls a Python caller's own function, which may drive any device."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from binfeed.core.errors import BinfeedError, library_fault
from binfeed.core.text import some_names, tensor_type
from binfeed.runtime.backends.detections import are_detections, other_keys, padded_detections
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.input_choice import keyword_inputs
from binfeed.runtime.backends.session import (
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    OutputChoice,
    OutputFault,
    Session,
    spec_of,
)
from binfeed.runtime.backends.timing import Speed, time_on_host
from binfeed.runtime.models.live import FunctionModel
from binfeed.runtime.models.model import Model
from binfeed.runtime.models.module_model import keywords_of, named_outputs


class FunctionSession(Session):
    """Calls a function, which may write to its input, and may return the same buffers each time.

    A single batch size counts as fixed, since a device's compiled model often takes no other.
    """

    def __init__(self, model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> None:
        assert isinstance(model, FunctionModel)
        assert model.input
        sizes = set(options.batch_sizes)
        fixed = sizes.pop() if len(sizes) == 1 else None
        self.input = replace(model.input, shape=(fixed, *model.input.shape[1:]))
        keywords = keywords_of(model.function)
        if keywords.is_open:  # as for a device's SDK, which knows the names
            keywords = keywords._replace(names=list(options.input_kinds))
        self.further_inputs = keyword_inputs(model.name, keywords, options)
        self.info = BackendInfo(
            BACKEND.name, model.device or "an unnamed device", "", "unknown precision", {}
        )
        self.model_name, self._function, self._options = model.name, model.function, options
        self._left_out: dict[str, OutputFault] = {}

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        self.input.check(batch)
        outputs = self._call(_copied(inputs))
        if self.output_choice is None:  # only a call shows what it returns
            specs = {name: spec_of(name, each) for name, each in outputs.items()} | self._left_out
            self.output_choice = OutputChoice(self.model_name, self.input, specs, self._options)
        if missing := [name for name in self.output_choice.names if name not in outputs]:
            raise BinfeedError(
                f"{self.model_name} returned {some_names(missing)} for one batch and not for another. "
                "Have it return the same arrays each time, each with a row for each sample."
            )
        return self.output_choice.pick(outputs, len(batch))

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """Copy the inputs once, and not within the time."""
        return time_on_host(
            self._call, list(map(_copied, batches)), len(batches[0][self.input.name]), budget_s
        )

    def _call(self, inputs: Arrays) -> Arrays:
        """Give the outputs as copies on the host, which also waits for a library that works ahead."""
        batch = inputs[self.input.name]
        try:
            returned = self._function(batch, **{each.name: inputs[each.name] for each in self.further_inputs})
            if self._options.any_length and are_detections(returned):
                self._left_out, returned = other_keys(returned), padded_detections(returned, np)
            outputs = {name: np.asarray(each).copy() for name, each in named_outputs(returned).items()}
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:  # the code is the user's own
            raise BinfeedError(
                f"{self.model_name} failed on {tensor_type(batch.dtype, batch.shape)}: "
                f"{library_fault(error)}. Check that it takes such a batch, and returns NumPy arrays."
            ) from error
        if not outputs:
            raise BinfeedError(
                f"{self.model_name} returned no array, but a {type(returned).__name__}. Have it return an "
                "array with a row for each sample, or a tuple or dict of them."
            )
        return outputs


def _copied(inputs: Arrays) -> Arrays:
    return {name: np.array(each, order="C") for name, each in inputs.items()}


BACKEND = Backend(
    name="function",
    title="a Python function",
    forms=frozenset({"function"}),
    options=frozenset({"output_name", "inputs"}),
    precisions=(),
    probe=lambda device, options: None,
    open=FunctionSession,
    devices=lambda text: [Device()],
)
