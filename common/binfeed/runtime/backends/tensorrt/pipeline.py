"""Two batches in flight on three streams: one is copied while the other is computed."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import product
from time import perf_counter
from typing import NamedTuple

import numpy as np

from binfeed.core.errors import BinfeedError
from binfeed.core.text import byte_size
from binfeed.runtime.backends.session import Arrays, BackendOptions
from binfeed.runtime.backends.tensorrt.cuda import Bytes, Cuda, CudaError, Event, Stream, releasing
from binfeed.runtime.backends.tensorrt.engine import Context, Engine
from binfeed.runtime.backends.tensorrt.profiles import Profile, Shape
from binfeed.runtime.backends.timing import Trace
from binfeed.runtime.models.model import TensorSpec

DEPTH = 2


class Slot:
    """What one batch in flight has to itself: buffers, an execution context a profile, and a CUDA graph.

    A graph holds its context's shapes and addresses, so slots cannot share a context.
    `sizes` are the most bytes for each tensor. `stack` takes over the buffers. `varying` names the outputs
    whose shapes only a launch tells.
    """

    def __init__(
        self,
        cuda: Cuda,
        engine: Engine,
        contexts: Mapping[Profile, Context],
        sizes: Mapping[str, int],
        stack: ExitStack,
    ) -> None:
        self._cuda, self._engine, self._contexts, self._sizes = cuda, engine, contexts, sizes
        self._context = next(iter(contexts.values()))
        self._addresses = {
            name: stack.enter_context(cuda.device_memory(size)) for name, size in sizes.items()
        }
        copied = [engine.input.name, *(each.name for each in engine.further_inputs), *engine.outputs.names]
        self._pinned = {name: stack.enter_context(cuda.pinned_memory(sizes[name])) for name in copied}
        self._allocator = engine.new_allocator(self._addresses, sizes) if engine.any_length else None
        self.varying: list[str] = []
        self._graph_stack = ExitStack()
        self._launch_graph: Callable[[], None] | None = None
        self._placed: tuple[Profile, Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._input_shapes: dict[TensorSpec, Shape] = {}
        self.rows = self._real_rows = 0

    @property
    def has_graph(self) -> bool:
        return self._launch_graph is not None

    def fill(self, inputs: Arrays) -> None:
        """Put a batch in pinned memory, padded with zeros to a size that the engine takes. Only when idle."""
        spec, profiles = self._engine.input, self._engine.profiles
        batch = inputs[spec.name]
        TensorSpec(spec.name, spec.dtype, (None, *spec.shape[1:])).check(batch)
        profile = profiles.nearest(batch.shape)
        shape = (profile.nearest_rows(len(batch)), *batch.shape[1:])
        if shape[0] < len(batch):
            raise profiles.refusal(batch.shape)
        if (profile, shape) != self._placed:
            self._place(profile, shape)
        for each, padded in self._input_shapes.items():
            staged, given = self._bytes(each, padded).view(each.dtype), inputs[each.name]
            staged[: given.size].reshape(given.shape)[...] = given
            staged[given.size :] = 0
        self._real_rows = len(batch)

    def upload(self, stream: Stream) -> None:
        for spec, shape in self._input_shapes.items():
            self._cuda.copy_to_device(self._addresses[spec.name], self._bytes(spec, shape), stream)

    def launch(self) -> None:
        (self._launch_graph or self._context.enqueue)()
        for name in self.varying:
            assert self._allocator is not None
            self._output_shapes[name] = self._allocator.shapes.pop(name, (-1,))
            if -1 in self._output_shapes[name]:
                raise self._engine.failure(f"tell the shape of {name}")

    def download(self, stream: Stream) -> None:
        for name in self._output_shapes:
            if len(pinned := self._output_bytes(name)):
                self._cuda.copy_to_host(pinned, self._addresses[name], stream)

    def result(self) -> Arrays:
        """Copy the real rows' outputs, once the download is done."""
        choice = self._engine.outputs
        outputs = {
            name: self._output_bytes(name).view(choice.specs[name].dtype).reshape(shape)
            for name, shape in self._output_shapes.items()
        }
        if self._engine.any_length:
            outputs = choice.pick(outputs, self.rows)
        return {
            name: np.array(each[: self._real_rows * (len(each) // self.rows)])
            for name, each in outputs.items()
        }

    def capture(self, stream: Stream) -> None:
        """Capture a CUDA graph, after a plain launch at this shape has let TensorRT finish its set-up."""
        self._launch_graph = self._graph_stack.enter_context(self._cuda.graph(stream, self._context.enqueue))

    def drop_graph(self) -> None:
        self._launch_graph = None
        self._graph_stack.close()

    def _output_bytes(self, name: str) -> Bytes:
        return self._bytes(self._engine.outputs.specs[name], self._output_shapes[name])

    def _bytes(self, spec: TensorSpec, shape: Shape) -> Bytes:
        return self._pinned[spec.name][: math.prod(shape) * spec.dtype.itemsize]

    def _place(self, profile: Profile, shape: Shape) -> None:
        engine, context = self._engine, self._contexts[profile]
        self._placed = None
        self.drop_graph()
        self._context = context
        context.set_shape(shape)
        context.bind(self._addresses)
        shapes = {name: context.output_shape(name) for name in engine.outputs.names}
        if engine.any_length:
            self.varying = [name for name in shapes if -1 in shapes[name]]
        else:
            engine.outputs.check_shapes(shapes, shape[0])
        for name in self.varying:
            context.use_allocator(name, self._allocator)
        self.rows, self._output_shapes = shape[0], {name: shapes[name] for name in engine.outputs.names}
        self._input_shapes = engine.input_shapes(shape)
        if any(size > self._sizes[name] for name, size in _needed_bytes(engine, context, shape).items()):
            raise BinfeedError(
                f"A batch of {shape[0]:,} does not fit the buffers made for {engine.path}. "
                "Give that batch size when the engine is opened."
            )
        self._placed = profile, shape


class _Events(NamedTuple):
    h2d_start: Event
    h2d_end: Event
    compute_start: Event
    compute_end: Event
    d2h_start: Event
    d2h_end: Event


class PendingBatch(NamedTuple):
    slot: Slot
    events: _Events
    since: Event
    enqueue_ms: float


class Pipeline:
    """The streams, events and slots of one engine. `stack` releases them after the streams have drained."""

    def __init__(
        self,
        cuda: Cuda,
        engine: Engine,
        options: BackendOptions,
        warn: Callable[[str], None],
        stack: ExitStack,
    ) -> None:
        self._cuda, self._engine, self._warn = cuda, engine, warn
        self._use_graphs = options.cuda_graph and cuda.has_graphs
        # An odd size, such as a short last batch, would not repay a capture.
        self._graph_rows = {p.nearest_rows(size) for p in engine.profiles.all for size in options.batch_sizes}
        self._streams = [stack.enter_context(cuda.stream()) for _ in range(3)]
        self._h2d, self._compute, self._d2h = self._streams
        # One more than the slots, so that a batch's end is still marked when the next one is timed from it.
        self._events = deque(
            _Events(*(stack.enter_context(cuda.event()) for _ in _Events._fields)) for _ in range(DEPTH + 1)
        )
        self._pending: deque[PendingBatch] = deque()
        self._last_end: Event | None = None
        self._busy = True
        self.slots: list[Slot] = []
        self.used_graph = False
        memory = stack.enter_context(ExitStack())  # outlasts the contexts that point into it
        users = stack.enter_context(ExitStack())
        stack.enter_context(releasing(self.synchronize))
        self._make_slots(options.batch_sizes, memory, users)

    @property
    def in_flight(self) -> int:
        return len(self._pending)

    def begin(self) -> None:
        """Claim the pipeline before using a slot. Call `synchronize` afterwards."""
        if self._busy:
            raise RuntimeError("The backend is still busy with other batches.")
        self._busy = True

    def submit(self, slot: Slot) -> None:
        """Queue the copies and the launch of a filled slot that is not in flight."""
        cuda, events = self._cuda, self._events[0]
        self._events.rotate()
        cuda.record(events.h2d_start, self._h2d)
        slot.upload(self._h2d)
        cuda.record(events.h2d_end, self._h2d)

        cuda.stream_wait(self._compute, events.h2d_end)
        cuda.record(events.compute_start, self._compute)
        start = perf_counter()
        slot.launch()
        enqueue_ms = (perf_counter() - start) * 1000
        cuda.record(events.compute_end, self._compute)

        cuda.stream_wait(self._d2h, events.compute_end)
        cuda.record(events.d2h_start, self._d2h)
        slot.download(self._d2h)
        cuda.record(events.d2h_end, self._d2h)

        since = events.h2d_start if self._last_end is None else self._last_end
        self._pending.append(PendingBatch(slot, events, since, enqueue_ms))
        self._last_end, self.used_graph = events.d2h_end, slot.has_graph
        if (
            self._use_graphs
            and not slot.has_graph
            and not slot.varying  # TensorRT waits for the GPU within such a launch, which no graph can
            and (slot.rows in self._graph_rows or not self._graph_rows)
        ):
            self._capture(slot)

    def wait_oldest(self) -> PendingBatch:
        """Wait for the oldest batch. Its slot is then idle, and holds its output."""
        pending = self._pending.popleft()
        self._cuda.host_wait(pending.events.d2h_end)
        return pending

    def trace(self, pending: PendingBatch) -> Trace:
        """Read the times of the batch that was just waited for, before another is submitted."""
        elapsed, events = self._cuda.elapsed_ms, pending.events
        return Trace(
            enqueue=pending.enqueue_ms,
            h2d=elapsed(events.h2d_start, events.h2d_end),
            compute=elapsed(events.compute_start, events.compute_end),
            d2h=elapsed(events.d2h_start, events.d2h_end),
            interval=elapsed(pending.since, events.d2h_end),
        )

    def synchronize(self) -> None:
        """Wait for all work, that of a half-submitted batch too, and forget it."""
        if self._busy:
            self._pending.clear()
            self._last_end = None
            for stream in self._streams:
                self._cuda.drain(stream)
            self._busy = False

    def _capture(self, slot: Slot) -> None:
        self._cuda.drain(self._compute)
        try:
            slot.capture(self._compute)
        except BinfeedError:
            self._cuda.drain(self._compute)  # fails if the trouble is more than the capture
            self._use_graphs = False
            self._warn(
                "The engine cannot be captured as a CUDA graph, as happens with loops, shapes that "
                "depend on data, and some plugins. It runs without one, so launches take longer."
            )

    def _make_slots(self, batch_sizes: Sequence[int], memory: ExitStack, users: ExitStack) -> None:
        cuda, engine = self._cuda, self._engine
        slots_contexts: list[dict[Profile, Context]] = [{} for _ in range(DEPTH)]
        for contexts, profile in product(slots_contexts, engine.profiles.all):
            contexts[profile] = users.enter_context(closing(Context(engine, cuda.handle(self._compute))))
            contexts[profile].select(profile)
        sizes = _buffer_sizes(engine, slots_contexts[0], batch_sizes)
        try:
            # All contexts run on one stream, and so never need their working memory at once.
            scratch = memory.enter_context(cuda.device_memory(max(engine.scratch_bytes, 1)))
            for contexts in slots_contexts:
                for context in contexts.values():
                    context.use_scratch(scratch, engine.scratch_bytes)
                self.slots.append(Slot(cuda, engine, contexts, sizes, memory))
                users.enter_context(releasing(self.slots[-1].drop_graph))
        except CudaError as error:
            if not error.out_of_memory:
                raise
            raise BinfeedError(
                f"Out of memory on {cuda.name}: beyond its weights, {engine.path} needs "
                f"{byte_size(engine.scratch_bytes + DEPTH * sum(sizes.values()))} there, and its input and "
                "outputs as pinned host memory too. Free the GPU (nvidia-smi shows what holds it), or use an "
                "engine for smaller batches."
            ) from error
        self.synchronize()


def _buffer_sizes(
    engine: Engine, contexts: Mapping[Profile, Context], batch_sizes: Sequence[int]
) -> dict[str, int]:
    """Count each tensor's bytes at the largest batch to come, or at the engine's largest if none is named."""
    sizes: dict[str, int] = {}
    for profile, context in contexts.items():
        shape = (profile.nearest_rows(max(batch_sizes, default=profile.most[0])), *profile.most[1:])
        context.set_shape(shape)
        needed = _needed_bytes(engine, context, shape)
        sizes = {name: max(size, sizes.get(name, 1)) for name, size in needed.items()}
    return sizes


def _needed_bytes(engine: Engine, context: Context, shape: Shape) -> dict[str, int]:
    """Count each tensor's bytes for a batch of `shape`, which the context has been given."""
    inputs = {
        spec.name: math.prod(each) * spec.dtype.itemsize for spec, each in engine.input_shapes(shape).items()
    }
    return inputs | {name: context.most_output_bytes(name) for name in engine.output_names}
