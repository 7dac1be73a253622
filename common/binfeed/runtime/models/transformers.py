"""transformers' models, as `hf:REPO` or a folder that save_pretrained wrote. Their own code is never run."""

import copy
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.core.decoding import DETECTION
from binfeed.core.errors import BinfeedError, UsageError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.progress import note
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import some_names
from binfeed.recipes.catalog import crop_for
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.models.hub import fetch_settings, fetch_weights, same_revision
from binfeed.runtime.models.model import Kind, Model, ModelOptions
from binfeed.runtime.models.torch_model import MODULE_OPTIONS, TorchModel, weights_fields

PREFIX = "hf:"

_CONFIG = "config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_INDEX = ".index.json"
_WEIGHTS_FILES = [
    file + index for file in ("model.safetensors", "pytorch_model.bin") for index in ("", _INDEX)
]
_PROBE_SIZES = ((97, 131), (130, 101), (75, 103), (300, 421))  # wide and tall, with odd margins of both kinds
_ROUNDING = 1e-5  # of the largest value; a grey level is 400 times more
_DETECTOR = "ForObjectDetection"
_SOFTMAX_DETECTORS = ("Detr", "TableTransformer", "Yolos")
_SIGMOID_DETECTORS = (
    "ConditionalDetr",
    "DFine",
    "DeformableDetr",
    "Deimv2",
    "LwDetr",
    "RTDetr",
    "RTDetrV2",
    "RfDetr",
)
_WRAP_IT = "Build it in a function of your own, and name that as FILE.py:NAME."


