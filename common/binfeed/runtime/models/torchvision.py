"""torchvision's models, as `torchvision:NAME` or `torchvision:NAME.WEIGHTS`."""

import difflib
import inspect
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from binfeed.core.decoding import DETECTION
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.progress import note
from binfeed.recipes.catalog import BY_NAME, TORCHVISION_PREFIX, crop_for
from binfeed.recipes.recipe import ImageRecipe, steps_of_mode
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.model import Kind, Model, ModelOptions
from binfeed.runtime.models.torch_model import MODULE_OPTIONS, TorchModel, weights_fields

_ANSWER_WITHIN_S = 10
_RENORMALISING = ("googlenet", "inception_v3")
_DETECTOR_SIZES = {
    "ssd300_vgg16": (300, 300),
    "ssdlite320_mobilenet_v3_large": (320, 320),
    "fasterrcnn_mobilenet_v3_large_320_fpn": (320, 640),
}
_USUAL_DETECTOR_SIZE = (800, 1333)  # min_size and max_size
_MEAN_PIXEL = (124, 116, 104)  # torchvision pads with zeros after normalising


@dataclass(frozen=True, kw_only=True)
class TorchvisionModel(TorchModel):
    """A torchvision model. `published` is the member of its enum of weights, which also gives the recipe."""

    architecture: str
    published: Any
    has_own_code: bool = False

    description = "a torchvision model"

    def build(self) -> Any:
        module = self._with_weights()
        if hasattr(module, "aux_classifier"):  # a segmenter's second head is only for training
            module.aux_classifier = None
        return module

    def _with_weights(self) -> Any:
        if self.untrained:
            return self._create()
        if self.options.checkpoint is None:
            return self._create(weights=self.published)
        from binfeed.runtime.models.checkpoint import load_weights, read_weights

        module = self._create()
        weights = read_weights(self.options, module)
        head, own = [each for each in module.named_parameters() if each[1].ndim > 1][-1]
        if self.task != DETECTION and (stored := weights.get(head, own)).ndim and len(stored) != len(own):
            module = self._create(num_classes=len(stored))
        needs_head = hasattr(module, "aux_classifier") and any(key.startswith("aux_cl") for key in weights)
        arguments = "aux_loss=True" if needs_head else ""
        load_weights(module, weights, self.name, self.options.checkpoint, arguments)
        return module

    def _create(self, **arguments: Any) -> Any:
        from torchvision import models

        builder = models.get_model_builder(self.architecture)
        if "weights_backbone" in inspect.signature(builder).parameters:
            arguments["weights_backbone"] = None  # or it would be downloaded
        if self.architecture.startswith("vit_") and "weights" not in arguments:  # which would set it
            arguments["image_size"] = self.published.transforms().crop_size[0]
        return builder(**arguments | self.options.arguments)


@dataclass(frozen=True, kw_only=True)
class TorchvisionDetector(TorchvisionModel):
    """A detector, whose steps depend on the data, so that no check on noise could prove an export."""

    forms = frozenset({"torch"})
    description = "a torchvision detector"


def _find(name: str, options: ModelOptions) -> Model:
    require_extra("timm", f"The model {name}")
    if refused := [key for key in options.arguments if key.startswith(("weights", "pretrained"))]:
        raise BinfeedError(f"--model-kwargs cannot set {refused[0]}. Name them, as in {name}.IMAGENET1K_V1.")
    architecture, _, tag = name.removeprefix(TORCHVISION_PREFIX).partition(".")
    architecture = architecture.lower()
    published = _published_weights(architecture, tag.upper() or "DEFAULT")
    name = f"{TORCHVISION_PREFIX}{architecture}.{published.name}"
    if options.checkpoint and architecture in _RENORMALISING and "transform_input" not in options.arguments:
        raise BinfeedError(
            f"{options.checkpoint} does not say whether {architecture} normalises its input again. Pass "
            "--model-kwargs transform_input=True if it was tuned from the published weights, for which "
            "torchvision sets that, and otherwise transform_input=False."
        )
    fields = {"name": name, "library": "torchvision", "architecture": architecture, "published": published}
    fields |= weights_fields(name, options, lambda: [_fetch(name, published.url)])
    if type(published).__module__.startswith("torchvision.models.detection"):
        has_own_classes = options.checkpoint or "num_classes" in options.arguments
        return TorchvisionDetector(
            recipe=_detector_recipe(name, architecture, options),
            task=DETECTION,
            decoder="boxes",
            class_names=() if has_own_classes else tuple(published.meta["categories"]),
            **fields,
        )
    return TorchvisionModel(
        recipe=_recipe(name, published.transforms()),
        task="classification" if hasattr(published.transforms(), "crop_size") else "segmentation",
        **fields,
    )


