"""Turns images into tensors with an mmpretrain config's own validation pipeline and data preprocessor."""

import json
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.errors import BinfeedError, BrokenSampleError, library_fault
from binfeed.core.extras import import_cv2
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import tensor_type
from binfeed.recipes.openmmlab.config import (
    Config,
    custom_modules,
    import_custom_modules,
    library_errors,
    type_name,
    without_multimodal,
)
from binfeed.recipes.recipe import MMPRETRAIN

_LOADER = "LoadImageFromFile"
_RANDOM_STEP = re.compile("Rand|AutoAugment|Jitter|Lighting")
_PROBE_SIZES = ((375, 500), (500, 333))
_ARRAY_DATASETS = {
    "CIFAR10": (32, 32, 3),
    "CIFAR100": (32, 32, 3),
    "MNIST": (28, 28),
    "FashionMNIST": (28, 28),
}
_PREPROCESSOR_KEYS = ("type", "pad_size_divisor", "pad_value")


class MmpretrainPipeline:
    """A config's validation steps and data preprocessor, built by mmpretrain and ready to run.

    `recipe` is the JSON for a set or a model, and `loader` the step that decodes a file, if there is one.
    Images may be rendered from several threads at once.
    """

    def __init__(self, config: Config) -> None:
        self.versions = mmpretrain_versions()
        self._config = config
        self._name = Path(config.filename or "config").stem
        steps = _validation_steps(config, self._name)
        # As mmengine's Runner decides it.
        settings = (config.get("model") or {}).get("data_preprocessor") or config.get("data_preprocessor")
        settings = {"type": "ClsDataPreprocessor", **(settings or {})}
        with library_logs_hidden():
            self._build(steps, settings)
            self.sample_shape = self._probed_shape(type_name(_validation_dataset(config)))
        self.recipe = _recipe(self._name, steps, settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_pipeline, (custom_modules(self._config), self._config)

    def _build(self, steps: list[dict[str, Any]], preprocessor: dict[str, Any]) -> None:
        failure = f"mmpretrain cannot build the validation pipeline of {self._name}"
        with library_errors(failure, "Correct the config."):
            from mmengine import DefaultScope
            from mmpretrain.registry import MODELS, TRANSFORMS

            without_multimodal("mmpretrain")
            with DefaultScope.overwrite_default_scope("mmpretrain"):
                built = [TRANSFORMS.build(step) for step in steps]
                self._preprocessor = MODELS.build(preprocessor)
        # A dataset that holds its images in arrays, such as CIFAR, has no step that loads them.
        self.loader: Any = built.pop(0) if type_name(steps[0]) == _LOADER else None
        self._steps = built

    def _probed_shape(self, dataset_type: str) -> tuple[int, ...]:
        """Find the tensor's shape by running the pipeline on blank pictures."""
        if self.loader:
            channels = () if self.loader.color_type.startswith("grayscale") else (3,)
            probes = [(*size, *channels) for size in _PROBE_SIZES]
        elif dataset_type in _ARRAY_DATASETS:
            probes = [_ARRAY_DATASETS[dataset_type]]
        else:
            raise BinfeedError(
                f"The validation pipeline of {self._name} does not begin with {_LOADER}, so the size of its "
                "images is unknown. Give a config whose dataset loads images from files."
            )
        try:
            shapes = {self.render(np.zeros(probe, np.uint8), "blank.jpg").shape for probe in probes}
        except BrokenSampleError as error:
            raise BinfeedError(f"On a blank picture, {error}. Correct {self._name}.") from error
        if len(shapes) > 1:
            raise BinfeedError(
                f"The validation pipeline of {self._name} gives a shape that depends on the picture "
                f"({' or '.join(sorted(tensor_type('', shape) for shape in shapes))}). "
                "End it with a crop, or a resize to a fixed size."
            )
        return shapes.pop()

    def render(self, pixels: NDArray[Any], path: str) -> NDArray[np.float32]:
        """Run decoded pixels through the remaining steps and the data preprocessor."""
        size = pixels.shape[:2]
        pixels = pixels.astype(np.float32) if self.loader and self.loader.to_float32 else pixels
        results: dict[str, Any] = {"img": pixels, "img_path": path, "img_shape": size, "ori_shape": size}
        try:
            for step in self._steps:
                results = step(results)
            batch = self._preprocessor({"inputs": results["inputs"][None]}, training=False)
            return np.asarray(batch["inputs"][0].numpy())
        except MemoryError:
            raise
        except Exception as error:
            raise BrokenSampleError("unreadable", f"the pipeline fails: {library_fault(error)}") from error


def mmpretrain_versions() -> dict[str, str]:
    """Give the versions of the libraries that could change a set's bytes."""
    opencv = str(import_cv2("An mmpretrain pipeline").__version__)
    return {"opencv": opencv, **{name: version(name) for name in ("mmpretrain", "pillow")}}


def validation_phase(config: Config) -> str:
    """Choose the phase to read: "val", or "test" in a config that has only a test set."""
    return "test" if config.get("test_dataloader") and not config.get("val_dataloader") else "val"


def _unpickle_pipeline(modules: Mapping[str, Any] | None, config: Config) -> MmpretrainPipeline:
    with library_logs_hidden():
        import_custom_modules(modules)
    return MmpretrainPipeline(config)


def _validation_dataset(config: Config) -> dict[str, Any]:
    loader = config.get(f"{validation_phase(config)}_dataloader")
    return dict((loader and loader.to_dict().get("dataset")) or {})


def _validation_steps(config: Config, name: str) -> list[dict[str, Any]]:
    pipelines = list(_inner_pipelines(_validation_dataset(config)))
    if not pipelines:
        way_out = "Give an mmpretrain config that has one."
        if "data" in config:
            way_out = "It has `data`, as configs of mmcls 0.x do. Give the model's config for mmpretrain 1.x."
        raise BinfeedError(f"{name} has no val_dataloader.dataset.pipeline. {way_out}")
    if any(pipeline != pipelines[0] for pipeline in pipelines):
        raise BinfeedError(f"The validation datasets of {name} have different pipelines. Keep one of them.")
    if random := [kind for kind in map(type_name, pipelines[0]) if _RANDOM_STEP.search(kind)]:
        raise BinfeedError(
            f"The validation pipeline of {name} has {random[0]}, so each run would give other bytes. "
            "Take that step out."
        )
    return pipelines[0]


def _inner_pipelines(dataset: Any) -> Iterator[list[dict[str, Any]]]:
    """Yield the pipeline of each dataset, looking inside wrappers such as ConcatDataset."""
    if isinstance(dataset, dict):
        if dataset.get("pipeline"):
            yield list(dataset["pipeline"])
        for inner in (dataset.get("dataset"), *(dataset.get("datasets") or ())):
            yield from _inner_pipelines(inner)


def _recipe(name: str, steps: list[dict[str, Any]], preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Build the recipe to store, folding each Normalize step and the preprocessor into one mean and std."""
    stages = [*(step for step in steps if type_name(step) == "Normalize"), preprocessor]
    mean, std = np.zeros(1), np.ones(1)
    # Files are loaded as BGR, and arrays hold RGB.
    is_rgb = type_name(steps[0]) != _LOADER
    is_rgb ^= sum(bool(step.get("to_rgb")) for step in steps if type_name(step) == "NumpyToPIL") % 2 == 1
    is_rgb ^= sum(bool(step.get("to_bgr")) for step in steps if type_name(step) == "PILToNumpy") % 2 == 1
    for stage in stages:
        if stage.get("to_rgb", stage is not preprocessor):  # Normalize turns unless it is told not to
            mean, std, is_rgb = mean[::-1], std[::-1], not is_rgb
        if stage.get("mean") is not None:
            mean, std = mean + np.array(stage["mean"]) * std, std * np.array(stage["std"])
    recipe = {
        "kind": MMPRETRAIN,
        "name": name,
        "pipeline": steps,
        "preprocessor": {key: preprocessor[key] for key in _PREPROCESSOR_KEYS if key in preprocessor},
        "mean": mean.tolist(),
        "std": std.tolist(),
        "channel_order": "rgb" if is_rgb else "bgr",
    }
    return dict(json.loads(json.dumps(recipe, default=lambda value: getattr(value, "__name__", str(value)))))
