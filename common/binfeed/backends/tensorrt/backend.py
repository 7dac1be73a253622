"""The `tensorrt` backend."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from binfeed.backends.devices import Device
from binfeed.backends.session import BackendInfo, BackendOptions, Trace
from binfeed.backends.tensorrt.cuda import open_cuda, releasing
from binfeed.backends.tensorrt.engine import Engine
from binfeed.backends.tensorrt.library import import_tensorrt
from binfeed.backends.tensorrt.pipeline import DEPTH, Pipeline
from binfeed.core.progress import warn
from binfeed.models.engine import EngineMetadata


class TensorRTBackend:
    """Use it from the thread that made it, on which its device is current. `stack` releases it."""

    def __init__(
        self,
        path: Path,
        facts: EngineMetadata | None,
        device: Device,
        options: BackendOptions,
        stack: ExitStack,
    ) -> None:
        trt = import_tensorrt(device)
        self._warnings: list[str] = []
        cuda = stack.enter_context(open_cuda(device, options.cuda_adapter))
        self._engine = stack.enter_context(closing(Engine(trt, path)))
        self._engine.load(facts, options)
        self._pipeline = Pipeline(cuda, self._engine, options, self._warn, stack)
        for message in dict.fromkeys(self._engine.logger.warnings):
            self._warn(f"TensorRT: {message}")
        self.input = self._engine.input
        precision = facts.precision if facts else f"unknown precision ({self.input.dtype} input)"
        name = cuda.name + ("" if options.dla_core is None else f", DLA core {options.dla_core}")
        versions = {"tensorrt": trt.__version__, **cuda.versions}
        self.info = BackendInfo("tensorrt", str(device), name, precision, versions)

    def run(self, batch: NDArray[Any]) -> NDArray[Any]:
        [output] = self.run_each([batch])
        return output

    def run_each(self, batches: Iterable[NDArray[Any]]) -> Generator[NDArray[Any], None, None]:
        pipeline = self._pipeline
        pipeline.begin()
        with releasing(pipeline.settle):
            for lane, batch in zip(cycle(pipeline.lanes), batches):
                landed = [pipeline.land().lane.result()] if pipeline.in_flight == DEPTH else []
                lane.fill(batch)
                pipeline.submit(lane)
                yield from landed  # only now, so that the GPU has work while the caller has the output
            while pipeline.in_flight:
                yield pipeline.land().lane.result()

    def trace(self, batches: Sequence[NDArray[Any]]) -> Generator[Trace, None, None]:
        pipeline = self._pipeline
        pipeline.begin()
        with releasing(pipeline.settle):
            for lane, batch in zip(pipeline.lanes, cycle(batches)):
                lane.fill(batch)
            for lane in pipeline.lanes:
                pipeline.submit(lane)
            while True:
                flight = pipeline.land()
                trace = pipeline.trace(flight)
                pipeline.submit(flight.lane)
                yield trace

    def nearest_batch_size(self, batch_size: int, sample_shape: tuple[int, ...]) -> int:
        return self._engine.profiles.nearest((batch_size, *sample_shape)).nearest_rows(batch_size)

    def shapes_text(self) -> str:
        return ", ".join(map(str, self._engine.profiles.all))

    def used_cuda_graph(self) -> bool:
        return self._pipeline.used_graph

    def warnings(self) -> Sequence[str]:
        return self._warnings

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        warn(message)
