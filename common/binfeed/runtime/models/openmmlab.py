"""A model that an mmaction2 or mmpretrain config describes: its settings, its recipe and its input."""

import copy
import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from binfeed.core.errors import BinfeedError, UsageError, library_fault
from binfeed.core.extras import require_extra
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import tensor_type
from binfeed.recipes.openmmlab.config import (
    is_config,
    is_video_config,
    load_config,
    require_mmaction,
    type_name,
)
from binfeed.recipes.recipe import ConfigRecipe
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.model import Kind, Model, ModelOptions, names_a_file
from binfeed.runtime.models.torch_model import WEIGHTS_OPTIONS, TorchModel, weights_fields

if TYPE_CHECKING:
    from mmengine import Config

    from binfeed.recipes.openmmlab.video_config import VideoConfig

_RECOGNIZERS = ("Recognizer2D", "Recognizer3D")
_CLASSIFIERS = ("ImageClassifier", "TimmClassifier")
_SHIPPED_NAME = re.compile(r"_\d+xb\d+")  # GPUs x batch: a mistyped config gets its close matches
_DEFINES_CODE = re.compile(rb"^(class|def) ", re.MULTILINE)
_PROBE_VIDEOS = ((300, 256, 340), (120, 360, 270))  # frames, height, width


@dataclass(frozen=True, kw_only=True)
class ConfigModel(TorchModel):
    """The model of a config. `settings` build it in the 1.x library, and `digest` changes with its graph."""

    recipe: ConfigRecipe
    settings: dict[str, Any]
    digest: str

    description = "an OpenMMLab config"

    @property
    def short_name(self) -> str:
        return self.recipe.name

    @property
    def config_name(self) -> str:
        return self.name

    @property
    def structure(self) -> object:
        return self.digest

    def build(self) -> Any:
        from binfeed.runtime.models.openmmlab_module import build_from_config

        return build_from_config(self.recipe, self.settings, self.options)


def _claims(name: str) -> bool:
    return is_config(name) or (bool(_SHIPPED_NAME.search(name)) and not names_a_file(name))


def _find(name: str, options: ModelOptions) -> Model:
    if name.endswith(".py") and os.path.isfile(name) and _DEFINES_CODE.search(Path(name).read_bytes()):
        hint = f" If it defines a module of your own, name its class or function, as in {name}:Net."
    else:
        hint = ""
    if options.checkpoint is None and not options.untrained:
        raise UsageError(
            f"{name} is a config, which has no weights. Pass --checkpoint FILE, or --untrained to time it."
            + hint
        )
    require_extra("timm", "A model from a config")
    try:
        config = load_config(name, options.cfg_options)
    except BinfeedError as error:
        raise type(error)(f"{error}{hint}") from error
    settings = copy.deepcopy(config.to_dict().get("model"))
    if not isinstance(settings, dict):
        raise BinfeedError(
            f"{name} has no model. Give the config that the checkpoint was trained with.{hint}"
        )
    is_video = is_video_config(config)
    known = _RECOGNIZERS if is_video else _CLASSIFIERS
    if (kind := type_name(settings)) not in known:
        raise BinfeedError(
            f"The model of {name} is a {kind}, and binfeed builds only {' and '.join(known)}. "
            "Export it to ONNX with its own tools, and give that file to bench."
        )
    stored, shape = _video_input(config, settings) if is_video else _image_input(config)
    _remove_downloads(settings)
    recipe = ConfigRecipe.from_json(json.loads(json.dumps(stored)))
    assert recipe is not None
    library = "mmaction2" if is_video else "mmpretrain"
    decisive = [settings, stored, shape, _custom_code(config), version("mmengine"), version(library)]
    digest = hashlib.sha256(repr(decisive).encode()).hexdigest()
    return ConfigModel(
        name=name,
        recipe=recipe,
        task="classification" if is_video or settings.get("head", kind == "TimmClassifier") else "embedding",
        library=library,
        sample_shape=shape,
        settings=settings,
        digest=digest,
        has_own_code=bool(_custom_code(config)),
        **weights_fields(digest, options),
    )


def _is_shipped(name: str) -> bool:
    return not (names_a_file(name) or name.endswith(".py"))


KIND = Kind(ConfigModel.description, _claims, _find, WEIGHTS_OPTIONS | {"cfg_options"}, _is_shipped)


def _image_input(config: "Config") -> tuple[dict[str, Any], tuple[int, ...]]:
    from binfeed.recipes.openmmlab.image_pipeline import MmpretrainPipeline

    pipeline = MmpretrainPipeline(config)
    return pipeline.recipe, pipeline.sample_shape