KIND = Kind(
    TorchvisionModel.description,
    lambda name: name.startswith(TORCHVISION_PREFIX),
    _find,
    MODULE_OPTIONS,
    lambda name: True,
)


def _published_weights(architecture: str, tag: str) -> Any:
    from torchvision import models

    names = [
        name for kind in (models, models.segmentation, models.detection) for name in models.list_models(kind)
    ]
    if architecture in names:
        members = models.get_model_weights(architecture).__members__
        if tag not in members:
            raise BinfeedError(
                f"torchvision's {architecture} has no weights {tag}. Use {', '.join(members)}."
            )
        return members[tag]
    if architecture in models.list_models():
        raise BinfeedError(
            f"torchvision's {architecture} is no float model from images to scores, maps or boxes. "
            "Wrap it in a module that is, and name that as FILE.py:NAME."
        )
    close = difflib.get_close_matches(architecture, names, n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "torchvision.models.list_models() lists them."
    raise BinfeedError(f"torchvision has no model {architecture!r}. {hint}")


def _recipe(name: str, transforms: Any) -> ImageRecipe:
    """Give the recipe that equals `weights.transforms()` on Pillow's images."""
    [resized] = transforms.resize_size
    [side] = getattr(transforms, "crop_size", [resized])
    if not hasattr(transforms, "crop_size"):
        note(
            f"A batch has one shape, so {name} gets the central {side} x {side} of what torchvision gives it."
        )
    return ImageRecipe(
        name=name,
        model=name,
        size=(side, side),
        crop=crop_for(side, resized),
        interpolation=transforms.interpolation.value,
        mean=tuple(transforms.mean),
        std=tuple(transforms.std),
    )


def _detector_recipe(name: str, architecture: str, options: ModelOptions) -> ImageRecipe:
    """Give RGB from 0 to 1, which a detector normalises, at a size that its own resizing leaves alone."""
    size = _DETECTOR_SIZES.get(architecture, _USUAL_DETECTOR_SIZE)
    # Like torchvision's own resizing, OpenCV's is bilinear without antialiasing.
    recipe = replace(BY_NAME["yolo"], name=name, model=name, size=size, exif="ignore")
    if architecture.startswith("ssd"):
        return replace(recipe, **steps_of_mode("squash"))
    height, width = (
        options.arguments.get(key, side) for key, side in zip(("min_size", "max_size"), size, strict=True)
    )
    if not (isinstance(height, int) and isinstance(width, int)):
        raise BinfeedError("Give --model-kwargs one whole number each as min_size and max_size.")
    size = (min(height, width), width)
    return replace(
        recipe, size=size, resize_rounding="factor", pad_value=_MEAN_PIXEL, pad_position="top-left"
    )


def _fetch(name: str, url: str) -> Path:
    """Download the weights to where torchvision looks for them, unless they are there."""
    import torch

    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file():
        return path
    hash_start = re.search(r"-([0-9a-f]+)\.", path.name)
    try:
        urlopen(url, timeout=_ANSWER_WITHIN_S).close()  # torch's download has no timeout
        note(f"Downloading the weights of {name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_start and hash_start[1], progress=False)
    except Exception as error:  # of urllib, http.client, the disk, or a wrong hash
        reason = f"the request for {url} failed ({first_line(error)})"
        raise WeightsUnavailableError(name, reason, f"that file to {path.parent}") from error
    return path
