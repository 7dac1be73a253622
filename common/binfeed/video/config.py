"""What binfeed needs of an mmaction2 config, 0.x or 1.x, as plain data and as a recipe."""

import math
import os
import random
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, warn
from binfeed.core.text import printable, some_names
from binfeed.openmmlab.config import custom_modules

_SAMPLERS = {"SampleFrames", "DenseSampleFrames", "UniformSample", "UniformSampleFrames"}
_AUGMENTATIONS = {"MultiScaleCrop", "ColorJitter", "ImgAug", "Imgaug"}


def random_steps(pipeline: Sequence[Mapping[str, Any]]) -> list[str]:
    """The types of mmaction2's steps that are known to draw. Others are seeded all the same."""
    return [str(step["type"]) for step in pipeline if _is_random(str(step["type"]), step)]


def _is_random(kind: str, step: Mapping[str, Any]) -> bool:
    if kind in _SAMPLERS:
        return bool(step.get("temporal_jitter")) or not step.get("test_mode")
    if kind == "Flip":
        return step.get("flip_ratio") not in (0, 1)
    return kind in _AUGMENTATIONS or kind.startswith("Random")


@contextmanager
def seeded(info: Mapping[str, Any], purpose: str) -> Iterator[None]:
    """Seed the global generators by the video's name alone, so that order, worker and folder do not count."""
    name = os.path.basename(os.path.normpath(info.get("filename") or info.get("frame_dir") or ""))
    seed = zlib.crc32(os.fsencode(f"{purpose}/{name}/{info.get('offset', 0)}"))
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


if TYPE_CHECKING:
    from mmengine import Config

Generation = Literal["0.x", "1.x"]

VIDEOS, FRAMES, JOINED = "VideoDataset", "RawframeDataset", "ConcatDataset"

_PHASES = ("train", "val", "test")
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


class MisplacedError(BinfeedError):
    """The list or its videos are not where the config says. Each command has its own way to name them."""

    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(fault + remedy)
        self.fault = fault


@dataclass(frozen=True, kw_only=True)
class VideoConfig:
    """`dataset` has type, ann_file, prefix, modality, start_index and the like, with defaults filled in.

    A ConcatDataset has type, modality and its `datasets`. A user's own type keeps its `settings` too.
    `preprocessor` is None for 0.x, whose pipeline normalises.
    """

    name: str
    generation: Generation
    dataset: dict[str, Any]
    pipeline: list[dict[str, Any]]
    preprocessor: dict[str, Any] | None
    average_clips: str | None
    num_classes: int | None
    custom_imports: dict[str, Any] | None = None

    @property
    def parts(self) -> list[dict[str, Any]]:
        """The datasets that have a list each."""
        return list(self.dataset.get("datasets") or [self.dataset])


def is_video_config(config: "Config") -> bool:
    """Whether the config is mmaction2's rather than mmpretrain's."""
    if scope := config.get("default_scope"):
        return bool(scope == "mmaction")
    plain = _plain(config.to_dict())
    if "Recognizer" in str(_section(plain, "model").get("type")) or "videos_per_gpu" in _section(
        plain, "data"
    ):
        return True
    datasets = (part for phase in _PHASES for part in _unwrapped(_dataset_of(plain, phase)[1]))
    return any(part.get("type") in _PREFIX_KEYS for part in datasets)


