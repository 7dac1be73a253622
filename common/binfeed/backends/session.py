"""What every backend offers: a description of itself, and a session that runs one model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.devices import Device
from binfeed.backends.timing import Speed, time_on_host
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.flags import option
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names, tensor_type
from binfeed.models.model import Form, Model, TensorSpec

Arrays = Mapping[str, NDArray[Any]]
CudaAdapter = Literal["cuda-bindings", "pycuda"]

_LISTED_OUTPUTS = 20


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """How to run a model: the user's options, and then what the command knows of the batches to come.

    A `precision` of None leaves the model as it is. An engine is built for `batch_sizes`, and for
    `sample_shape` where the model leaves that open. With no `output_name`, `last_output` takes the last
    output alone. With `row_per_view`, an output may have several rows a sample, as a video model's has.
    """

    output_name: str | None = option("--output-name", None)
    precision: str | None = option("--precision", None)
    plugins: Sequence[Path] = option("--plugin", ())
    dla_core: int | None = option("--dla-core", None)
    cuda_adapter: CudaAdapter = option("--cuda-adapter", "cuda-bindings")
    tf32: bool = option("--no-tf32", True)
    cuda_graph: bool = option("--no-cuda-graph", True)

    batch_sizes: Sequence[int] = ()
    sample_shape: tuple[int, ...] | None = None
    last_output: bool = False
    row_per_view: bool = False


DEFAULT_OPTIONS = BackendOptions()


@dataclass(frozen=True)
class BackendInfo:
    """What ran, for reports. `device` is `cpu` or `cuda:N`, and `device_name` is the hardware's own name."""

    name: str
    device: str
    device_name: str
    precision: str
    versions: Mapping[str, str]


class Session(ABC):
    """One model, loaded on one device. It maps named arrays to named arrays, and times itself.

    `warnings` are those shown so far that bear on the figures. `max_batch_size` is set where the session's
    buffers have an end.
    """

    model_name: str
    info: BackendInfo
    input: TensorSpec
    warnings: Sequence[str] = ()
    max_batch_size: int | None = None

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Run one batch, host to host. The outputs are fresh arrays, and the main one comes first."""

    def run_each(self, batches: Iterable[Arrays]) -> Generator[Arrays, None, None]:
        """Run batches in order, overlapped where the backend can. Close the generator to leave early."""
        yield from map(self.run, batches)

    def main_output(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Run one batch, for a caller that wants only the main output."""
        return next(iter(self.run({self.input.name: batch}).values()))

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """Time `batches` of one size in turn: by default one call at a time, by the host's clock."""
        return time_on_host(self.run, batches, len(batches[0][self.input.name]), budget_s)

    def batch_sizes(self, asked: Sequence[int], default: int, sample_shape: tuple[int, ...]) -> list[int]:
        """Choose the sizes asked for, else the model's own if that is fixed, else `default`."""
        fixed = self.input.shape[0]
        if refused := [str(size) for size in asked if fixed not in (None, size)]:
            raise BinfeedError(
                f"{self.model_name} has a fixed batch size of {fixed}, so it cannot run at "
                f"{', '.join(refused)}. Leave --batch-size out, or export the model with a dynamic batch."
            )
        return list(dict.fromkeys(asked)) or [fixed or default]

    def failure(self, batch: NDArray[Any], error: Exception) -> BinfeedError:
        return BinfeedError(
            f"{self.info.name} on {self.info.device} failed on {tensor_type(batch.dtype, batch.shape)}: "
            f"{first_line(error)}. Try a smaller batch, or check that the model takes this shape."
        )


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A runtime. It takes a model in one of `forms`, and honours the fields of BackendOptions in `options`.

    `probe` raises DeviceUnavailableError where it cannot run, before anything slow is done. `objection` may
    refuse a model with some options on any machine. One that `compiles` takes minutes to open a model.
    """

    name: str
    title: str
    forms: frozenset[Form]
    options: frozenset[str]
    precisions: tuple[str, ...]
    probe: Callable[[Device, BackendOptions], object]
    open: Callable[[Model, Device, BackendOptions], AbstractContextManager[Session]]
    objection: Callable[[Model, BackendOptions], str | None] = lambda model, options: None
    gpu_only: bool = False
    compiles: bool = False


def choose_outputs(
    model: object, outputs: Mapping[str, np.dtype[Any] | None], options: BackendOptions
) -> list[str]:
    """Name the outputs to fetch, the main one first. `outputs` has None for a type that cannot be read.

    The main one is the first float one, as exports from TensorFlow often put the class's index first.
    """
    names = list(outputs)
    if options.output_name is not None:
        if options.output_name not in outputs:
            raise BinfeedError(
                f"{model} has no output {options.output_name!r}. "
                f"Name one of its own: {some_names(names, _LISTED_OUTPUTS)}."
            )
        return [options.output_name]
    if not names:
        raise BinfeedError(f"{model} has no output. Export it to give class scores.")
    readable = {name: dtype for name, dtype in outputs.items() if dtype is not None}
    floats = [name for name, dtype in readable.items() if dtype.kind == "f"]
    main = names[-1] if options.last_output else [*floats, *readable, *names][0]
    if len(names) > 1:
        note(f"{model} has {len(names)} outputs ({some_names(names)}). Using {main}.")
    return [main]


def has_rows_for(output_shape: Sequence[int], samples: int, options: BackendOptions) -> bool:
    rows = output_shape[0] if output_shape else 0
    return rows == samples or (options.row_per_view and rows > 0 and rows % samples == 0)


def not_a_row_each(dtype: object, shape: Iterable[object], rows: int) -> BinfeedError:
    return BinfeedError(
        f"The model gave {tensor_type(dtype, shape)} for a batch of {rows}, "
        "not a row for each sample. Export it with the batch as the first dimension of its output."
    )


def require_one_input(model: object, names: Sequence[str]) -> None:
    if len(names) != 1:
        listed = f" ({some_names(names)})" if names else ""
        raise BinfeedError(
            f"{model} has {counted(len(names), 'input')}{listed}, and a batch set feeds one. "
            "Export it with the batch as its only input."
        )
