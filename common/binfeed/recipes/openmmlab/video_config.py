"""Reads an mmaction2 config, 0.x or 1.x, into plain data (`VideoConfig`) and into a set's recipe."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note
from binfeed.core.text import printable, some_names
from binfeed.recipes.openmmlab.config import (
    PHASES,
    Config,
    as_plain_data,
    custom_modules,
    dataset_of_phase,
    inner_datasets,
    section,
)
from binfeed.recipes.recipe import VIDEO

Generation = Literal["0.x", "1.x"]

VIDEOS, FRAMES, JOINED = "VideoDataset", "RawframeDataset", "ConcatDataset"
_PREFIX_KEYS = {VIDEOS: "video", FRAMES: "img"}
_DEFAULTS = {"modality": "RGB", "multi_class": False, "num_classes": None, "indices": None}
_DEFAULTS_BY_TYPE: dict[str, dict[str, Any]] = {
    VIDEOS: {"start_index": 0, "delimiter": " "},
    FRAMES: {"start_index": 1, "filename_tmpl": "img_{:05}.jpg", "with_offset": False},
}
_WITHOUT_EFFECT = {
    "type", "pipeline", "ann_file", "data_prefix", "data_root", "test_mode", "metainfo", "filter_cfg",
    "serialize_data", "lazy_init", "max_refetch", "sample_by_class", "power", "dynamic_length", "_scope_",
}  # fmt: skip

_RANDOM_IN_TRAINING = {"SampleFrames", "DenseSampleFrames", "UniformSample", "UniformSampleFrames"}
_AUGMENTATIONS = {"MultiScaleCrop", "ColorJitter", "ImgAug", "Imgaug"}


@dataclass(frozen=True, kw_only=True)
class VideoConfig:
    """The dataset, pipeline and preprocessor of one phase of an mmaction2 config, as picklable data.

    `dataset` has type, ann_file, prefix, modality, start_index and the like, with defaults filled in.
    A ConcatDataset has type, modality and its `datasets`. A user's own type keeps its `settings` too.
    `preprocessor` is None for 0.x, whose pipeline normalises. `averages_frames` says that the head takes the
    mean of the logits of all of a video's frames, whatever `average_clips` is.
    """

    name: str
    generation: Generation
    dataset: dict[str, Any]
    pipeline: list[dict[str, Any]]
    preprocessor: dict[str, Any] | None
    average_clips: str | None
    num_classes: int | None
    custom_imports: dict[str, Any] | None = None
    averages_frames: bool = False

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The datasets that have a list each."""
        return list(self.dataset.get("datasets") or [self.dataset])


class MisplacedError(BinfeedError):
    """The list or its videos are not where the config says. Each command has its own way to name them."""

    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(fault + remedy)
        self.fault = fault


def video_config(
    config: Config, *, phase: str = "test", ann_file: Path | None = None, data_root: Path | None = None
) -> VideoConfig:
    """Read one phase of an mmaction2 config, and refuse what binfeed cannot reproduce.

    `ann_file` replaces the config's list, and `data_root` the folder that the list's paths start from.
    """
    plain = as_plain_data(config.to_dict())
    key, settings = dataset_of_phase(plain, phase)
    if not (parts := list(inner_datasets(settings))):
        others = [name for name in PHASES if dataset_of_phase(plain, name)[1]]
        has = f"It has one for {' and '.join(others)}. " if others else ""
        raise BinfeedError(
            f"The config has no {phase} set: neither {phase}_dataloader.dataset nor data.{phase}. "
            f"{has}Give an mmaction2 config that has one."
        )
    generation: Generation = "0.x" if key.startswith("data.") else "1.x"
    if len(parts) > 1 and (ann_file or data_root):
        if not (ann_file and data_root):
            raise BinfeedError(
                f"{key} joins {len(parts)} datasets, each with a list and a folder. Give both --ann-file and "
                f"--data-root for one list in their place, or change each with --cfg-options."
            )
        parts = parts[:1]
    custom = custom_modules(config)
    allows_own_type = bool(custom) and generation == "1.x"
    datasets = [
        _read_dataset(part, key, generation, ann_file, data_root, any_type=allows_own_type) for part in parts
    ]
    joined = {"type": JOINED, "modality": datasets[0]["modality"], "datasets": datasets}
    model = section(plain, "model")
    head = section(model, "cls_head")
    averaging = head if generation == "1.x" else section(model, "test_cfg") or section(plain, "test_cfg")
    preprocessor = section(model, "data_preprocessor") or section(plain, "data_preprocessor")
    return VideoConfig(
        name=Path(config.filename or "config").stem,
        generation=generation,
        dataset=joined if len(datasets) > 1 else datasets[0],
        pipeline=_read_pipeline(parts, key),
        preprocessor={"type": "ActionDataPreprocessor", **preprocessor} if generation == "1.x" else None,
        average_clips=averaging.get("average_clips"),
        num_classes=head.get("num_classes") or head.get("video_classes") or datasets[0]["num_classes"],
        custom_imports=custom,
        averages_frames=head.get("type") == "TSNHead",
    )