def video_config(
    config: "Config", *, phase: str = "test", ann_file: Path | None = None, data_root: Path | None = None
) -> VideoConfig:
    """`ann_file` replaces the config's list, and `data_root` the folder that the list's paths start from."""
    plain = _plain(config.to_dict())
    key, settings = _dataset_of(plain, phase)
    if not (parts := list(_unwrapped(settings))):
        others = [name for name in _PHASES if _dataset_of(plain, name)[1]]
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
    is_open = bool(custom) and generation == "1.x"
    datasets = [_dataset(part, key, generation, ann_file, data_root, any_type=is_open) for part in parts]
    joined = {"type": JOINED, "modality": datasets[0]["modality"], "datasets": datasets}
    model = _section(plain, "model")
    head = _section(model, "cls_head")
    averaging = head if generation == "1.x" else _section(model, "test_cfg") or _section(plain, "test_cfg")
    preprocessor = _section(model, "data_preprocessor") or _section(plain, "data_preprocessor")
    return VideoConfig(
        name=Path(config.filename or "config").stem,
        generation=generation,
        dataset=joined if len(datasets) > 1 else datasets[0],
        pipeline=_pipeline(parts, key, phase),
        preprocessor={"type": "ActionDataPreprocessor", **preprocessor} if generation == "1.x" else None,
        average_clips=averaging.get("average_clips"),
        num_classes=head.get("num_classes") or head.get("video_classes") or datasets[0]["num_classes"],
        custom_imports=custom,
    )


def _plain(value: Any) -> Any:
    """Types get their short names. Tuples stay tuples, since mmaction2 tells them from lists."""
    if isinstance(value, Mapping):
        plain = {key: _plain(item) for key, item in value.items()}
        if isinstance(kind := plain.get("type"), type):
            kind = plain["type"] = f"{kind.__module__}.{kind.__name__}"
        if isinstance(kind, str) and kind.startswith(("mmaction.", "mmengine.dataset.")):
            plain["type"] = kind.rpartition(".")[2]
        return plain
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key)
    return section if isinstance(section, dict) else {}


def _dataset_of(config: Mapping[str, Any], phase: str) -> tuple[str, Any]:
    if settings := _section(config, f"{phase}_dataloader").get("dataset"):
        return f"{phase}_dataloader.dataset", settings
    return f"data.{phase}", _section(config, "data").get(phase)


def _unwrapped(settings: Any) -> Iterator[dict[str, Any]]:
    if isinstance(settings, list | tuple):
        for part in settings:
            yield from _unwrapped(part)
    elif isinstance(settings, dict) and settings.get("type") in (JOINED, "RepeatDataset"):
        yield from _unwrapped(settings.get("datasets") or settings.get("dataset"))
    elif isinstance(settings, dict):
        yield settings


def _dataset(
    settings: Mapping[str, Any],
    key: str,
    generation: Generation,
    ann_file: Path | None,
    data_root: Path | None,
    *,
    any_type: bool,
) -> dict[str, Any]:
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
        "ann_file": str(ann_file or (listed and _place(root, listed, f"{key}.ann_file"))),
        "prefix": str(data_root or _place(root, prefix, f"{key}.data_prefix")),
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
            own["data_prefix"] = {**_section(settings, "data_prefix"), prefix_key: os.path.abspath(data_root)}
        return {**dataset, "settings": own}
    if unknown := sorted(settings.keys() - defaults.keys() - _WITHOUT_EFFECT):
        raise BinfeedError(
            f"{key} has {some_names(unknown)}, which a {kind} does not take. Check the spelling."
        )
    return dataset


def _place(root: object, path: object, key: str) -> str:
    if not (isinstance(root, str) and isinstance(path, str)):
        raise BinfeedError(f"{key} is {printable(path)}, which is not a path. Give one, in quotes.")
    if "://" in root + path:
        raise MisplacedError(
            f"{key} is remote: {printable(os.path.join(root, path))}. binfeed downloads nothing. ",
            "Name a local copy with --ann-file and --data-root.",
        )
    return os.path.join(root, path)


def _pipeline(parts: list[dict[str, Any]], key: str, phase: str) -> list[dict[str, Any]]:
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
    if phase != "train" and (names := random_steps(steps)):
        warn(
            f"{key}.pipeline draws random numbers, in {some_names(names)}. binfeed seeds them by each "
            "video's name, so its own runs agree, but mmaction2 draws others. A sampler needs test_mode=True."
        )
    return list(steps)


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