@dataclass(frozen=True, kw_only=True)
class TransformersModel(TorchModel):
    """A transformers model, with its files in `folder`. `config` is transformers' own."""

    folder: Path
    config: Any
    has_own_code: bool = False

    description = "a transformers model"

    @property
    def origin_name(self) -> str:
        return self.name if _is_repository(self.name) else f"./{self.folder.resolve().name}"

    @property
    def structure(self) -> object:
        return self.config.to_json_string()

    def build(self) -> Any:
        from binfeed.runtime.models.torch_module import Adapted

        config = copy.deepcopy(self.config)
        kind = _model_class(self.name, config)
        return Adapted((kind(config) if self.untrained else self._load(kind, config)).eval(), _outputs)

    def _load(self, kind: Any, config: Any) -> Any:
        """Load every tensor or fail, where transformers would fill the gaps with random values."""
        import torch
        from transformers.utils import logging

        from binfeed.runtime.models.checkpoint import read_weights, unmatched_weights

        checkpoint, weights = self.options.checkpoint, None
        if checkpoint:
            with torch.device("meta"):
                empty = kind(config)
            weights = read_weights(self.options, empty)
        logging.disable_progress_bar()
        module, found = kind.from_pretrained(
            None if checkpoint else self.folder,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        # A frozen batch norm has no place for its counter, and published files often hold an unused head.
        unexpected = [key for key in found["unexpected_keys"] if not key.endswith("num_batches_tracked")]
        cause = unmatched_weights(sorted(found["missing_keys"]), sorted(unexpected) if checkpoint else [])
        for key, has, wants in sorted(found["mismatched_keys"])[:1]:
            cause = f"{key} is {list(has)}, not {list(wants)}"
        if cause:
            raise BinfeedError(
                f"{checkpoint or self.weights.files[0]} does not fit {self.name}: {cause}. --model-kwargs "
                "changes its config, as in num_labels=10, and must agree with the weights."
            )
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()  # no longer a mapping of a file that may change
        return module


def _outputs(model: Any, batch: Any, **inputs: Any) -> dict[str, Any]:
    """Give the head's outputs, or the hidden states of a model that has no head."""
    outputs = dict(model(pixel_values=batch, return_dict=True, **inputs))
    if _decoder(model.config):
        return {key: outputs[key] for key in ("logits", "pred_boxes")}
    has_head = not next(iter(outputs)).endswith("hidden_state")
    return {key: value for key, value in outputs.items() if not (has_head and "hidden_state" in key)}


def _is_repository(name: str) -> bool:
    return name.startswith(PREFIX) and not os.path.isdir(name.removeprefix(PREFIX))


def _claims(name: str) -> bool:
    if name.startswith(PREFIX):
        return True
    with suppress(OSError, ValueError, TypeError):
        return "model_type" in json.loads(Path(name, _CONFIG).read_bytes())
    return False


def _find(name: str, options: ModelOptions) -> Model:
    require_extra("transformers", f"The model {name}")
    place = name.removeprefix(PREFIX)
    folder, hub_id = Path(place), None
    if _is_repository(name):
        fetched = fetch_settings(name, place, [_CONFIG])
        folder, hub_id = fetched.parent, same_revision(place, fetched)
    config = _read_config(name, folder, options)
    _model_class(name, config)
    if hub_id and not options.recipe:
        fetch_settings(name, hub_id, _PROCESSOR_FILES)
    has_recipe = not options.recipe and any((folder / file).is_file() for file in _PROCESSOR_FILES)
    return TransformersModel(
        name=name,
        recipe=_processor_recipe(name, folder) if has_recipe else None,
        class_names=_class_names(config),
        task=DETECTION if _decoder(config) else _task(config.architectures[0]),
        decoder=_decoder(config),
        library="transformers",
        folder=folder,
        config=config,
        **weights_fields(name, options, lambda: _weights_files(name, folder, hub_id, config)),
    )


KIND = Kind(TransformersModel.description, _claims, _find, MODULE_OPTIONS, _is_repository)


@contextmanager
def _reading(name: str, file: str) -> Iterator[None]:
    try:
        with library_logs_hidden():
            yield
    except (BinfeedError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BinfeedError(
                f"{name} needs code of its own, which binfeed does not run. {_WRAP_IT}"
            ) from error
        raise BinfeedError(
            f"transformers cannot use the {file} of {name}: {first_line(error)}. Check that file, or upgrade "
            "transformers."
        ) from error


def _read_config(name: str, folder: Path, options: ModelOptions) -> Any:
    with _reading(name, _CONFIG):
        if (
            "model_type" not in (stored := json.loads((folder / _CONFIG).read_bytes()))
            and "architecture" in stored
        ):
            raise BinfeedError(f"{name} is timm's. Name it hf-hub:{name.removeprefix(PREFIX)}.")
        from transformers import AutoConfig

        config, unused = AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **options.arguments
        )
    if unknown := sorted(unused.keys() & options.arguments.keys()):
        raise UsageError(f"The config of {name} has no {some_names(unknown)}. Correct --model-kwargs.")
    # Either of these can name kernels, which transformers would fetch from the hub and run.
    config._attn_implementation = None
    if getattr(config, "quantization_config", None):
        raise BinfeedError(f"{name} is quantised. Give the float model, and make INT8 with binfeed quantize.")
    return config


def _task(architecture: str) -> str | None:
    """Read the task from the model's head, as in ViTForImageClassification. ViTModel has none."""
    if "ForImageClassification" in architecture:
        return "classification"
    if architecture.endswith("ForSemanticSegmentation"):
        return "segmentation"
    if architecture.endswith("ForImageSuperResolution"):
        return "image"
    if "For" in architecture:
        return None if architecture.endswith(_DETECTOR) else "tensor"  # --decoder may yet make it a detector
    return "embedding" if architecture.endswith(("Model", "ModelWithProjection")) else None


def _decoder(config: Any) -> str | None:
    """Name the decoder that does what the post_process_object_detection of the model's processor does."""
    family = config.architectures[0].removesuffix(_DETECTOR)
    if family in _SOFTMAX_DETECTORS:
        return "detr"
    return "rt-detr" if family in _SIGMOID_DETECTORS and getattr(config, "use_focal_loss", True) else None


def _class_names(config: Any) -> tuple[str, ...]:
    """Give the config's id2label, unless that holds only the names which transformers makes up."""
    id2label = getattr(config, "id2label", None) or {}
    names = tuple(
        str(id2label.get(index, f"LABEL_{index}")) for index in range(max(id2label, default=-1) + 1)
    )
    return () if all(name.startswith("LABEL_") for name in names) else names


def _model_class(name: str, config: Any) -> Any:
    import transformers

    [architecture, *_] = config.architectures or ["no architecture"]
    with _reading(name, _CONFIG):
        kind: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise BinfeedError(f"{name} names {architecture}, which transformers does not have. {_WRAP_IT}")
    if kind.main_input_name != "pixel_values":
        raise BinfeedError(
            f"{name} is a {architecture}, which takes {kind.main_input_name}, and a batch set has only "
            "images. Give the part that takes those in a function of your own, and name that as FILE.py:NAME."
        )
    return kind


def _weights_files(name: str, folder: Path, hub_id: str | None, config: Any) -> list[Path]:
    """List the files that from_pretrained reads, and fetch them if they are the hub's."""

    def first_of(files: list[str]) -> Path:
        if hub_id:
            return fetch_weights(name, hub_id, files)
        if found := [folder / file for file in files if (folder / file).is_file()]:
            return found[0]
        raise BinfeedError(f"{folder} has no {files[0]}. Save the model again, or pass --checkpoint FILE.")

    named = getattr(config, "transformers_weights", None)
    file = first_of([named] if named else _WEIGHTS_FILES)
    if not file.name.endswith(_INDEX):
        return [file]
    with _reading(name, file.name):
        shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    return [file, *(first_of([shard]) for shard in shards)]


def _processor_recipe(name: str, folder: Path) -> ImageRecipe | None:
    """Find the recipe that gives the image processor's tensors, by trying those that its settings suggest.

    Each processor reads `size` and `crop_pct` in a way of its own, so only what it gives can tell.
    """
    from PIL import Image

    from binfeed.recipes.apply import apply_recipe
    from binfeed.recipes.placement import place
    from binfeed.recipes.tensor import TensorFormat, noise

    pictures = [noise(height, width, 3) for height, width in _PROBE_SIZES]
    with _reading(name, _PROCESSOR_FILES[0]):
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

        def tensors(**changes: Any) -> list[Any]:
            processed = (
                processor(Image.fromarray(each), return_tensors="pt", **changes) for each in pictures
            )
            return [each["pixel_values"][0].numpy() for each in processed]

        expected = tensors()
        if len({each.shape for each in expected}) > 1 and (side := dict(processor.size).get("shortest_edge")):
            expected = tensors(size={"height": side, "width": side})
            note(f"A batch has one shape, so the processor of {name} is given a size of {side} x {side}.")
    is_one_image = len({each.shape for each in expected}) == 1 and expected[0].shape[:-2] == (3,)
    label = name if _is_repository(name) else f"{PREFIX}{folder.resolve().name}"
    for recipe in _candidates(processor, label, expected[0].shape[1:]) if is_one_image else ():
        form, actual = TensorFormat(recipe), np.empty(recipe.sample_shape, np.float32)
        error = 0.0
        for picture, tensor in zip(pictures, expected, strict=True):
            apply_recipe(recipe, form, picture, place(recipe, *picture.shape[:2]), actual)
            if (error := max(error, np.abs(actual - tensor).max() / np.abs(tensor).max())) > _ROUNDING:
                break
        else:
            if error:
                note(f"The tensors for {name} equal its processor's to float32 rounding, not bit for bit.")
            return replace(recipe, model=name if _is_repository(name) else None)
    note(f"No recipe gives the tensors of {name}'s {type(processor).__name__}, so it has none.")
    return None


def _candidates(processor: Any, name: str, size: tuple[int, int]) -> Iterator[ImageRecipe]:
    from PIL import Image

    def setting(key: str, default: Any = None) -> Any:
        return default if (value := getattr(processor, key, None)) is None else value

    def on_pixel_scale(values: Any) -> tuple[float, ...]:
        """Scale as the processor does, in float32, and write the result in the fewest digits."""
        scale = 1 / setting("rescale_factor") if setting("do_rescale") else 1
        return tuple(float(str(each)) for each in np.broadcast_to(np.float32(values) * np.float32(scale), 3))

    normalises = setting("do_normalize")
    mean, std = (setting("image_mean"), setting("image_std")) if normalises else (0, 1)
    sides = [side for side in dict(setting("size", {})).values() if side]
    resized = [size[0], *sides, *(int(side / setting("crop_pct", 0.875)) for side in sides)]
    for side, mode, rounding, order in itertools.product(
        dict.fromkeys(resized), ("center", "squash"), ("floor", "round"), ("rgb", "bgr")
    ):
        steps: dict[str, Any] = {"crop_mode": mode, "crop_rounding": rounding, "channel_order": order}
        with suppress(UsageError, ValueError, TypeError):  # settings that no recipe has
            yield ImageRecipe(
                name=name,
                size=size,
                crop=crop_for(size[0], side),
                interpolation=Image.Resampling(setting("resample", 2)).name.lower(),  # type: ignore[arg-type]
                library="torchvision" if processor.backend == "torchvision" else "pillow",
                scale=1.0,
                mean=on_pixel_scale(mean),
                std=on_pixel_scale(std),
                **steps,
            )