def video_recipe(config: VideoConfig) -> dict[str, Any]:
    """Build the recipe that a video set or model stores.

    JSON that holds no paths. `mean` and `std` are in pixel values, in the tensor's channel order.
    """
    steps = {step["type"]: step for step in config.pipeline}
    normalising = steps.get("Normalize", {}) if config.preprocessor is None else config.preprocessor
    # Frames are decoded as RGB, so 1.x's to_rgb turns them into BGR.
    is_swapped = normalising.get("to_bgr" if config.preprocessor is None else "to_rgb")
    is_flow = config.dataset["modality"] == "Flow"
    recipe = {
        "kind": VIDEO,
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
    if config.averages_frames:
        recipe["averages_frames"] = True
    return {key: _as_json(value) for key, value in recipe.items()}


def random_steps(pipeline: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name the steps that are known to draw random numbers. Unknown steps are seeded too, but not named."""
    return [str(step["type"]) for step in pipeline if _is_random(str(step["type"]), step)]


def _is_random(kind: str, step: Mapping[str, Any]) -> bool:
    if kind in _RANDOM_IN_TRAINING:
        return bool(step.get("temporal_jitter")) or not step.get("test_mode")
    if kind == "Flip":
        return step.get("flip_ratio") not in (0, 1)
    return kind in _AUGMENTATIONS or kind.startswith("Random")


def _read_dataset(
    settings: Mapping[str, Any],
    key: str,
    generation: Generation,
    ann_file: Path | None,
    data_root: Path | None,
    *,
    any_type: bool,
) -> dict[str, Any]:
    """Give one dataset's settings with paths resolved and defaults filled in."""
    kind = str(settings.get("type"))
    if kind not in _PREFIX_KEYS and not any_type:
        raise BinfeedError(
            f"{key}.type is {printable(kind)}. binfeed reads {VIDEOS}, {FRAMES} and, in a 1.x config, a type "
            "from custom_imports; not poses, audio, text, detection or localisation. "
            "Give a config for action recognition from RGB or flow."
        )
    root, prefixes = settings.get("data_root") or "", settings.get("data_prefix") or ""
    prefix_key = _PREFIX_KEYS.get(kind) or next(iter(prefixes if isinstance(prefixes, dict) else ()), "video")
    prefix = prefixes.get(prefix_key) if isinstance(prefixes, dict) else prefixes
    if prefix is None and not data_root:
        raise BinfeedError(f"{key}.data_prefix has no {prefix_key}, which a {kind} needs. Add it.")
    listed = settings.get("ann_file") or ""
    places = {
        "ann_file": str(ann_file or (listed and _local_path(root, listed, f"{key}.ann_file"))),
        "prefix": str(data_root or _local_path(root, prefix, f"{key}.data_prefix")),
    }
    if generation == "0.x" and os.path.isdir(places["prefix"]):
        places["prefix"] = os.path.realpath(places["prefix"])
    defaults = _DEFAULTS | _DEFAULTS_BY_TYPE.get(kind, {})
    dataset = {
        "type": kind,
        **places,
        **{name: settings.get(name, value) for name, value in defaults.items()},
    }
    if kind not in _PREFIX_KEYS:
        own = {**settings, "pipeline": [], "ann_file": os.path.abspath(places["ann_file"])}
        if data_root:
            own["data_prefix"] = {**section(settings, "data_prefix"), prefix_key: os.path.abspath(data_root)}
        return {**dataset, "settings": own}
    if unknown := sorted(settings.keys() - defaults.keys() - _WITHOUT_EFFECT):
        raise BinfeedError(
            f"{key} has {some_names(unknown)}, which a {kind} does not take. Check the spelling."
        )
    return dataset


def _local_path(root: object, path: object, key: str) -> str:
    if not (isinstance(root, str) and isinstance(path, str)):
        raise BinfeedError(f"{key} is {printable(path)}, which is not a path. Give one, in quotes.")
    if "://" in root + path:
        raise MisplacedError(
            f"{key} is remote: {printable(os.path.join(root, path))}. binfeed downloads nothing. ",
            "Name a local copy with --ann-file and --data-root.",
        )
    return os.path.join(root, path)


def _read_pipeline(parts: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    steps = parts[0].get("pipeline")
    is_list = isinstance(steps, list | tuple) and all(isinstance(s, dict) and "type" in s for s in steps)
    if not (steps and is_list):
        raise BinfeedError(f"{key}.pipeline must be a list of steps, each a dict with a type. Correct it.")
    if any(part.get("pipeline") != steps for part in parts):
        raise BinfeedError(f"{key} joins datasets with different pipelines. Give a config for each.")
    if remote := [step for step in steps if step.get("io_backend", "disk") != "disk"]:
        note(
            f"{printable(remote[0]['type'])} names the io_backend {printable(remote[0]['io_backend'])}. "
            "binfeed reads the same paths from disk."
        )
        steps = [{**step, "io_backend": "disk"} if step in remote else step for step in steps]
    return list(steps)


def _as_json(value: Any) -> Any:
    """Convert a value to one that is unchanged by being written as JSON and read again."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else getattr(value, "__qualname__", str(value))
