"""What one batch in flight has to itself: buffers, an execution context, and the graph captured from it."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.base import BackendOptions, TensorSpec, has_rows_for, not_a_row_each
from binfeed.backends.trt.cuda import Cuda, Stream
from binfeed.backends.trt.engine import Context, Engine
from binfeed.backends.trt.profiles import Profile, Shape
from binfeed.errors import BinfeedError


class Lane:
    """A graph holds its context's shapes and addresses, so lanes cannot share a context.

    `sizes` are the bytes for each tensor. `stack` takes over the buffers.
    """

    def __init__(
        self,
        cuda: Cuda,
        engine: Engine,
        context: Context,
        sizes: Mapping[str, int],
        options: BackendOptions,
        stack: ExitStack,
    ) -> None:
        self._cuda, self._engine, self._context, self._sizes = cuda, engine, context, sizes
        self._options = options
        self._addresses = {
            name: stack.enter_context(cuda.device_memory(size)) for name, size in sizes.items()
        }
        self._pinned_input = stack.enter_context(cuda.pinned_memory(sizes[engine.input.name]))
        self._pinned_output = stack.enter_context(cuda.pinned_memory(sizes[engine.output.name]))
        self._graph_stack = ExitStack()
        self._launch_graph: Callable[[], None] | None = None
        self._placed: tuple[Profile, Shape] | None = None
        self._output_shape: Shape = ()
        self._input_bytes = self._output_bytes = self._real_rows = 0
        self.rows = 0

    @property
    def has_graph(self) -> bool:
        return self._launch_graph is not None

    def fill(self, batch: NDArray[Any]) -> None:
        """Put a batch in pinned memory, padded with zeros to a size that the engine takes. Only when idle."""
        spec, profiles = self._engine.input, self._engine.profiles
        self._require_samples(batch)
        profile = profiles.nearest(batch.shape)
        shape = (profile.nearest_rows(len(batch)), *batch.shape[1:])
        if shape[0] < len(batch):
            raise profiles.refusal(batch.shape)
        if (profile, shape) != self._placed:
            self._place(profile, shape)
        staged = self._pinned_input[: self._input_bytes].view(spec.dtype).reshape(shape)
        staged[: len(batch)] = batch
        staged[len(batch) :] = 0
        self._real_rows = len(batch)

    def upload(self, stream: Stream) -> None:
        address = self._addresses[self._engine.input.name]
        self._cuda.copy_to_device(address, self._pinned_input[: self._input_bytes], stream)

    def launch(self) -> None:
        (self._launch_graph or self._context.enqueue)()

    def download(self, stream: Stream) -> None:
        address = self._addresses[self._engine.output.name]
        self._cuda.copy_to_host(self._pinned_output[: self._output_bytes], address, stream)

    def result(self) -> NDArray[Any]:
        """A copy of the real rows' output. Only once the download is done."""
        output = self._pinned_output[: self._output_bytes].view(self._engine.output.dtype)
        rows_each = self._output_shape[0] // self.rows
        return np.array(output.reshape(self._output_shape)[: self._real_rows * rows_each])

    def capture(self, stream: Stream) -> None:
        """Only after a plain launch at this shape, which lets TensorRT do the work that it had put off."""
        self._launch_graph = self._graph_stack.enter_context(self._cuda.graph(stream, self._context.enqueue))

    def drop_graph(self) -> None:
        self._launch_graph = None
        self._graph_stack.close()

    def _require_samples(self, batch: NDArray[Any]) -> None:
        spec = self._engine.input
        TensorSpec(spec.name, spec.dtype, (None, *spec.shape[1:])).check(batch)

    def _place(self, profile: Profile, shape: Shape) -> None:
        engine, context = self._engine, self._context
        self._placed = None
        self.drop_graph()
        context.set_shape(profile, shape)
        context.bind(self._addresses)
        self.rows, self._output_shape = shape[0], context.output_shape()
        if -1 in self._output_shape:
            raise BinfeedError(
                f"The shape of the output {engine.output.name} of {engine.path} depends on the data. "
                "Name an output with a row of scores for each sample, with --output-name."
            )
        if not has_rows_for(self._output_shape, shape[0], self._options):
            raise not_a_row_each(engine.output.dtype, self._output_shape, shape[0])
        self._input_bytes = math.prod(shape) * engine.input.dtype.itemsize
        self._output_bytes = math.prod(self._output_shape) * engine.output.dtype.itemsize
        needed = {name: context.most_output_bytes(name) for name in engine.output_names}
        needed[engine.input.name] = self._input_bytes
        if any(size > self._sizes[name] for name, size in needed.items()):
            raise BinfeedError(
                f"A batch of {shape[0]:,} does not fit the buffers made for {engine.path}. "
                "Give that batch size when the engine is opened."
            )
        self._placed = profile, shape
