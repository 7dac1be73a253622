"""The `torch` backend: a PyTorch model in eager mode."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

from binfeed.backends.devices import Device, DeviceUnavailableError
from binfeed.backends.session import (
    UNREADABLE,
    Arrays,
    Backend,
    BackendInfo,
    BackendOptions,
    OutputChoice,
    OutputFault,
    Session,
)
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.quiet import library_logs_hidden
from binfeed.execution.resources import usable_cores
from binfeed.models.model import Model, TensorSpec
from binfeed.models.torch_model import TorchModel, named_outputs


class TorchSession(Session):
    """`stack` frees the module, and puts torch's global settings back."""

    def __init__(self, model: TorchModel, device: Device, options: BackendOptions, stack: ExitStack) -> None:
        import torch

        from binfeed.models.torch_module import build_module

        tf32_switches = [s for s in (torch.backends.cudnn, torch.backends.cuda.matmul) if s.allow_tf32]
        precision = "float32"
        versions = {"torch": str(torch.__version__), model.library: version(model.library)}
        if device.gpu is not None:
            versions["cuda"] = str(torch.version.cuda)
            precision += " (TF32 allowed)" if options.tf32 and tf32_switches else ""
        self.info = BackendInfo(BACKEND.name, str(device), device.hardware_name(), precision, versions)
        self.model_name, self.input = model.name, model.input
        self._torch, self._device = torch, torch.device(str(device))
        self._options = options
        self._outputs: OutputChoice | None = None
        module = build_module(model)
        try:
            self._module = module.to(self._device)
        except RuntimeError as error:
            raise BinfeedError(
                f"Cannot put {model.name} on {device}: {first_line(error)}. Free it, or pass --device cpu."
            ) from error
        stack.callback(delattr, self, "_module")
        self.model_bytes = sum(
            tensor.nbytes for tensor in (*self._module.parameters(), *self._module.buffers())
        )
        for switch in () if options.tf32 else tf32_switches:
            switch.allow_tf32 = False
            stack.callback(setattr, switch, "allow_tf32", True)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(usable_cores())
        # Batches may be mapped read-only, and no model writes to its input.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        self.input.check(batch)
        try:
            with self._torch.inference_mode():
                on_device = self._torch.from_numpy(np.ascontiguousarray(batch)).to(self._device)
                tensors = named_outputs(self._module(on_device))
                if self._outputs is None:  # only a call shows what a module returns
                    specs = {name: _spec(name, tensor) for name, tensor in tensors.items()}
                    self._outputs = OutputChoice(self.model_name, self.input, specs, self._options)
                # The copy waits for the GPU. On the CPU it parts an output from the input and the weights.
                outputs = {name: tensors[name].to("cpu", copy=True).numpy() for name in self._outputs.names}
        except (RuntimeError, ImportError, AssertionError, ValueError) as error:  # OpenMMLab raises all four
            raise self.failure(batch, error) from error
        return self._outputs.pick(outputs, len(batch))


def _spec(name: str, tensor: Any) -> TensorSpec | OutputFault:
    try:
        dtype = tensor.new_empty(0, device="cpu").numpy().dtype
    except TypeError:
        return UNREADABLE
    return TensorSpec(name, dtype, (None,) * tensor.ndim) if dtype.kind in "fiub" else UNREADABLE


def _probe(device: Device, options: BackendOptions) -> None:
    device.hardware_name()
    if device.gpu is None:
        return
    import torch

    with library_logs_hidden():
        available = torch.cuda.is_available()
    if not available:
        raise DeviceUnavailableError(
            f"PyTorch {torch.__version__} cannot use {device}. "
            "Install a CUDA build of it that suits the driver, or pass --device cpu."
        )


@contextmanager
def _open(model: Model, device: Device, options: BackendOptions) -> Iterator[Session]:
    assert isinstance(model, TorchModel)
    with ExitStack() as stack:
        yield TorchSession(model, device, options, stack)


BACKEND = Backend(
    name="torch",
    title="PyTorch",
    forms=frozenset({"torch"}),
    options=frozenset({"output_name", "tf32"}),
    precisions=("fp32",),
    probe=_probe,
    open=_open,
)
