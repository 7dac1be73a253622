"""The `tensorrt` backend."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path

from binfeed.core.doubts import Caveat
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.flags import given_flags
from binfeed.core.text import shell_command, shell_word
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.gpu_state import driver_version
from binfeed.runtime.backends.session import Arrays, Backend, BackendInfo, BackendOptions, Session
from binfeed.runtime.backends.tensorrt.build import cached_engine
from binfeed.runtime.backends.tensorrt.cuda import open_cuda, releasing
from binfeed.runtime.backends.tensorrt.engine import Engine
from binfeed.runtime.backends.tensorrt.library import (
    import_tensorrt,
    is_dynamic_plugin,
    major_version,
    make_logger,
)
from binfeed.runtime.backends.tensorrt.pipeline import DEPTH, Pipeline
from binfeed.runtime.backends.timing import Speed, Trace, time_on_gpu
from binfeed.runtime.models.engine import EngineModel, read_sidecar, sidecar_of
from binfeed.runtime.models.model import Model


class TensorRTSession(Session):
    """Runs an engine, until `stack` closes. Use it on the thread that made it, where its GPU is current."""

    def __init__(self, model: Model, device: Device, options: BackendOptions, stack: ExitStack) -> None:
        if isinstance(model, EngineModel):
            path, metadata = model.files[0], model.metadata
        else:
            path = cached_engine(model.onnx_file(), device, options)
            metadata, self.built_files = read_sidecar(path), [path, sidecar_of(path)]
        self.model_name, self._is_prebuilt = model.name, isinstance(model, EngineModel)
        self._has_header = isinstance(model, EngineModel) and model.has_header
        self.model_bytes = path.stat().st_size
        trt = import_tensorrt(device)
        self._device, self._options, self._major = device, options, major_version(trt)
        cuda = stack.enter_context(open_cuda(device, options.cuda_adapter))
        self._engine = stack.enter_context(closing(Engine(trt, path)))
        self._engine.load(metadata, options)
        self._pipeline = Pipeline(cuda, self._engine, options, self.warn, stack)
        for message in dict.fromkeys(self._engine.logger.warnings):
            self.note(f"TensorRT: {message}")
        self.input, self.output_choice = self._engine.input, self._engine.outputs
        self.further_inputs = self._engine.further_inputs
        precision = metadata.precision if metadata else f"unknown precision ({self.input.dtype} input)"
        name = cuda.name + ("" if options.dla_core is None else f", DLA core {options.dla_core}")
        versions = {"tensorrt": trt.__version__, **cuda.versions, **driver_version()}
        self.info = BackendInfo(BACKEND.name, str(device), name, precision, versions)

    @property
    def caveats(self) -> list[Caveat]:
        return [*self._engine.caveats, *super().caveats]

    def run(self, inputs: Arrays) -> Arrays:
        [outputs] = self.run_each([inputs])
        return outputs

    def run_each(self, batches: Iterable[Arrays]) -> Generator[Arrays, None, None]:
        pipeline = self._pipeline
        pipeline.begin()
        with releasing(pipeline.synchronize):
            for slot, inputs in zip(cycle(pipeline.slots), batches):
                finished = [pipeline.wait_oldest().slot.result()] if pipeline.in_flight == DEPTH else []
                slot.fill(inputs)
                pipeline.submit(slot)
                yield from finished  # only now, so that the GPU has work while the caller has the output
            while pipeline.in_flight:
                yield pipeline.wait_oldest().slot.result()

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        """Time two batches in flight by device events, as trtexec does."""
        shape = batches[0][self.input.name].shape
        speed = time_on_gpu(partial(self.trace, batches), shape[0], budget_s, self._device, self.warn)
        trtexec = None if self._has_header else self._trtexec_command(shape)  # it cannot load such a file
        return speed.with_gpu(cuda_graph=self.used_cuda_graph(), trtexec=trtexec)

    def trace(self, batches: Sequence[Arrays]) -> Generator[Trace, None, None]:
        """Run the first few of `batches` in turn, until the generator is closed."""
        pipeline = self._pipeline
        pipeline.begin()
        with releasing(pipeline.synchronize):
            for slot, inputs in zip(pipeline.slots, cycle(batches)):
                slot.fill(inputs)
            for slot in pipeline.slots:
                pipeline.submit(slot)
            while True:
                pending = pipeline.wait_oldest()
                trace = pipeline.trace(pending)
                pipeline.submit(pending.slot)
                yield trace

    def used_cuda_graph(self) -> bool:
        """Whether the last batch was launched as one."""
        return self._pipeline.used_graph

    def batch_sizes(self, requested: Sequence[int], default: int, sample_shape: tuple[int, ...]) -> list[int]:
        if self._is_prebuilt:
            # Padding would run any small size, and charge its figures for rows that are not there.
            refused = [str(size) for size in requested if self.nearest_batch_size(size, sample_shape) != size]
            if refused:
                raise BinfeedError(
                    f"{self.model_name} takes {', '.join(map(str, self._engine.profiles.all))}, so it cannot "
                    f"run at batch size {', '.join(refused)}. Give a size that it takes, or build an engine "
                    "for this one."
                )
            default = self.nearest_batch_size(default, sample_shape)
        return super().batch_sizes(requested, default, sample_shape)

    def nearest_batch_size(self, batch_size: int, sample_shape: tuple[int, ...]) -> int:
        """Give the size itself if it runs unpadded, else the next larger that does, else the largest."""
        return self._engine.profiles.nearest((batch_size, *sample_shape)).nearest_rows(batch_size)

    def _trtexec_command(self, shape: tuple[int, ...]) -> str:
        """Write the command that times what was just timed. Left to itself, trtexec would take batch 1."""
        engine, options, graph = self._engine, self._options, self.used_cuda_graph()
        path = shell_word(engine.path) if self._is_prebuilt else _in_cache(engine.path)
        words = []
        if engine.is_dynamic:
            shapes = {self.input.name: engine.dimensions(shape)}
            shapes |= {
                each.name: each.shape(shape) for each in self.further_inputs if None in each.spec.shape
            }
            words.append(f"--shapes={','.join(map(_trtexec_shape, shapes, shapes.values()))}")
            words.append(f"--useProfile={engine.profiles.nearest(shape).index}")
        if self._major == 10:  # 11 turned these defaults round
            words += ["--useSpinWait", "--useCudaGraph"] if graph else ["--useSpinWait"]
        else:
            words += ["--includeDataTransfers"] if graph else ["--includeDataTransfers", "--noCudaGraph"]
        words += [f"--{'dynamic' if is_dynamic_plugin(p) else 'static'}Plugins={p}" for p in options.plugins]
        if options.dla_core is not None:
            words.append(f"--useDLACore={options.dla_core}")
        return f"trtexec --loadEngine={path} {shell_command(words)} --device={self._device.gpu}"


def _trtexec_shape(name: str, shape: tuple[int, ...]) -> str:
    quoted = f"'{name}'" if ":" in name else name
    return f"{quoted}:{'x'.join(map(str, shape))}"


def _in_cache(path: Path) -> str:
    """Spell a cached engine's path for the shell. A report must not name the user's own folders."""
    within = shell_word(path.relative_to(path.parents[1]))
    if os.environ.get("BINFEED_CACHE"):
        return f'"$BINFEED_CACHE"/{within}'
    if path.parents[1].name == "binfeed":
        return f'"${{XDG_CACHE_HOME:-$HOME/.cache}}"/binfeed/{within}'
    return f'"${{TMPDIR:-/tmp}}/binfeed-$(id -u)"/{within}'


def _probe(device: Device, options: BackendOptions) -> None:
    trt = import_tensorrt(device)
    with open_cuda(device, options.cuda_adapter):
        logger = make_logger(trt)
        try:
            trt.Runtime(logger)
        except TypeError as error:  # how the bindings report a null pointer
            cause = first_line(Exception(logger.take_errors()))
            raise DeviceUnavailableError(
                f"TensorRT {trt.__version__} does not start on {device}: {cause}. "
                "Check with nvidia-smi that the GPU is free, and that the driver suits this TensorRT's CUDA."
            ) from error


def _objection(model: Model, options: BackendOptions) -> str | None:
    fixed = [words[0] for field, words in given_flags(options).items() if field in ("precision", "tf32")]
    if not (fixed and isinstance(model, EngineModel)):
        return None
    return (
        f"{fixed[0]} is settled when an engine is built, and {model.name} is built already. "
        "Give it to build-engine, or pass the ONNX file as the model."
    )


BACKEND = Backend(
    name="tensorrt",
    title="TensorRT",
    forms=frozenset({"onnx", "engine"}),
    options=frozenset(
        {"output_name", "inputs", "keep_float", "tf32", "plugins", "dla_core", "cuda_adapter", "cuda_graph"}
    ),
    precisions=("fp32", "fp16"),
    probe=_probe,
    open=TensorRTSession,
    objection=_objection,
    gpu_only=True,
    compiles=True,
)
