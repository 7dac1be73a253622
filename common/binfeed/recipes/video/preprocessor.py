"""What a 1.x model's data preprocessor does to one video's tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.errors import BinfeedError
from binfeed.openmmlab import import_mmaction_models, library_fault, library_output_hidden
from binfeed.text import printable, tensor_type

Preprocessor = Callable[[Mapping[str, Any]], NDArray[Any]]
"""Takes what the pipeline packed."""

_USUAL_SETTINGS = {"type", "mean", "std", "to_rgb", "to_float32", "blending", "format_shape", "_scope_"}


def build_preprocessor(settings: Mapping[str, Any]) -> Preprocessor:
    """The usual one is done in numpy, since importing mmaction2's models takes seconds in each worker."""
    is_usual = (
        settings["type"] == "ActionDataPreprocessor"
        and settings.keys() <= _USUAL_SETTINGS
        and settings.get("format_shape", "NCHW") in ("NCHW", "NCTHW")
        and (settings.get("mean") is None or settings.get("std") is not None)
    )
    if is_usual:
        return lambda packed: _as_action_preprocessor(np.asarray(packed["inputs"].numpy()), settings)
    return _from_library(settings)


def _as_action_preprocessor(views: NDArray[Any], settings: Mapping[str, Any]) -> NDArray[Any]:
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


def _from_library(settings: Mapping[str, Any]) -> Preprocessor:
    import_mmaction_models()
    from mmaction.registry import MODELS

    try:
        with library_output_hidden():
            module = MODELS.build(dict(settings)).eval()
    except Exception as error:
        raise BinfeedError(
            f"Cannot build the data_preprocessor {printable(settings['type'])}: {library_fault(error)}. "
            "Correct the config."
        ) from error

    def preprocess(packed: Mapping[str, Any]) -> NDArray[Any]:
        try:
            batch = module({key: [value] for key, value in packed.items()}, training=False)
            return np.asarray(batch["inputs"][0].detach().numpy())
        except Exception as error:
            raise BinfeedError(
                f"The data_preprocessor fails on the pipeline's tensor: {library_fault(error)}. Correct it."
            ) from error

    return preprocess
