"""What every backend offers: a description of itself, and a session that runs one model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from binfeed.core.doubts import Caveat, left_out
from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.core.execution.resources import usable_cores
from binfeed.core.flags import option
from binfeed.core.progress import note, warn
from binfeed.core.text import shell_word, some_names, tensor_type
from binfeed.runtime.backends.devices import Device, cuda_or_cpu
from binfeed.runtime.backends.further_inputs import FurtherInput
from binfeed.runtime.backends.timing import Speed, time_on_host
from binfeed.runtime.models.model import Form, Model, TensorSpec

Arrays = Mapping[str, NDArray[Any]]
CudaAdapter = Literal["cuda-bindings", "pycuda"]

_LISTED_OUTPUTS = 20
_BOX_WIDTHS = range(4, 8)  # corners, and perhaps a score, a class and a picture's number


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """How to run a model: the user's options, and then what the command knows of the batches to come.

    A `precision` of None leaves the model as it is. An engine is built for `batch_sizes`, and for
    `sample_shape` where the model leaves that open. `output_name` takes that output alone, and without it
    `last_output` takes the last. With `renamed_output`, a model's only output is taken whatever its name,
    which a converter may have changed. With `row_per_view`, an output may have several rows a sample, as a
    video model's has. With `any_length` the outputs go to a decoder, and their shapes may depend on the data.
    `inputs` are NAME=KIND, and with `optional_inputs` those that the model lacks are passed over.
    """

    output_name: str | None = option("--output-name", None)
    inputs: Sequence[str] = option("--input", ())
    precision: str | None = option("--precision", None)
    calibration: Path | None = option("--calibration", None)
    keep_float: Sequence[str] = option("--keep-float", ())
    plugins: Sequence[Path] = option("--plugin", ())
    dla_core: int | None = option("--dla-core", None)
    cuda_adapter: CudaAdapter = option("--cuda-adapter", "cuda-bindings")
    threads: int | None = option("--threads", None)
    tf32: bool = option("--no-tf32", True)
    cuda_graph: bool = option("--no-cuda-graph", True)

    batch_sizes: Sequence[int] = ()
    sample_shape: tuple[int, ...] | None = None
    last_output: bool = False
    renamed_output: bool = False
    row_per_view: bool = False
    any_length: bool = False
    optional_inputs: bool = False

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()

    @property
    def input_kinds(self) -> dict[str, str]:
        """The kind of each of `inputs`, by its name."""
        return {name: kind for name, _, kind in (word.rpartition("=") for word in self.inputs)}

    def __post_init__(self) -> None:
        if len(self.input_kinds) < len(set(self.inputs)):
            raise UsageError("--input gives one input two kinds. Give each input once.")
        if self.keep_float and self.precision in (None, "fp32"):
            raise UsageError("--keep-float spares nodes from a lower --precision. Give one, such as fp16.")
        if self.precision == "int8" and self.calibration is None:
            raise UsageError("--precision int8 needs --calibration, a batch set of typical samples.")
        if self.precision != "int8" and self.calibration is not None:
            raise UsageError("--calibration is for --precision int8. Give both, or neither.")


DEFAULT_OPTIONS = BackendOptions()


@dataclass(frozen=True)
class BackendInfo:
    """What ran, for reports. `device` is `cpu` or `cuda:N`, and `device_name` is the hardware's own name.

    Where the arithmetic is `emulated`, the outputs are those of `precision`, and the speed is not.
    """

    name: str
    device: str
    device_name: str
    precision: str
    versions: Mapping[str, str]
    emulated: bool = False


class Session(ABC):
    """One model, loaded on one device. It maps named arrays to named arrays, and times itself.

    `notes`, `warnings` and `caveats` are those shown so far that belong in a report. `output_choice` is
    settled by the first batch. `input` takes the batch, and `run` needs any `further_inputs` beside it.
    """

    model_name: str
    model_bytes: int | None = None  # of the file or the weights that were loaded
    built_files: Sequence[Path] = ()  # in the cache, where the backend has compiled the model
    info: BackendInfo
    input: TensorSpec
    further_inputs: Sequence[FurtherInput] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    output_choice: "OutputChoice | None" = None

    @property
    def left_out_outputs(self) -> list[str]:
        """The model's outputs that `run` does not return, once it has run. Empty with --output-name."""
        return self.output_choice.left_out if self.output_choice else []

    @property
    def caveats(self) -> list[Caveat]:
        return self.output_choice.caveats if self.output_choice else []

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Run one batch, host to host. The outputs are fresh arrays, as an OutputChoice picks them."""

    def run_each(self, batches: Iterable[Arrays]) -> Generator[Arrays, None, None]:
        """Run batches in order, overlapped where the backend can. Close the generator to leave early."""
        yield from map(self.run, batches)

    def main_output(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Run one batch, for a caller that wants only the main output."""
        return next(iter(self.run({self.input.name: batch}).values()))

    def for_timing(self) -> "Session":
        """Give the session whose calls are to be timed, which is another where answers are emulated."""
        return self

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """Time `batches` of one size in turn: by default one call at a time, by the host's clock."""
        return time_on_host(self.run, batches, len(batches[0][self.input.name]), budget_s)

    def batch_sizes(self, requested: Sequence[int], default: int, sample_shape: tuple[int, ...]) -> list[int]:
        """Choose the sizes asked for, else the model's own if that is fixed, else `default`."""
        fixed = self.input.shape[0]
        if refused := [str(size) for size in requested if fixed not in (None, size)]:
            raise BinfeedError(
                f"{self.model_name} has a fixed batch size of {fixed}, so it cannot run at "
                f"{', '.join(refused)}. Leave --batch-size out, or export the model with a dynamic batch."
            )
        return list(dict.fromkeys(requested)) or [fixed or default]

    def note(self, message: str) -> None:
        self.notes = [*self.notes, message]
        note(message)

    def warn(self, message: str) -> None:
        self.warnings = [*self.warnings, message]
        warn(message)

    def failure(self, batch: NDArray[Any], error: Exception) -> BinfeedError:
        return BinfeedError(
            f"{self.info.name} on {self.info.device} failed on {tensor_type(batch.dtype, batch.shape)}: "
            f"{first_line(error)}. Try a smaller batch, or check that the model takes this shape."
        )


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A runtime: what it takes, where it can run, and how it opens a session.

    Attributes:
        options: The fields of BackendOptions that it honours.
        probe: Raises DeviceUnavailableError where it cannot run, before anything slow is done.
        open: Gives a session, which the stack releases.
        objection: May refuse a model with some options on any machine.
        devices: Lists those to try for --device, which may be None.
        extra: The extra that it relies on its models to require.
        only_by_name: Whether auto takes it only for a model that no other backend runs.
        compiles: Whether it takes minutes to open a model.
    """

    name: str
    title: str
    forms: frozenset[Form]
    options: frozenset[str]
    precisions: tuple[str, ...]
    probe: Callable[[Device, BackendOptions], object]
    open: Callable[[Model, Device, BackendOptions, ExitStack], Session]
    objection: Callable[[Model, BackendOptions], str | None] = lambda model, options: None
    devices: Callable[[str | None], list[Device]] = cuda_or_cpu
    extra: str | None = None
    only_by_name: bool = False
    gpu_only: bool = False
    compiles: bool = False


class OutputFault(NamedTuple):
    """Why an output cannot be had. `cause` follows its name in a sentence."""

    cause: str
    way_out: str


UNREADABLE = OutputFault("holds neither floats nor integers", "Export the model with an output that does.")
DATA_DEPENDENT = OutputFault(
    "has a shape that depends on the data",
    "If it holds a detector's boxes, pass --decoder boxes. Otherwise export it with a fixed shape.",
)


def spec_of(name: str, output: NDArray[Any]) -> TensorSpec | OutputFault:
    """Describe an output by one example, for a model that states no shapes."""
    return (
        TensorSpec(name, output.dtype, (None,) * output.ndim) if output.dtype.kind in "fiub" else UNREADABLE
    )


class OutputChoice:
    """The outputs that a session returns: all that can be read and have a row for each sample.

    `names` are those to fetch. The first batch shows which have such rows, and they stay the same after it.
    The main one comes first. It is the first float one, as TensorFlow's exports often put an index first.
    `caveats` then gets one that names those left out, since no verdict can cover them.
    With `any_length`, none is left out for its shape: it gets the batch axis that it lacks, or is refused.
    """

    def __init__(
        self,
        model: object,
        input_spec: TensorSpec,
        outputs: Mapping[str, TensorSpec | OutputFault],
        options: BackendOptions,
    ) -> None:
        if options.renamed_output and len(outputs) == 1:
            options = replace(options, output_name=None)
        self._model, self._input, self._options = model, input_spec, options
        self._all = names = list(outputs)
        if options.output_name is not None:
            if options.output_name not in outputs:
                raise BinfeedError(
                    f"{model} has no output {options.output_name!r}. "
                    f"Name one of its own: {some_names(names, _LISTED_OUTPUTS)}."
                )
            names = [options.output_name]
        elif not names:
            raise BinfeedError(f"{model} has no output. Export it to give class scores.")
        elif options.last_output:
            names = names[-1:]
        self.specs = {name: each for name in names if isinstance(each := outputs[name], TensorSpec)}
        self._faults = {name: each for name in names if isinstance(each := outputs[name], OutputFault)}
        self._settled = False
        self._unbatched: set[str] = set()
        self.caveats: list[Caveat] = []
        self._leave_out({})

    @property
    def has_first(self) -> bool:
        """Whether the model's first output is taken, to which its task belongs."""
        return self._options.output_name in (None, self._all[0])

    @property
    def left_out(self) -> list[str]:
        """The model's other outputs, unless the user chose by name."""
        if self._options.output_name is not None:
            return []
        return [name for name in self._all if name not in self.names]

    def pick(self, outputs: Arrays, rows: int) -> dict[str, NDArray[Any]]:
        """Give those to return, of a batch's outputs."""
        if self._options.any_length:
            return self._with_batch_axis(outputs, rows)
        main = self.names[0]
        if rows == 1 and outputs[main].ndim <= 1 and outputs[main].shape != (1,):  # a squeezed batch axis
            outputs = {**outputs, main: outputs[main][None]}
        self.check_shapes({name: outputs[name].shape for name in self.names}, rows)
        return {name: outputs[name] for name in self.names}

    def check_shapes(self, shapes: Mapping[str, Sequence[int]], rows: int) -> None:
        """Take the shapes of `names` for a batch of `rows`. A size that depends on the data is -1."""
        faults = {name: fault for name in self.names if (fault := self._fault(name, shapes[name], rows))}
        if self._settled:
            for name, fault in faults.items():
                way_out = f"Leave it out with --output-name {shell_word(self.names[0])}."
                raise self._refusal(name, fault if name == self.names[0] else fault._replace(way_out=way_out))
            return
        self._leave_out(faults)
        if len(self._all) > 1 and self._options.output_name is None:
            role = " as the main one" if len(self.names) > 1 else ""
            note(
                f"{self._model} has {len(self._all)} outputs ({some_names(self._all)}). "
                f"Using {self.names[0]}{role}."
            )
        self._settle()

    def _with_batch_axis(self, outputs: Arrays, rows: int) -> dict[str, NDArray[Any]]:
        if not self._settled:
            if rows == 1:
                self._unbatched = self._lacking_batch_axis(outputs)
            self._settle()
        picked = {
            name: outputs[name][None] if name in self._unbatched else outputs[name] for name in self.names
        }
        for name, output in picked.items():
            if output.shape[:1] != (rows,):
                cause = f"is {tensor_type(output.dtype, outputs[name].shape)} for a batch of {rows}"
                way_out = (
                    "Pass --batch-size 1." if rows > 1 else "Export it with the batch as its first axis."
                )
                raise self._refusal(name, OutputFault(f"{cause}, not a row for each sample", way_out))
        return picked

    def _lacking_batch_axis(self, outputs: Arrays) -> set[str]:
        """Name those that lack it in a batch of one, where a single box, [1, 4], only seems to have it."""
        shapes = {name: outputs[name].shape for name in self.names}
        may_vary = {name for name in shapes if self.specs[name].shape[:1] != (1,)}
        widths = {shapes[name][1] for name in may_vary if len(shapes[name]) == 2 and shapes[name][0] == 1}
        # Four scores are [1, 4] too, but their boxes are [1, 4, 4].
        widths -= {side for shape in shapes.values() if len(shape) > 2 for side in shape[1:]}
        is_one_box = not widths.isdisjoint(_BOX_WIDTHS)
        return {name for name in shapes if shapes[name][:1] != (1,) or (is_one_box and name in may_vary)}

    def _settle(self) -> None:
        self._settled = True
        if causes := [f"{name} {fault.cause}" for name, fault in self._faults.items()]:
            self.caveats.append(left_out(f"Outputs left out: {'; '.join(causes[:_LISTED_OUTPUTS])}."))

    def _fault(self, name: str, shape: Sequence[int], rows: int) -> OutputFault | None:
        if -1 in shape:
            return DATA_DEPENDENT
        length, spec = shape[0] if shape else 0, self.specs[name]
        fits = length == rows or (self._options.row_per_view and length > 0 and length % rows == 0)
        # Such as a constant, which is as long as the first batch by chance.
        is_fixed = self._input.shape[0] is None and spec.shape[:1] == (length,)
        if fits and (self._settled or name == self.names[0] or not is_fixed):
            return None
        return OutputFault(
            f"is {tensor_type(spec.dtype, shape)} for a batch of {rows}, not a row for each sample",
            "Export the model with the batch as the first dimension of its output. For a detector's boxes, "
            "pass --decoder boxes.",
        )

    def _leave_out(self, faults: Mapping[str, OutputFault]) -> None:
        self._faults |= faults
        usable = [name for name in self.specs if name not in self._faults]
        if not usable:
            raise self._refusal(*next(iter((faults or self._faults).items())))
        floats = [name for name in usable if self.specs[name].dtype.kind == "f"]
        self.names = list(dict.fromkeys([*floats[:1], *usable]))

    def _refusal(self, name: str, fault: OutputFault) -> BinfeedError:
        return BinfeedError(f"The output {name} of {self._model} {fault.cause}. {fault.way_out}")
