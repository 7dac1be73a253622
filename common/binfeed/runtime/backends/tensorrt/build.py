"""Builds a TensorRT engine from an ONNX file, at a path of the user's or once in the cache."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from binfeed.core.cache import cache_path
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.files import cache_folder, files_sha256, replacing
from binfeed.core.progress import note, warn
from binfeed.core.text import counted, printable
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.backends.tensorrt.build_plan import BuildPlan, plan_build
from binfeed.runtime.backends.tensorrt.cuda import Cuda, open_cuda
from binfeed.runtime.backends.tensorrt.library import (
    OUT_OF_MEMORY,
    import_tensorrt,
    load_plugins,
    major_version,
)
from binfeed.runtime.library_calls import deferring_signals
from binfeed.runtime.models.engine import EngineMetadata, is_as_built, require_own_engine, write_sidecar
from binfeed.runtime.models.fp16 import CONVERTER_CODE, write_fp16
from binfeed.runtime.models.onnx import MODEL_KEY, OnnxFile

_MOST_LINES = 8
_LONGEST_LINE = 600
_PARSER_HINTS = {
    "col2im": "binfeed export-model writes timm models without Col2Im.",
    "plugin": "An operator that TensorRT lacks needs its library as --plugin.",
    "zero point": "TensorRT takes only symmetric int8, with zero points of 0.",
}


def build_engine(file: OnnxFile, out: Path, device: Device, options: BackendOptions) -> EngineMetadata:
    """Build an engine at `out`, which appears only when whole, and replaces only one that binfeed built."""
    plan = plan_build(file, options)
    require_own_engine(out)
    trt = import_tensorrt(device)
    with open_cuda(device, options.cuda_adapter) as cuda:
        logger = load_plugins(trt, options.plugins)
        # A build takes minutes, in which something else may take the place.
        return _build(trt, logger, cuda, device, file, plan, out, before_replacing=require_own_engine)


def cached_engine(file: OnnxFile, device: Device, options: BackendOptions) -> Path:
    """Build once for each model, kind of GPU, TensorRT version, and set of options that shape an engine."""
    plan = plan_build(file, options)
    trt = import_tensorrt(device)
    with open_cuda(device, options.cuda_adapter) as cuda:
        logger = load_plugins(trt, options.plugins)
        plugins = [files_sha256([plugin]) for plugin in options.plugins]
        parts = [file.sha256, _platform(trt, cuda, device), repr(plan), plugins]
        path = cache_path("engines", f"{file.path.stem}.engine", parts, [Path(__file__), *CONVERTER_CODE])
        if not is_as_built(path):
            _build(trt, logger, cuda, device, file, plan, path)
    return path


def _build(
    trt: Any,
    logger: Any,
    cuda: Cuda,
    device: Device,
    file: OnnxFile,
    plan: BuildPlan,
    out: Path,
    before_replacing: Callable[[Path], None] | None = None,
) -> EngineMetadata:
    name, stored, sha256 = file.metadata.get(MODEL_KEY, file.path.name), file.model_fields(), file.sha256
    precision = plan.precision(gpu_has_tf32=device.has_tf32())
    timing_file = cache_path("engines", "kernels.timings", _platform(trt, cuda, device))
    with replacing(out) as draft:
        draft.touch()  # a folder that can't be written to fails now, not after the build
        note(
            f"Building an engine of {name} for {cuda.name}: {precision}, {plan.batches()}. "
            "It can take minutes."
        )
        serialize(trt, logger, file, plan, timing_file, draft)
        metadata = EngineMetadata(
            model=name,
            model_sha256=sha256,
            precision=precision,
            tensorrt_version=trt.__version__,
            gpu_name=cuda.name,
            engine_bytes=draft.stat().st_size,
            engine_sha256=files_sha256([draft]),
            **stored,
        )
        if before_replacing:
            before_replacing(out)
        write_sidecar(out, metadata)
    return metadata


def _platform(trt: Any, cuda: Cuda, device: Device) -> list[object]:
    """Name the platform, since engines and kernel timings are good for no other."""
    return [trt.__version__, cuda.name, device.compute_capability(), device.has_tf32()]


def serialize(trt: Any, logger: Any, file: OnnxFile, plan: BuildPlan, timing_file: Path, out: Path) -> None:
    """Build the engine into `out`, with the device current and the plugins loaded."""
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # how the bindings report a null pointer
        raise _failure(trt, logger, file, error) from error
    # TensorRT 10 picks float16 layer by layer when a flag allows it, which is also its usual way to DLA.
    # Otherwise, and always from 11 on, the graph's own types are binding.
    by_flags = (
        major_version(trt) == 10 and (plan.to_fp16 or plan.dla_core is not None) and not plan.keep_float
    )
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(0 if by_flags else strongly_typed)
    config = _configure(trt, builder, plan, by_flags)
    parser = trt.OnnxParser(network, logger)  # it owns the weights, so it must outlast the build
    uint8_flag = getattr(trt.OnnxParserFlag, "ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA", None)
    if plan.dla_core is not None and plan.quantised_type == "uint8" and uint8_flag is not None:
        parser.set_flag(uint8_flag)
    with ExitStack() as stack:
        source = file.path
        if plan.to_fp16 and not by_flags:
            source = Path(
                stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder("engines"))), "m.onnx"
            )
            write_fp16(file, source, plan.keep_float)
        with file.loading():
            if not parser.parse_from_file(str(source)):
                raise _parser_failure(trt, logger, file, parser)
        _add_profiles(builder, config, plan, file)
        timings = _attach_timings(config, timing_file)
        logger.errors.clear()  # those of a stale timing cache explain nothing below
        with _interruptible(trt, config):
            engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise _failure(trt, logger, file)
    out.write_bytes(engine)
    for message in list(dict.fromkeys(logger.warnings))[:_MOST_LINES]:
        note(f"TensorRT: {message[:_LONGEST_LINE]}")
    if timings is not None:
        _keep_timings(timings, timing_file)


def _configure(trt: Any, builder: Any, plan: BuildPlan, by_flags: bool) -> Any:
    config = builder.create_builder_config()
    (config.set_flag if plan.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if by_flags and plan.float_type == "float16":
        config.set_flag(trt.BuilderFlag.FP16)
    if by_flags and plan.quantised_type:
        if plan.quantised_type not in ("int8", "uint8"):
            raise BinfeedError(
                f"The Q/DQ nodes are in {plan.quantised_type}. Leave --precision and --dla-core out."
            )
        config.set_flag(trt.BuilderFlag.INT8)
    if plan.dla_core is not None:
        if plan.dla_core >= builder.num_DLA_cores:
            raise BinfeedError(
                f"There is no DLA core {plan.dla_core}: TensorRT {trt.__version__} sees "
                f"{counted(builder.num_DLA_cores, 'DLA core')} here. Leave --dla-core out to use the GPU."
            )
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = plan.dla_core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)  # a DLA core lacks many layers, casts among them
    return config


def _add_profiles(builder: Any, config: Any, plan: BuildPlan, file: OnnxFile) -> None:
    for least, most in plan.batch_ranges if plan.dynamic else ():
        profile = builder.create_optimization_profile()
        smallest, largest = plan.open_shapes(least), plan.open_shapes(most)
        try:
            for name in largest:
                profile.set_shape(name, smallest[name], largest[name], largest[name])
            accepted = config.add_optimization_profile(profile) >= 0
        except (ValueError, RuntimeError):
            accepted = False
        if not accepted:
            raise BinfeedError(
                f"TensorRT refuses the shape {list(largest[plan.input_name])} for {file.path}. "
                "Give a smaller --batch-size."
            )


def _attach_timings(config: Any, timing_file: Path) -> Any:
    """Attach earlier builds' kernel timings, or a new cache where those are missing or refused."""
    stored = b""
    with suppress(OSError):
        stored = timing_file.read_bytes()
    for content in dict.fromkeys([stored, b""]):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    return None


