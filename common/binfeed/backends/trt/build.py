"""An ONNX file to a TensorRT engine, at a path of the user's or once in the cache."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from binfeed.backends.base import BackendOptions
from binfeed.backends.devices import Device
from binfeed.backends.half import cache_name, source_sha256
from binfeed.backends.models import Model
from binfeed.backends.onnx_file import MODEL_KEY, OnnxFile, read_onnx_file
from binfeed.backends.trt.build_network import serialize
from binfeed.backends.trt.build_plan import BuildPlan, plan_build
from binfeed.backends.trt.cuda import Cuda, open_cuda
from binfeed.backends.trt.engine_facts import (
    EngineFacts,
    is_as_built,
    refuse_foreign_files,
    write_engine_facts,
)
from binfeed.backends.trt.library import import_tensorrt, load_plugins, make_logger
from binfeed.files import cache_folder, files_sha256, replacing
from binfeed.progress import note

_REVISION = "1"  # raise it when the same plan builds something else
_FIRST_WITH_TF32 = (8, 0)  # Ampere


def build_engine(
    onnx_file: Path,
    out: Path,
    device: Device,
    options: BackendOptions,
    *,
    sample_shape: Sequence[int] | None = None,
) -> EngineFacts:
    """`out` appears only when it is whole, and replaces nothing but an engine that binfeed built."""
    file = read_onnx_file(onnx_file)
    plan = plan_build(file, options, sample_shape)
    refuse_foreign_files(out)
    trt = import_tensorrt(device)
    with open_cuda(device, options.cuda_adapter) as cuda:
        logger = _logger_with_plugins(trt, options)
        # A build takes minutes, in which something else may take the place.
        return _build(trt, logger, cuda, file, plan, out, before_replacing=refuse_foreign_files)


def cached_engine(
    model: Model,
    onnx_file: Path,
    device: Device,
    options: BackendOptions,
    *,
    sample_shape: Sequence[int] | None = None,
) -> Path:
    """Builds once for each model, kind of GPU, TensorRT version, and set of options that shape an engine."""
    file = read_onnx_file(onnx_file)
    plan = plan_build(file, options, sample_shape)
    trt = import_tensorrt(device)
    with open_cuda(device, options.cuda_adapter) as cuda:
        logger = _logger_with_plugins(trt, options)
        parts = [
            source_sha256(model, file),
            _platform(trt, cuda),
            asdict(plan),
            [files_sha256([plugin]) for plugin in options.plugins],
            _REVISION,
        ]
        path = cache_folder("engines") / f"{cache_name(onnx_file, parts)}.engine"
        if not is_as_built(path):
            _build(trt, logger, cuda, file, plan, path)
    return path


def _logger_with_plugins(trt: Any, options: BackendOptions) -> Any:
    logger = make_logger(trt)
    load_plugins(trt, logger, options.plugins)
    return logger


def _build(
    trt: Any,
    logger: Any,
    cuda: Cuda,
    file: OnnxFile,
    plan: BuildPlan,
    out: Path,
    before_replacing: Callable[[Path], None] | None = None,
) -> EngineFacts:
    name, recipe, sha256 = file.metadata.get(MODEL_KEY, file.path.name), file.recipe, file.sha256()
    has_tf32 = cuda.compute_capability >= _FIRST_WITH_TF32 and not _tf32_is_overridden()
    precision = plan.precision(gpu_has_tf32=has_tf32)
    timing_file = cache_folder("engines") / f"{cache_name(Path('kernels'), _platform(trt, cuda))}.timings"
    with replacing(out) as draft:
        draft.touch()  # a folder that can't be written to fails now, not after the build
        note(
            f"Building an engine of {name} for {cuda.name}: {precision}, {plan.batches()}. "
            "It can take minutes."
        )
        serialize(trt, logger, file, plan, timing_file, draft)
        facts = EngineFacts(
            model=name,
            model_sha256=sha256,
            recipe=recipe,
            config_recipe=file.config_recipe,
            untrained=file.untrained,
            precision=precision,
            tensorrt_version=trt.__version__,
            gpu_name=cuda.name,
            engine_bytes=draft.stat().st_size,
            engine_sha256=files_sha256([draft]),
        )
        if before_replacing:
            before_replacing(out)
        write_engine_facts(out, facts, content=draft)
    return facts


def _platform(trt: Any, cuda: Cuda) -> list[object]:
    """What engines and kernel timings are only good for."""
    return [trt.__version__, cuda.name, cuda.compute_capability, _tf32_is_overridden()]


def _tf32_is_overridden() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
