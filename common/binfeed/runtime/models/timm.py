"""timm's models by name or as `hf-hub:REPO`, with their published weights or a checkpoint."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from binfeed.core.cache import cache_path
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.extras import require_extra
from binfeed.core.files import write_json
from binfeed.core.progress import note
from binfeed.recipes.catalog import BUILT_IN, TIMM_PREFIX, recipe_from_timm_config, timm_recipe
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.library_calls import failing_as
from binfeed.runtime.models.hub import WeightsUnavailableError, fetch_settings, fetch_weights, same_revision
from binfeed.runtime.models.model import Kind, Model, ModelOptions, names_a_file
from binfeed.runtime.models.torch_model import MODULE_OPTIONS, TorchModel, libraries_digest, weights_fields

HUB_PREFIX = "hf-hub:"

_ON_THE_HUB = re.compile("(?:timm:)?hf[-_]hub:(.*)")
_USUAL_HUB_FILES = ["model.safetensors", "pytorch_model.bin"]
_OTHER_WEIGHTS = {"checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}


@dataclass(frozen=True, kw_only=True)
class TimmModel(TorchModel):
    """A timm model. One that is named by its repository has that in `folder`."""

    folder: Path | None
    has_own_code: bool = False

    description = "a timm model"

    @property
    def origin_name(self) -> str:
        return self.name

    @property
    def structure(self) -> object:
        return self.folder and self.folder.name  # the commit

    def build(self) -> Any:
        if self.untrained:
            return self._create()
        return self._from_checkpoint() if self.options.checkpoint else self._from_hub()

    def _create(self, **arguments: Any) -> Any:
        import timm

        source = f"local-dir:{self.folder}" if self.folder else self.name
        return timm.create_model(source, **arguments | self.options.arguments)

    def _from_hub(self) -> Any:
        import timm

        [file], source = self.weights.files, {}
        if not self.folder:
            # On the hub, only files marked "hf" are in a format of the model's own.
            custom_load = timm.models.get_pretrained_cfg(self.name).custom_load == "hf"
            source = {"file": str(file), "custom_load": custom_load}
        way_out = f"Delete {file.resolve()} to have them downloaded again."
        if self.options.model_kwargs:
            way_out = "Check --model-kwargs."
        with failing_as(f"The downloaded weights of {self.name} cannot be loaded", way_out):
            return self._create(pretrained=True, pretrained_cfg_overlay=source)

    def _from_checkpoint(self) -> Any:
        from binfeed.runtime.models.checkpoint import load_weights, misshapen_weights, read_weights
        from binfeed.runtime.models.torch_module import require_no_random_weights, seeded

        checkpoint, module = self.options.checkpoint, self._create()
        weights = read_weights(self.options, module)
        heads = [weights.get(key) for key in _layer_weights(module, "classifier")]
        head = next(({"num_classes": len(each)} for each in heads if each is not None and each.ndim), {})
        if head and head["num_classes"] != module.num_classes:
            module = self._create(**head)
        try:
            load_weights(module, weights, self.name, checkpoint, _arguments_to_fit(module, weights))
        except BinfeedError as misfit:
            if misshapen_weights(module, weights)[0]:
                raise
            try:
                # timm knows the names that many models' first authors used.
                source = {"source": "", "state_dict": weights, "custom_load": False, "label_offset": 0}
                source["num_classes"] = module.num_classes
                convert = partial(self._create, pretrained=True, pretrained_cfg_overlay=source, **head)
                module = seeded(self.name, convert)
                require_no_random_weights(self.name, module, convert)  # timm may skip what is missing
            except Exception as error:
                raise misfit from error
            note(f"{checkpoint} is not in timm's present layout, so timm converted it.")
        return module


def _layer_weights(module: Any, role: str) -> list[str]:
    """Name the weights of the "classifier" or the "first_conv", of which a model may have several."""
    layers = module.pretrained_cfg.get(role) or ()
    return [f"{layer}.weight" for layer in ([layers] if isinstance(layers, str) else layers)]


def _arguments_to_fit(module: Any, weights: dict[str, Any]) -> str:
    """Suggest the arguments that the checkpoint's model was built with, as far as its tensors tell."""
    own, words = module.state_dict(), {}
    for key in own.keys() & weights.keys():
        has, wants = weights[key].shape, own[key].shape
        if key in _layer_weights(module, "first_conv") and has[:1] == wants[:1] and has[1:2] != wants[1:2]:
            words["in_chans"] = str(has[1])
        elif "pos_embed" in key and has != wants:
            words["img_size"] = "SIZE"
            with suppress(AttributeError, TypeError, ValueError, IndexError):  # any but a plain ViT
                side = math.isqrt(has[1] - wants[1] + module.patch_embed.num_patches)
                if len(has) == 3 and has[2] == wants[2]:
                    words["img_size"] = str(side * module.patch_embed.patch_size[0])
    lacking = own.keys() - weights.keys()
    if lacking and {f"{key.rpartition('.')[0]}.weight" for key in lacking} <= {
        *_layer_weights(module, "classifier")
    }:
        words["num_classes"] = "0" if any(key.endswith(".weight") for key in lacking) else ""
    return " ".join(f"{key}={value}" for key, value in sorted(words.items()) if value)


