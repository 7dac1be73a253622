"""What every backend offers."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.progress import note
from binfeed.core.text import counted, some_names, tensor_type

CudaAdapter = Literal["cuda-bindings", "pycuda"]

_LISTED_OUTPUTS = 20


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """`batch_sizes` are those that will be run, and an engine is built for them.

    With no `output_name`, `last_output` takes the last output rather than the first float one.
    A `precision` of None leaves the model as it is.
    With `row_per_view`, the output may have several rows for each sample, as a video model's has.
    """

    batch_sizes: Sequence[int] = ()
    output_name: str | None = None
    last_output: bool = False
    plugins: Sequence[Path] = ()
    dla_core: int | None = None
    precision: Literal["fp32", "fp16"] | None = None
    tf32: bool = True
    cuda_adapter: CudaAdapter = "cuda-bindings"
    cuda_graph: bool = True
    row_per_view: bool = False

    def flags(self) -> dict[str, list[str]]:
        """Each option that is not at its default, with the words that give it on a command line."""
        given: dict[str, Sequence[object]] = {
            "--output-name": [self.output_name],
            "--precision": [self.precision],
            "--plugin": self.plugins,
            "--dla-core": [self.dla_core],
            "--cuda-adapter": [None if self.cuda_adapter == "cuda-bindings" else self.cuda_adapter],
        }
        flags = {
            flag: [word for value in values if value is not None for word in (flag, str(value))]
            for flag, values in given.items()
        }
        for flag, on in (("--no-tf32", self.tf32), ("--no-cuda-graph", self.cuda_graph)):
            flags[flag] = [] if on else [flag]
        return {flag: words for flag, words in flags.items() if words}


DEFAULT_OPTIONS = BackendOptions()


@dataclass(frozen=True)
class TensorSpec:
    """A model's input. `shape[0]` is the batch, and None marks a dynamic dimension."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return tensor_type(self.dtype, ("N" if size is None else size for size in self.shape))

    def check(self, batch: NDArray[Any]) -> None:
        if (
            batch.dtype != self.dtype
            or batch.ndim != len(self.shape)
            or any(size not in (None, given) for size, given in zip(self.shape, batch.shape, strict=True))
        ):
            raise BinfeedError(
                f"The model takes {self}, and was given {tensor_type(batch.dtype, batch.shape)}. "
                "Preprocess with the model's recipe."
            )


@dataclass(frozen=True)
class BackendInfo:
    """What ran, for reports. `device` is `cpu` or `cuda:N`, and `device_name` is the hardware's own name."""

    name: str
    device: str
    device_name: str
    precision: str
    versions: Mapping[str, str]


class Backend(Protocol):
    info: BackendInfo
    input: TensorSpec

    def run(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Host to host, and finished when it returns. The result, [rows, ...], is a fresh array."""
        ...


class Trace(NamedTuple):
    """One batch's way through a GPU, in milliseconds.

    `enqueue` is the host's time in the launch call, and the rest come from device events. `interval` runs
    from the end of the batch before, or for the first batch from its own start, so intervals add up to the
    time that a stream of batches took.
    """

    enqueue: float
    h2d: float
    compute: float
    d2h: float
    interval: float


@runtime_checkable
class PipelinedBackend(Backend, Protocol):
    """A backend that starts on a batch before the one ahead of it is done."""

    def run_each(self, batches: Iterable[NDArray[Any]]) -> Generator[NDArray[Any], None, None]:
        """What `run` gives for each batch, in order. Close the generator to leave early."""
        ...

    def trace(self, batches: Sequence[NDArray[Any]]) -> Generator[Trace, None, None]:
        """Run the first few of `batches` in turn, until the generator is closed."""
        ...

    def nearest_batch_size(self, batch_size: int, sample_shape: tuple[int, ...]) -> int:
        """The size itself if it runs unpadded, else the next larger that does, else the largest."""
        ...

    def shapes_text(self) -> str:
        """The shapes that it takes, for messages."""
        ...

    def used_cuda_graph(self) -> bool:
        """Whether the last batch was launched as one."""
        ...

    def warnings(self) -> Sequence[str]:
        """Those shown so far that bear on the figures."""
        ...


def run_each(backend: Backend, batches: Iterable[NDArray[Any]]) -> Generator[NDArray[Any], None, None]:
    """Each batch's output, in order, and overlapped where the backend can."""
    if isinstance(backend, PipelinedBackend):
        yield from backend.run_each(batches)
    else:
        yield from map(backend.run, batches)


def choose_output(model: object, outputs: Mapping[str, np.dtype[Any] | None], options: BackendOptions) -> str:
    """The output to use. `outputs` are in the model's order, with None for a type that cannot be read.

    The default is the first float one: exports from TensorFlow often put the class's index before the scores.
    """
    names = list(outputs)
    if options.output_name is not None:
        if options.output_name not in outputs:
            raise BinfeedError(
                f"{model} has no output {options.output_name!r}. "
                f"Name one of its own: {some_names(names, _LISTED_OUTPUTS)}."
            )
        return options.output_name
    if not names:
        raise BinfeedError(f"{model} has no output. Export it to give class scores.")
    readable = {name: dtype for name, dtype in outputs.items() if dtype is not None}
    floats = [name for name, dtype in readable.items() if dtype.kind == "f"]
    chosen = names[-1] if options.last_output else [*floats, *readable, *names][0]
    if len(names) > 1:
        note(f"{model} has {len(names)} outputs ({some_names(names)}). Using {chosen}.")
    return chosen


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


def run_failure(info: BackendInfo, batch: NDArray[Any], error: Exception) -> BinfeedError:
    return BinfeedError(
        f"{info.name} on {info.device} failed on {tensor_type(batch.dtype, batch.shape)}: "
        f"{first_line(error)}. Try a smaller batch, or check that the model takes this shape."
    )