def _keep_timings(timings: Any, timing_file: Path) -> None:
    content = timings.serialize()
    try:
        if content is not None:
            with replacing(timing_file) as draft:
                draft.write_bytes(content)
    except BinfeedError as error:
        warn(f"The next build will time its kernels afresh. {error}")


@contextmanager
def _interruptible(trt: Any, config: Any) -> Iterator[None]:
    """Let Ctrl-C end a build. It would be lost in TensorRT's callbacks, so it is raised afterwards."""
    interruptions: list[BaseException] = []

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            pass

        def phase_finish(self, phase_name: str) -> None:
            pass

        def step_complete(self, phase_name: str, step: int) -> bool:
            return not interruptions

    config.progress_monitor = monitor = Monitor()  # noqa: F841  the name keeps it alive
    with deferring_signals(interruptions.append):
        yield
    if interruptions:
        raise interruptions[0]


def _parser_failure(trt: Any, logger: Any, file: OnnxFile, parser: Any) -> BinfeedError:
    lines = [_describe(parser.get_error(index)) for index in range(parser.num_errors)] or logger.errors
    hints = [hint for word, hint in _PARSER_HINTS.items() if word in " ".join(lines).lower()]
    way_out = " ".join(
        [*hints, "Export the model again without what is named, or use --backend onnxruntime."]
    )
    return BinfeedError(
        f"TensorRT {trt.__version__} cannot parse {file.path}:\n{_indented(lines)}\n{way_out}"
    )


def _describe(error: Any) -> str:
    cause = " ".join(error.desc().split())
    if error.node() < 0:
        return cause
    return f"node {error.node_name() or error.node()} ({error.node_operator()}): {cause}"


def _failure(trt: Any, logger: Any, file: OnnxFile, error: Exception | None = None) -> BinfeedError:
    lines = logger.errors or [first_line(error) if error else "it gave no reason"]
    if re.search(OUT_OF_MEMORY, " ".join([*lines, *logger.warnings]), re.IGNORECASE):
        cause = "ran out of GPU memory building"
        way_out = "Give a smaller --batch-size, or free the GPU: nvidia-smi shows what holds it."
    elif error:
        cause = "cannot start its builder for"
        way_out = "Check with nvidia-smi that the driver and the GPU suit this TensorRT."
    else:
        cause = "cannot build"
        way_out = "Check that the model takes these batch sizes, or use --backend onnxruntime."
    return BinfeedError(f"TensorRT {trt.__version__} {cause} {file.path}:\n{_indented(lines)}\n{way_out}")


def _indented(lines: list[str]) -> str:
    distinct = list(dict.fromkeys(lines))
    shown = [printable(line[:_LONGEST_LINE]) for line in distinct[:_MOST_LINES]]
    if len(distinct) > _MOST_LINES:
        shown.append(f"... and {len(distinct) - _MOST_LINES:,} more")
    return "\n".join(f"  {line}" for line in shown)
