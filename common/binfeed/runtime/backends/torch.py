"""The `torch` backend: a PyTorch model in eager mode, tuned as one would for a baseline."""

import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, first_line, library_fault
from binfeed.core.execution.resources import gc_paused
from binfeed.core.quiet import library_logs_hidden
from binfeed.runtime.backends import PRECISIONS
from binfeed.runtime.backends.detections import are_detections, other_keys, padded_detections
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.gpu_state import driver_version
from binfeed.runtime.backends.input_choice import keyword_inputs
from binfeed.runtime.backends.session import (
    UNREADABLE,
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    OutputChoice,
    OutputFault,
    Session,
    spec_of,
)
from binfeed.runtime.backends.timing import Speed, Trace, time_on_gpu
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.models.module_model import named_outputs
from binfeed.runtime.models.saved_program import SavedProgram
from binfeed.runtime.models.torch_model import TorchModel

_FAULTS = (RuntimeError, ImportError, AssertionError, ValueError)  # OpenMMLab raises all four


class _InFlight(NamedTuple):
    """A batch's events, a pair for each of H2D, compute and D2H.

    `tensors` are kept until the last, or the allocator would reuse them while another stream reads them.
    """

    events: list[Any]
    enqueue_ms: float
    tensors: object


class TorchSession(Session):
    """Runs a torch module. `stack` frees it, and puts torch's global settings back."""

    @gc_paused()  # importing torch and a model's library makes very many objects
    def __init__(self, model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> None:
        import torch

        from binfeed.runtime.models.torch_module import OnPixels, build_module, module_keywords

        assert isinstance(model, TorchModel)
        float_type = PRECISIONS[options.precision or "fp32"]
        uses_tf32 = float_type == "float32" and options.tf32 and device.has_tf32()
        emulated = float_type != "float32" and not device.has_arithmetic(float_type)
        precision = float_type + (" (TF32 allowed)" if uses_tf32 else " (emulated)" if emulated else "")
        versions = {"torch": str(torch.__version__), model.library: version(model.library)}
        if device.gpu is not None:
            versions |= {"cuda": str(torch.version.cuda), **driver_version()}
        if emulated:
            self.warn(f"{device} has no {float_type} arithmetic, so its speed is that of an emulation.")
        self.info = BackendInfo(
            BACKEND.name, str(device), device.hardware_name(options.threads), precision, versions, emulated
        )
        self.model_name, self.input = model.name, model.input
        self._torch, self._device, self._options = torch, device, options
        self._dtype = getattr(torch, float_type)

        is_program = isinstance(model, SavedProgram)
        if isinstance(model, SavedProgram):
            model = replace(model, device=str(device))
        module = build_module(model)
        self.further_inputs = keyword_inputs(model.name, module_keywords(module), options)
        if any(hasattr(each, "_packed_params") for each in module.modules()):  # torch.ao's quantised layers
            self.info = replace(self.info, precision=f"int8 and {precision}")
        network = module.model if isinstance(module, OnPixels) else module  # pixels are normalised in float32
        # Channels-last is what tensor cores and a CPU's oneDNN read. Unknown code may rely on strides.
        self._needs_tensor_cores = uses_tf32 or float_type != "float32"
        is_known_on_cpu = device.gpu is None and not model.has_own_code
        self._channels_last = (self._needs_tensor_cores or is_known_on_cpu) and len(model.sample_shape) == 3
        try:
            self._module = module.to(str(device))
            if is_program and str(device) != "cpu":
                self._require_moved(network)
            if float_type != "float32":
                network.to(self._dtype)
            if is_program and float_type != "float32":
                self._require_cast(network)
            self._lay_out_weights()
        except RuntimeError as error:
            raise BinfeedError(
                f"Cannot put {model.name} on {device}: {first_line(error)}. Free it, or pass --device cpu."
            ) from error
        stack.callback(torch.cuda.empty_cache)
        stack.callback(delattr, self, "_module")
        weights = (*self._module.parameters(), *self._module.buffers())
        self.model_bytes = sum(tensor.nbytes for tensor in weights) or None  # a frozen program shows none
        stack.enter_context(network.register_forward_pre_hook(self._cast_input))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.thread_count)
        # Batches may be mapped read-only, and no model writes to its input.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        self.input.check(batch)
        try:
            with self._torch.inference_mode(), self._own_settings():
                on_device = {name: self._tensor(each).to(str(self._device)) for name, each in inputs.items()}
                tensors = self._forward(on_device)
                # The copy waits for the GPU. On the CPU it parts an output from the input and the weights.
                outputs = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
        except _FAULTS as error:
            raise self.failure(batch, error) from error
        except (BinfeedError, MemoryError):
            raise
        except (Exception, SystemExit) as error:  # the code may be the user's own
            raise BinfeedError(
                f"{self.model_name} fails in its own code: {library_fault(error)}. "
                "Check that it runs with one batch as its only argument."
            ) from error
        assert self.output_choice is not None
        return self.output_choice.pick(outputs, len(batch))

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """On a GPU, time two batches in flight from pinned memory by device events, as for TensorRT."""
        if self._device.gpu is None:
            return super().measure_speed(batches, budget_s)
        first = batches[0][self.input.name]
        try:
            with self._own_settings():
                pinned = [
                    {name: self._tensor(inputs[name]).pin_memory() for name in inputs} for inputs in batches
                ]
                return time_on_gpu(
                    partial(self._trace, pinned), len(first), budget_s, self._device, self.warn
                )
        except _FAULTS as error:
            raise self.failure(first, error) from error

    def _require_moved(self, program: Any) -> None:
        if cause := self._trial_fault(program, self._torch.float32):
            raise DeviceUnavailableError(
                f"{self.model_name} runs on the CPU and not on {self._device}, as when a trace has fixed its "
                f"device: {cause}. Save it with torch.export, or pass --device cpu."
            )

    def _require_cast(self, program: Any) -> None:
        is_frozen = not any(weight.is_floating_point() for weight in program.parameters())
        if cause := "it has no parameters to cast" if is_frozen else self._trial_fault(program, self._dtype):
            raise BinfeedError(
                f"{self.model_name} has float32 fixed in it, so it cannot run in {self._options.precision}: "
                f"{cause}. Leave --precision out, or give the module that it was saved from."
            )

    def _trial_fault(self, program: Any, dtype: Any) -> str | None:
        """Run a saved program, which has run in float32 on the CPU, and say why it fails now."""
        torch, rows = self._torch, self.input.shape[0] or 2
        try:
            with torch.inference_mode(), self._own_settings():
                program(torch.zeros(rows, *self.input.shape[1:], dtype=dtype).to(str(self._device)))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # TorchScript puts the cause after a traceback
            return first_line(Exception(str(error).rpartition("RuntimeError: ")[2]))
        return None

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        """Set PyTorch's global switches for a call alone, since two sessions may take turns."""
        backends, gpu = self._torch.backends, self._device.gpu
        with ExitStack() as stack:
            if gpu is not None:
                # Or leaving a stream would return to GPU 0, and take memory there.
                stack.enter_context(self._torch.cuda.device(gpu))
                stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
                backends.cudnn.benchmark = True
            for operator in backends.mkldnn.conv, backends.mkldnn.matmul, backends.mkldnn.rnn:
                if operator.fp32_precision not in ("none", "ieee"):  # or a CPU's float32 could be bfloat16
                    stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
                    operator.fp32_precision = "ieee"
            # PyTorch's own default keeps matrix products from TF32, unlike the other backends'.
            if gpu is not None or not self._options.tf32:
                precision = "tf32" if self._options.tf32 else "ieee"
                for library, operators in (
                    (backends.cudnn, [backends.cudnn.conv, backends.cudnn.rnn]),
                    (backends.cuda.matmul, [backends.cuda.matmul]),
                ):
                    stack.callback(
                        _set_precisions, library, {each: each.fp32_precision for each in operators}
                    )
                    _set_precisions(library, dict.fromkeys(operators, precision))
            yield

    def _tensor(self, batch: NDArray[Any]) -> Any:
        return self._torch.from_numpy(np.ascontiguousarray(batch))

    @property
    def _layout(self) -> Any:
        return self._torch.channels_last if self._channels_last else self._torch.contiguous_format

    def _lay_out_weights(self) -> None:
        for weight in self._module.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=self._layout)

    def _cast_input(self, _network: Any, inputs: tuple[Any]) -> Any:
        batch = inputs[0]
        return batch.to(self._dtype if batch.is_floating_point() else batch.dtype, memory_format=self._layout)

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Give the outputs that are to be fetched, still on the device."""
        batch, further = (
            inputs[self.input.name],
            {each.name: inputs[each.name] for each in self.further_inputs},
        )
        try:
            returned = self._module(batch, **further)
        except RuntimeError:
            if not self._channels_last or self.output_choice is not None:
                raise
            self._channels_last = False  # Tensor.view refuses such tensors, in some models
            self._lay_out_weights()
            returned = self._module(batch, **further)
            if self._needs_tensor_cores:
                self.warn(
                    f"{self.model_name} fails with channels last, so it runs without, and may be slower."
                )
        left_out = {}
        if self._options.any_length and are_detections(returned):
            left_out, returned = other_keys(returned), padded_detections(returned, self._torch)
        tensors = {
            name: each.float() if each.dtype == self._dtype else each
            for name, each in named_outputs(returned).items()
        }
        if self.output_choice is None:  # only a call shows what a module returns
            if not tensors:
                raise BinfeedError(
                    f"{self.model_name} returns no tensor. Have it return one, or a tuple or dict of them."
                )
            specs = {name: _spec(name, tensor) for name, tensor in tensors.items()} | left_out
            self.output_choice = OutputChoice(self.model_name, self.input, specs, self._options)
        return {name: tensors[name] for name in self.output_choice.names}

    def _trace(self, pinned: Sequence[Any]) -> Generator[Trace, None, None]:
        cuda, device = self._torch.cuda, str(self._device)
        streams = cuda.Stream(device), cuda.current_stream(device), cuda.Stream(device)
        batches = cycle(pinned)
        try:
            in_flight = deque([self._submit(next(batches), *streams)])
            since = in_flight[0].events[0]
            for batch in batches:
                in_flight.append(self._submit(batch, *streams))
                events, enqueue_ms, _ = in_flight[0]
                events[-1].synchronize()
                in_flight.popleft()
                h2d, compute, d2h = (events[start].elapsed_time(events[start + 1]) for start in (0, 2, 4))
                yield Trace(enqueue_ms, h2d, compute, d2h, interval=since.elapsed_time(events[-1]))
                since = events[-1]
        finally:
            cuda.synchronize(device)

    def _submit(self, pinned: Any, h2d: Any, compute: Any, d2h: Any) -> _InFlight:
        cuda = self._torch.cuda
        events: list[Any] = []

        @contextmanager
        def stage(stream: Any) -> Iterator[None]:
            if events:
                stream.wait_event(events[-1])
            events.extend(cuda.Event(enable_timing=True) for _ in range(2))
            with cuda.stream(stream):
                events[-2].record(stream)
                yield
                events[-1].record(stream)

        with self._torch.inference_mode():
            with stage(h2d):
                batch = {name: each.to(str(self._device), non_blocking=True) for name, each in pinned.items()}
            with stage(compute):
                start = perf_counter()
                outputs = self._forward(batch)
                enqueue_ms = (perf_counter() - start) * 1000
            with stage(d2h):
                on_host = [output.to("cpu", non_blocking=True) for output in outputs.values()]  # pinned
        return _InFlight(events, enqueue_ms, (batch, outputs, on_host))


def _set_precisions(library: Any, precisions: dict[Any, str]) -> None:
    """Set operators' fp32_precision, and their older switch, which cannot be read unless it agrees."""
    library.allow_tf32 = "tf32" in precisions.values()
    for operator, precision in precisions.items():
        operator.fp32_precision = precision


def _spec(name: str, tensor: Any) -> TensorSpec | OutputFault:
    try:
        return spec_of(name, tensor.new_empty((0,) * tensor.ndim, device="cpu").numpy())
    except TypeError:  # NumPy lacks the type
        return UNREADABLE


def _probe(device: Device, options: BackendOptions) -> None:
    device.hardware_name()
    if device.gpu is None:
        return
    import torch

    try:
        with library_logs_hidden():
            # torch.cuda.is_available only counts GPUs. A build may have no kernels for this one.
            ones = torch.ones(1, 1, 1, 1).to(str(device))
            torch.nn.functional.conv2d(ones + ones, ones).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        raise DeviceUnavailableError(
            f"PyTorch {torch.__version__} cannot use {device}: {first_line(error).partition('. ')[0]}. "
            "Install a CUDA build of it that suits the driver and this GPU, or pass --device cpu."
        ) from error


BACKEND = Backend(
    name="torch",
    title="PyTorch",
    forms=frozenset({"torch"}),
    options=frozenset({"output_name", "inputs", "threads", "tf32"}),
    precisions=("fp32", "fp16", "bf16"),
    probe=_probe,
    open=TorchSession,
    extra="timm",
)
