"""timm's models by name, with their published weights or a checkpoint."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binfeed.core.cache import cache_path
from binfeed.core.errors import BinfeedError, first_line
from binfeed.core.extras import require_extra
from binfeed.core.files import files_sha256, write_json
from binfeed.core.progress import note
from binfeed.models.hub import WeightsUnavailableError, fetch_weights
from binfeed.models.model import Kind, Model, ModelOptions
from binfeed.models.torch_model import TorchModel, checkpoint_sha256, libraries_digest
from binfeed.recipes.catalog import BUILT_IN, TIMM_PREFIX, timm_recipe
from binfeed.recipes.recipe import ImageRecipe

_USUAL_HUB_FILES = ["model.safetensors", "pytorch_model.bin"]


@dataclass(frozen=True, kw_only=True)
class TimmModel(TorchModel):
    """A timm model. With neither a `checkpoint` nor a `hub_file`, it is untrained."""

    recipe: ImageRecipe
    hub_file: Path | None

    description = "a timm model"

    def build(self) -> Any:
        import timm

        if self.checkpoint is not None:
            return _from_checkpoint(self.name, self.checkpoint)
        return _from_hub_file(self.name, self.hub_file) if self.hub_file else timm.create_model(self.name)


def _find(name: str, options: ModelOptions) -> Model:
    name = name.removeprefix(TIMM_PREFIX)
    require_extra("timm", f"The timm model {name}")
    sha256 = checkpoint_sha256(options.checkpoint) if options.checkpoint else None
    recipe, hub_id, hub_files = _look_up(name)
    name, hub_file = recipe.model or name, None
    if options.untrained:
        sha256 = libraries_digest(name, "untrained")
    elif sha256 is None:
        if not hub_id:
            raise WeightsUnavailableError(name, "timm has none on the Hugging Face Hub")
        hub_file = fetch_weights(name, hub_id, hub_files)
        sha256 = files_sha256([hub_file])
    return TimmModel(
        name=name,
        sha256=sha256,
        recipe=recipe,
        untrained=options.untrained,
        library="timm",
        sample_shape=recipe.sample_shape,
        checkpoint=options.checkpoint,
        hub_file=hub_file,
    )


KIND = Kind(TimmModel.description, lambda name: True, _find, frozenset({"checkpoint", "untrained"}))


def _look_up(name: str) -> tuple[ImageRecipe, str | None, list[str]]:
    """Give a model's recipe, hub repository and weights files. Cached, since asking timm imports torch."""
    memo = cache_path("models", f"{name}.json", libraries_digest(name))
    with suppress(OSError, ValueError, TypeError, AttributeError, BinfeedError):
        stored, hub_id, hub_files = json.loads(memo.read_bytes())
        if recipe := ImageRecipe.from_json(stored):
            return recipe, hub_id, hub_files
    recipe = timm_recipe(name)
    if recipe in BUILT_IN.values():
        return recipe, f"timm/{recipe.model}", _USUAL_HUB_FILES
    import timm

    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    hub_files = _hub_files(config.hf_hub_filename)
    write_json(memo, [recipe.to_json(), config.hf_hub_id, hub_files])
    return recipe, config.hf_hub_id, hub_files


def _hub_files(named: str | None) -> list[str]:
    """As timm does, prefer the safetensors twin of a pickled file."""
    if named is None:
        return _USUAL_HUB_FILES
    if not named.endswith(".bin"):
        return [named]
    return [named.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors", named]


def _from_hub_file(name: str, file: Path) -> Any:
    import timm

    # On the hub, only files marked "hf" are in a format of the model's own.
    custom_load = timm.models.get_pretrained_cfg(name).custom_load == "hf"
    try:
        source = {"file": str(file), "custom_load": custom_load}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source)
    except Exception as error:  # each file format has errors of its own
        raise BinfeedError(
            f"The downloaded weights of {name} cannot be loaded: {first_line(error)}. "
            f"Delete {file.resolve()} to have them downloaded again."
        ) from error


def _from_checkpoint(name: str, checkpoint: Path) -> Any:
    import timm

    from binfeed.models.checkpoint import misshapen_weights, read_checkpoint, unmatched_weights

    weights = read_checkpoint(checkpoint)
    head = _head_size(name, weights)
    module = timm.create_model(name, **head)
    if cause := misshapen_weights(module, weights)[1]:
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {cause}. Name the model that it was saved from."
        )
    missing, unexpected = module.load_state_dict(weights, strict=False)
    if not missing and not unexpected:
        return module
    try:
        # timm knows the names that many models' first authors used. It still insists on every tensor.
        source = {"state_dict": weights, "custom_load": False, "label_offset": 0, **head}
        module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **head)
    except Exception as error:
        causes = unmatched_weights(missing, unexpected)
        raise BinfeedError(
            f"{checkpoint} does not fit {name}: {causes}. Name the model that it was saved from."
        ) from error
    note(f"{checkpoint} is not in timm's present layout, so timm converted it.")
    return module


def _head_size(name: str, weights: dict[str, Any]) -> dict[str, int]:
    """Give `create_model`'s argument for the checkpoint's class count, where its head can be found."""
    import timm

    config = timm.models.get_pretrained_cfg(name)
    classifier = (config and config.classifier) or ()
    for layer in [classifier] if isinstance(classifier, str) else classifier:
        if (weight := weights.get(f"{layer}.weight")) is not None and weight.ndim:
            return {"num_classes": len(weight)}
    return {}
