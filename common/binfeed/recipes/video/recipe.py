"""A video config as the recipe in a set's manifest, or in an ONNX file's metadata."""

import math
from collections.abc import Mapping
from typing import Any

from binfeed.datasets.video.config import VideoConfig


def video_recipe(config: VideoConfig) -> dict[str, Any]:
    """JSON that holds no paths. `mean` and `std` are in pixel values, in the tensor's channel order."""
    steps = {step["type"]: step for step in config.pipeline}
    normalising = steps.get("Normalize", {}) if config.preprocessor is None else config.preprocessor
    # Frames are decoded as RGB, so 1.x's to_rgb turns them into BGR.
    is_swapped = normalising.get("to_bgr" if config.preprocessor is None else "to_rgb")
    is_flow = config.dataset["modality"] == "Flow"
    recipe = {
        "kind": "video",
        "name": config.name,
        "generation": config.generation,
        "modality": config.dataset["modality"],
        "pipeline": config.pipeline,
        "preprocessor": config.preprocessor,
        "average_clips": config.average_clips,
        "mean": normalising.get("mean"),
        "std": normalising.get("std"),
        "channel_order": "flow" if is_flow else "BGR" if is_swapped else "RGB",
        "format": steps.get("FormatShape", {}).get("input_format"),
    }
    return {key: _as_json(value) for key, value in recipe.items()}


def _as_json(value: Any) -> Any:
    """Equal to itself after a trip through a file."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else getattr(value, "__qualname__", str(value))
