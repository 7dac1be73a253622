"""The reference path: a video through mmaction2's own transforms and data preprocessor."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import MISSING, BinfeedError, BrokenSampleError, library_fault
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import printable, tensor_type
from binfeed.recipes.openmmlab.config import (
    import_custom_modules,
    import_mmaction_models,
    library_errors,
    require_mmaction,
)
from binfeed.recipes.openmmlab.legacy_steps import legacy_step
from binfeed.recipes.openmmlab.samplers import SAMPLERS, repeatable
from binfeed.recipes.openmmlab.video_config import VideoConfig
from binfeed.recipes.openmmlab.video_steps import Rendered, Results, Step, library_step, seeded

Preprocessor = Callable[[Mapping[str, Any]], NDArray[Any]]
"""Turns what the pipeline packed into the model's input."""

_USUAL_SETTINGS = {"type", "mean", "std", "to_rgb", "to_float32", "blending", "format_shape", "_scope_"}


class ReferenceRenderer:
    """Runs any pipeline with mmaction2's own transforms.

    It seeds the global generators, so a process renders one video at a time.
    """

    def __init__(self, config: VideoConfig) -> None:
        require_mmaction("A video pipeline")
        with library_logs_hidden():
            import_custom_modules(config.custom_imports)
        build = legacy_step if config.generation == "0.x" else _step_of_1x
        self._steps = [(printable(step["type"]), build(step)) for step in config.pipeline]
        self._preprocess = _build_preprocessor(config.preprocessor) if config.preprocessor else None

    def render(self, info: Mapping[str, Any]) -> Rendered:
        results, indices = deepcopy(dict(info)), []
        with library_logs_hidden(), seeded(info, "pipeline"):
            for kind, step in self._steps:
                results = _run_step(kind, step, results)
                if "frame_inds" in results:
                    indices = np.ravel(results["frame_inds"]).tolist()
                if results.get("flip") and results.get("label") != info.get("label"):
                    raise BinfeedError(f"The step {kind} changes labels. Remove its flip_label_map.")
            tensor = np.ascontiguousarray(self._tensor(results))
        return Rendered(tensor.shape, tensor.dtype.name, indices, [tensor.reshape(-1).view(np.uint8).data])

    def _tensor(self, results: Results) -> NDArray[Any]:
        if self._preprocess is None and "imgs" in results:
            return np.asarray(results["imgs"])
        if self._preprocess and hasattr(results.get("inputs"), "numpy"):
            return self._preprocess(results)
        ending = "PackActionInputs, without collect_keys" if self._preprocess else "Collect and ToTensor"
        raise BinfeedError(
            f"The pipeline does not give one tensor of frames. It must decode them, and end with {ending}."
        )


def _step_of_1x(step: Mapping[str, Any]) -> Step:
    built = library_step(step)
    return repeatable(built) if step["type"] in SAMPLERS else built


def _run_step(kind: str, step: Step, results: Results) -> Results:
    """Run one step. A fault of the config is a BinfeedError, and one of the video a BrokenSampleError."""
    size = results.get("img_shape")
    try:
        outcome: Results | None = step(results)
    except KeyError as error:
        raise BinfeedError(
            f"The step {kind} needs {printable(error)}, which neither the dataset nor an earlier step gives. "
            "Check the order of the pipeline, and that it suits the dataset's type."
        ) from error
    except ImportError as error:
        raise BinfeedError(f"The step {kind} lacks a package: {library_fault(error)}.") from error
    except FileNotFoundError as error:
        raise BrokenSampleError(MISSING, f"no such file: {error.filename}") from error
    except MemoryError:
        raise
    except Exception as error:
        if size is None:
            raise BrokenSampleError("decode", f"{kind} fails: {library_fault(error)}") from error
        reason = f"{kind} fails on frames of {size[1]}x{size[0]}: {library_fault(error)}"
        raise BrokenSampleError("unsuitable", reason) from error
    if outcome is None:
        raise BrokenSampleError("unsuitable", f"{kind} rejects it")
    return outcome


def _build_preprocessor(settings: Mapping[str, Any]) -> Preprocessor:
    """Build a 1.x data preprocessor. The usual one uses numpy: mmaction2's models are slow to import."""
    is_usual = (
        settings["type"] == "ActionDataPreprocessor"
        and settings.keys() <= _USUAL_SETTINGS
        and settings.get("format_shape", "NCHW") in ("NCHW", "NCTHW")
        and (settings.get("mean") is None or settings.get("std") is not None)
    )
    if is_usual:
        return lambda packed: _preprocess_with_numpy(np.asarray(packed["inputs"].numpy()), settings)
    return _library_preprocessor(settings)


def _preprocess_with_numpy(views: NDArray[Any], settings: Mapping[str, Any]) -> NDArray[Any]:
    format_shape = settings.get("format_shape", "NCHW")
    inner_axes = len(format_shape) - 2
    if settings.get("to_rgb"):
        views = views.take([2, 1, 0], axis=-1 - inner_axes)
    if settings.get("mean") is None:
        return views.astype(np.float32, order="C") if settings.get("to_float32", True) else views
    mean, std = (
        np.array(settings[key], np.float32).reshape(-1, *[1] * inner_axes) for key in ("mean", "std")
    )
    dtype = np.float64 if views.dtype == np.float64 else np.float32
    tensor: NDArray[Any] = views.astype(dtype, order="C")
    try:
        tensor -= mean
        tensor /= std
    except ValueError as error:
        raise BinfeedError(
            f"The data_preprocessor has {len(mean)} means, {len(std)} deviations and the format_shape "
            f"{format_shape}, which do not fit the pipeline's {tensor_type(views.dtype, views.shape)}. "
            "Make them agree with FormatShape."
        ) from error
    return tensor


def _library_preprocessor(settings: Mapping[str, Any]) -> Preprocessor:
    import_mmaction_models()
    from mmaction.registry import MODELS

    failure = f"Cannot build the data_preprocessor {printable(settings['type'])}"
    with library_errors(failure, "Correct the config."), library_logs_hidden():
        module = MODELS.build(dict(settings)).eval()

    def preprocess(packed: Mapping[str, Any]) -> NDArray[Any]:
        with library_errors("The data_preprocessor fails on the pipeline's tensor", "Correct it."):
            batch = module({key: [value] for key, value in packed.items()}, training=False)
            return np.asarray(batch["inputs"][0].detach().numpy())

    return preprocess