def _find(name: str, options: ModelOptions) -> Model:
    require_extra("timm", f"The timm model {name.removeprefix(TIMM_PREFIX)}")
    if refused := sorted(_OTHER_WEIGHTS & options.arguments.keys()):
        raise UsageError(f"--model-kwargs cannot set {refused[0]}. Give weights as --checkpoint FILE.")
    folder, class_names = None, tuple[str, ...]()
    saved_arguments: dict[str, Any] = {}
    if on_the_hub := _ON_THE_HUB.fullmatch(name):
        name = HUB_PREFIX + on_the_hub[1]
        config = fetch_settings(name, on_the_hub[1], ["config.json"])
        recipe, saved_arguments, class_names, classes = _read_hub_config(name, config)
        folder, hub_files = config.parent, _USUAL_HUB_FILES
        hub_id: str | None = same_revision(on_the_hub[1], config)
    else:
        recipe, hub_id, hub_files, classes = _look_up(name.removeprefix(TIMM_PREFIX))
        name = recipe.model or name

    def published() -> list[Path]:
        if not hub_id:
            raise WeightsUnavailableError(name, "timm has none on the Hugging Face Hub")
        return [fetch_weights(name, hub_id, hub_files)]

    return TimmModel(
        name=name,
        recipe=_for_arguments(recipe, saved_arguments | options.arguments),
        class_names=class_names,
        task=_task(saved_arguments | options.arguments, classes, options),
        library="timm",
        folder=folder,
        **weights_fields(name, options, published),
    )


def _task(arguments: dict[str, Any], published_classes: int, options: ModelOptions) -> str | None:
    """Tell a classifier from a model without a head. Only building it would tell of any other."""
    if arguments.get("features_only") or arguments.get("global_pool") == "":
        return None
    if arguments.get("num_classes", published_classes):
        return "classification"
    may_get_a_head = options.checkpoint and "num_classes" not in arguments
    return None if may_get_a_head else "embedding"


def _claims(name: str) -> bool:
    return not names_a_file(name) or (bool(_ON_THE_HUB.match(name)) and not os.path.isfile(name))


KIND = Kind(TimmModel.description, _claims, _find, MODULE_OPTIONS, lambda name: True)


def _for_arguments(recipe: ImageRecipe, arguments: dict[str, Any]) -> ImageRecipe | None:
    """Change the recipe for another size or one channel, as timm's loader does. None fits other channels."""
    changes: dict[str, Any] = {}
    if (size := arguments.get("img_size")) is not None:
        changes["size"] = tuple(size) if isinstance(size, list | tuple) else (size, size)
        if not all(type(side) is int for side in changes["size"]):
            raise UsageError(f"img_size is {size!r}. Give a whole number, or two as in img_size=256,128.")
    if (channels := arguments.get("in_chans", recipe.channels)) == 1 != recipe.channels:
        mean, std = ((sum(values) / 3,) * 3 for values in (recipe.mean, recipe.std))
        changes |= {"channel_order": "grey", "mean": mean, "std": std}
    elif channels != recipe.channels:
        return None
    return recipe.with_changes(changes)


def _read_hub_config(name: str, path: Path) -> tuple[ImageRecipe, dict[str, Any], tuple[str, ...], int]:
    """Give the recipe in a repository's config.json, the model's arguments, class names and class count."""
    try:
        config = json.loads(path.read_bytes())
        if "architecture" not in config:
            raise BinfeedError(f"{name} is not timm's. Name it hf:{name.removeprefix(HUB_PREFIX)}.")
        recipe = recipe_from_timm_config(name, config.get("pretrained_cfg", config))
        listed = config.get("label_names")
        class_names = tuple(map(str, listed)) if isinstance(listed, list) else ()
        return recipe, dict(config.get("model_args") or {}), class_names, config.get("num_classes", 1000)
    except (ValueError, TypeError) as error:
        raise BinfeedError(f"{path.resolve()} is damaged. Delete it to have it downloaded again.") from error


def _look_up(name: str) -> tuple[ImageRecipe, str | None, list[str], int]:
    """Give a model's recipe, hub repository, weights files and classes. Cached, as timm imports torch."""
    memo = cache_path("models", f"{name}.json", libraries_digest(name))
    with suppress(OSError, ValueError, TypeError, AttributeError, BinfeedError):
        stored, hub_id, hub_files, classes = json.loads(memo.read_bytes())
        if recipe := ImageRecipe.from_json(stored):
            return recipe, hub_id, hub_files, classes
    recipe = timm_recipe(name)
    if recipe in BUILT_IN.values():
        return recipe, f"timm/{recipe.model}", _USUAL_HUB_FILES, 1000
    import timm

    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    hub_files = _hub_files(config.hf_hub_filename)
    write_json(memo, [recipe.to_json(), config.hf_hub_id, hub_files, config.num_classes])
    return recipe, config.hf_hub_id, hub_files, config.num_classes


def _hub_files(named: str | None) -> list[str]:
    """As timm does, prefer the safetensors twin of a pickled file."""
    if named is None:
        return _USUAL_HUB_FILES
    if not named.endswith(".bin"):
        return [named]
    return [named.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors", named]