def _video_input(config: "Config", settings: dict[str, Any]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Give the recipe and the input's shape, and rewrite a 0.x model's `settings` for 1.x."""
    from binfeed.recipes.openmmlab.video_config import video_config, video_recipe

    require_mmaction("An mmaction2 model")
    video = video_config(config)
    if not settings.get("cls_head"):
        raise BinfeedError(f"The model of {video.name} has no cls_head. Give a config that scores classes.")
    test_settings = dict(settings.get("test_cfg") or config.get("test_cfg") or {})
    # The views are averaged outside the model, and max_testing_views only splits one video's work.
    for key in ("average_clips", "max_testing_views"):
        test_settings.pop(key, None)
    settings.update(test_cfg=test_settings or None, train_cfg=None)
    shapes = {_video_shape(video, *probe) for probe in _PROBE_VIDEOS}
    if len(shapes) > 1:
        raise BinfeedError(
            f"The test pipeline of {video.name} gives a shape that depends on the video "
            f"({' or '.join(sorted(tensor_type('', shape) for shape in shapes))}). "
            "Give it a fixed number of clips and a crop."
        )
    [shape] = shapes
    return video_recipe(video) | {"views": shape[0]}, shape


def _video_shape(video: "VideoConfig", frames: int, height: int, width: int) -> tuple[int, ...]:
    """Run the pipeline on a blank video in memory, so that no dataset is needed."""
    from binfeed.recipes.openmmlab.legacy_steps import legacy_step
    from binfeed.recipes.openmmlab.video_pipeline import ReferenceRenderer
    from binfeed.recipes.openmmlab.video_steps import library_step

    steps = [step for step in video.pipeline if not step["type"].endswith("Init")]
    decoder = next((place for place, step in enumerate(steps) if step["type"].endswith("Decode")), None)
    if decoder is None:
        raise BinfeedError(f"The test pipeline of {video.name} decodes no frames. Give one for RGB or flow.")
    build = legacy_step if video.generation == "0.x" else library_step
    first_steps = [*map(build, steps[:decoder]), library_step({"type": "ArrayDecode"})]
    renderer = ReferenceRenderer(replace(video, pipeline=steps[decoder + 1 :]))
    info: Any = {
        "array": np.broadcast_to(np.zeros((height, width, 3), np.uint8), (frames, height, width, 3)),
        "modality": video.dataset.get("modality", "RGB"),
        "total_frames": frames,
        "avg_fps": 30.0,
        "start_index": 0,
        "label": 0,
    }
    fault = f"The test pipeline of {video.name} fails on a blank video, so the model's input is unknown"
    with failing_as(fault, "Correct the pipeline.", library_fault):  # a sampler may be the user's own
        with library_logs_hidden():
            for step in first_steps:
                info = step(info)
        del info["array"]
        if info["modality"] == "Flow" and video.generation == "1.x":  # its RawFrameDecode pairs x with y
            info["imgs"] = [
                np.dstack(pair) for pair in zip(info["imgs"][::2], info["imgs"][1::2], strict=True)
            ]
        return renderer.render(info).shape


def _remove_downloads(settings: Any) -> None:
    """Drop whatever a backbone would fetch to start training from, since the checkpoint replaces it."""
    if isinstance(settings, dict):
        kind = str(settings.get("type"))
        if kind.startswith("torchvision."):
            trained = any([settings.pop("pretrained", None), settings.pop("weights", None)])
            if trained and kind.endswith(("googlenet", "inception_v3")):
                settings.setdefault("transform_input", True)  # as torchvision does for trained weights
        if settings.get("pretrained"):
            settings["pretrained"] = False if settings["pretrained"] is True else None
        for key in ("init_cfg", "checkpoint_path"):
            settings.pop(key, None)
        settings = list(settings.values())
    for part in settings if isinstance(settings, list | tuple) else ():
        _remove_downloads(part)


def _custom_code(config: "Config") -> list[bytes]:
    """Read the source of the packages that the config imports, so that an edit gives a new export."""
    names = (config.get("custom_imports") or {}).get("imports") or ()
    packages = {name.partition(".")[0] for name in ([names] if isinstance(names, str) else names)}
    packages -= {"mmaction", "mmpretrain", "mmcv", "mmengine"}
    modules = [module for name, module in sorted(sys.modules.items()) if name.partition(".")[0] in packages]
    files = [Path(getattr(module, "__file__", None) or "") for module in modules]
    return [file.read_bytes() for file in files if file.suffix == ".py" and file.is_file()]
