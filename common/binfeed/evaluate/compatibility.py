"""Whether a batch set is what a model expects."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.backends.session import Backend, PipelinedBackend, TensorSpec
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.text import byte_size, tensor_type
from binfeed.evaluate.views import Feed, feed_for
from binfeed.models.model import Model
from binfeed.models.onnx import read_onnx_file
from binfeed.recipes.recipe import ConfigRecipe, ImageRecipe

Recipe = ImageRecipe | ConfigRecipe

PIXEL_TOLERANCE = 0.05  # grey levels: forgives rounded constants, and no real difference

_COLOUR_ORDERS = ("rgb", "bgr")
_NOT_GEOMETRY = ("Init", "Decode", "Normalize", "Collect", "ToTensor", "Inputs", "FormatShape")


class Difference(NamedTuple):
    what: str
    made: str
    expected: str


def pixel_differences(made: Recipe, expected: Recipe) -> list[Difference]:
    """In channel order and normalisation, which spoil the accuracy."""
    differences = []
    orders = [str(recipe.channel_order).lower() for recipe in (made, expected)]
    turned = set(orders) == set(_COLOUR_ORDERS)
    if turned:
        differences.append(Difference("channel order", orders[0].upper(), orders[1].upper()))
    has, wants = _mean_and_std(made), _mean_and_std(expected)
    if not _same_effect(has[:, ::-1] if turned else has, wants):
        differences.append(Difference("normalisation", _text(has), _text(wants)))
    return differences


def pipeline_note(made: Recipe, expected: Recipe) -> str | None:
    """A line if the two may sample, resize or crop differently."""
    if isinstance(made, ImageRecipe) or isinstance(expected, ImageRecipe):
        return (
            f"The set was made with the recipe {made.name} and the model's is {expected.name}. Their "
            "resizing and cropping are not compared, and may move the accuracy a little."
        )
    has, wants = _steps(made), _steps(expected)
    odd = [step.get("type") for step in (*has, *wants) if step not in has or step not in wants]
    if made.stored.get("generation") != expected.stored.get("generation"):
        odd.append("the version of mmaction2 that samples the frames")
    if not odd:
        return None
    return (
        f"The set's pipeline ({made.name}) differs from the model's ({expected.name}) in "
        f"{', '.join(map(str, dict.fromkeys(odd)))}, which may move the accuracy."
    )


def _steps(recipe: ConfigRecipe) -> list[dict[str, Any]]:
    steps = recipe.stored.get("pipeline") or ()
    return [step for step in steps if not str(step.get("type")).endswith(_NOT_GEOMETRY)]


def _mean_and_std(recipe: Recipe) -> NDArray[np.float64]:
    """[2, channels] on the 0 to 255 scale, in the tensor's order of channels."""
    if isinstance(recipe, ImageRecipe):
        values = np.array([recipe.mean, recipe.std], np.float64) * recipe.scale
        return values if recipe.channel_order == "rgb" else values[:, ::-1]
    return np.array(np.broadcast_arrays(recipe.mean or (0,), recipe.std or (1,)), np.float64)


def _same_effect(has: NDArray[np.float64], wants: NDArray[np.float64]) -> bool:
    # Stacked flow frames repeat their two values, and one value stands for every channel.
    channels = int(np.lcm(has.shape[1], wants.shape[1]))
    (mean, std), (its_mean, its_std) = (np.tile(each, channels // each.shape[1]) for each in (has, wants))
    black_and_white = np.array([[0], [255]])
    seen_as = (black_and_white - mean) / std * its_std + its_mean
    return bool((abs(seen_as - black_and_white) <= PIXEL_TOLERANCE).all())


def _text(values: NDArray[np.float64]) -> str:
    mean, std = (",".join(f"{value:g}" for value in row) for row in values)
    return f"mean {mean} and std {std}"


_BATCHES_IN_MEMORY = 4
_GEOMETRY = ("size", "crop", "crop_mode", "interpolation", "exif", "library")


@dataclass(frozen=True)
class Fit:
    """`mismatches` spoil the accuracy, and were let through. `notes` are worth a line."""

    mismatches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_fit(batch_set: BatchSet, model: Model, takes: TensorSpec, *, allow_mismatch: bool) -> Fit:
    """Raise BinfeedError if the set does not fit the model, whose input is `takes`."""
    require_tensor(batch_set.path, batch_set, model, takes)
    made = ImageRecipe.from_json(batch_set.recipe) or ConfigRecipe.from_json(batch_set.recipe)
    expected = model.recipe or model.config_recipe
    if made is None or expected is None:
        lacking = f"{model.name} stores no" if expected is None else f"{batch_set.path} has no image"
        return Fit(notes=[f"{lacking} recipe, so normalisation and channel order cannot be checked."])
    if isinstance(made, ConfigRecipe) or isinstance(expected, ConfigRecipe):
        return _config_fit(batch_set, model, made, expected, allow_mismatch)
    mismatches = []
    if made.channel_order != expected.channel_order:
        mismatches.append(_both("channel order", made.channel_order.upper(), expected.channel_order.upper()))
    notes = []
    if not _same_normalisation(made, expected):
        if made.dtype != "uint8":
            mismatches.append(_both("normalisation", _normalisation(made), _normalisation(expected)))
        elif model.takes_pixels:
            notes.append(
                f"The set records {_normalisation(made)}, but it holds plain pixels, and the model applies "
                f"its own {_normalisation(expected)}."
            )
    if mismatches and not allow_mismatch:
        raise _misfit(batch_set.path, model, mismatches, f"{_remake(model)}, or pass --allow-mismatch.")
    differences = [
        f"{name.replace('_', ' ')} {getattr(made, name)} (the model's: {getattr(expected, name)})"
        for name in _GEOMETRY
        if getattr(made, name) != getattr(expected, name)
    ]
    if differences:
        notes.append(f"The set was made with {', '.join(differences)}, which may move the accuracy a little.")
    return Fit(mismatches, notes)


def _config_fit(batch_set: BatchSet, model: Model, made: Recipe, expected: Recipe, allowed: bool) -> Fit:
    # uint8 is plain pixels, for a model that normalises them itself.
    differences = [
        each
        for each in pixel_differences(made, expected)
        if each.what != "normalisation" or batch_set.dtype != np.uint8
    ]
    mismatches = [_both(*difference) for difference in differences]
    if mismatches and not allowed:
        raise _misfit(batch_set.path, model, mismatches, f"{_remake(model)}, or pass --allow-mismatch.")
    note = pipeline_note(made, expected)
    return Fit(mismatches, [note] if note else [])


def choose_batch_sizes(
    asked: Sequence[int], default: int, model: Model, backend: Backend, sample_shape: tuple[int, ...]
) -> list[int]:
    """The sizes asked for, else the model's own if that is fixed, else the nearest to `default` that runs."""
    takes = backend.input
    if isinstance(backend, PipelinedBackend) and model.engine_file:
        # Padding would run any small size, and charge its figures for rows that are not there.
        if refused := [str(size) for size in asked if backend.nearest_batch_size(size, sample_shape) != size]:
            raise BinfeedError(
                f"{model.name} takes {backend.shapes_text()}, so it cannot run at batch size "
                f"{', '.join(refused)}. Give a size that it takes, or build an engine for this one."
            )
        default = backend.nearest_batch_size(default, sample_shape)
    fixed = takes.shape[0] if takes.shape else None
    if refused := [str(size) for size in asked if fixed not in (None, size)]:
        raise BinfeedError(
            f"{model.name} has a fixed batch size of {fixed}, so it cannot run at {', '.join(refused)}. "
            "Leave --batch-size out, or export the model with a dynamic batch."
        )
    return list(dict.fromkeys(asked)) or [fixed or default]


def require_memory(batch_set: Feed, batch_size: int) -> None:
    needed = batch_size * math.prod(batch_set.sample_shape) * batch_set.dtype.itemsize
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed * _BATCHES_IN_MEMORY > memory:
        raise BinfeedError(
            f"A batch of {batch_size:,} takes {byte_size(needed)}, more than a quarter of this machine's "
            f"{byte_size(memory)} of memory. Use a smaller --batch-size."
        )


def require_tensor(path: Path, made: BatchSet | ImageRecipe, model: Model, takes: TensorSpec) -> None:
    """Shape and type alone, of the set at `path` or of the recipe that would make it."""
    held = (feed_for(made, takes.shape) if isinstance(made, BatchSet) else made).sample_shape
    wanted = takes.shape[1:]
    shape_fits = len(held) == len(wanted) and all(w in (None, h) for h, w in zip(held, wanted, strict=True))
    faults = [name for name, fits in (("shape", shape_fits), ("type", takes.dtype == made.dtype)) if not fits]
    if faults:
        has = tensor_type(made.dtype, ("N", *made.sample_shape))
        expects = tensor_type(takes.dtype, ("N", *(side or "any" for side in wanted)))
        way_out = "Run preprocess-images with the --size, --layout and --dtype that the model takes."
        if model.config_recipe or (isinstance(made, BatchSet) and ConfigRecipe.from_json(made.recipe)):
            way_out = "Make the set and the model from the same config, with the same --cfg-options."
        elif shape_fits and "uint8" in (str(made.dtype), str(takes.dtype)):
            way_out = _pair_types(str(made.dtype), str(takes.dtype), model)
        raise _misfit(path, model, [_both(" and ".join(faults), has, expects)], way_out)


def require_paired_pixels(path: Path, made: BatchSet | ImageRecipe, model: Model) -> None:
    """Refuse a mix-up of uint8 and float32 by what an ONNX file states, before an engine is built of it."""
    if model.onnx_file is None or model.recipe is None:
        return
    file = read_onnx_file(model.onnx_file)
    shape = next(iter(file.inputs.values()), ())
    if shape and file.takes_pixels == model.takes_pixels != (str(made.dtype) == "uint8"):
        require_tensor(path, made, model, TensorSpec("input", np.dtype(model.recipe.dtype), shape))


def _pair_types(held: str, taken: str, model: Model) -> str:
    remake = f"Run preprocess-images with --dtype {taken}"
    if model.recipe is None or held not in ("float32", "uint8"):  # no export would take this set
        return f"{remake}."
    rebuild = " and build its engine again" if model.engine_file else ""
    return f"{remake}, or export the model with --input {held}{rebuild}."


def _same_normalisation(made: ImageRecipe, expected: ImageRecipe) -> bool:
    """Compared by effect: scale 255 with a mean of 0.5 is scale 1 with a mean of 127.5."""
    grey_level = 1 / (expected.scale * np.array(expected.std))
    return bool(
        (abs(_black_and_white(made) - _black_and_white(expected)) <= PIXEL_TOLERANCE * grey_level).all()
    )


def _black_and_white(recipe: ImageRecipe) -> NDArray[np.float64]:
    pixels = np.array([[0], [255]], np.float64)
    return np.asarray((pixels / recipe.scale - recipe.mean) / recipe.std, np.float64)


def _normalisation(recipe: ImageRecipe) -> str:
    mean, std = (",".join(f"{value:g}" for value in values) for values in (recipe.mean, recipe.std))
    return f"--scale {recipe.scale:g} --mean {mean} --std {std}"


def _remake(model: Model) -> str:
    if model.config_recipe:
        return f"Preprocess again with the model's config, {model.config_recipe.name}"
    known = model.recipe.model if model.recipe else None
    return f"Preprocess again with {f'--recipe timm:{known}' if known else 'what the model expects'}"


def _both(what: str, has: str, expects: str) -> str:
    return f"{what}: the set has {has}, and the model expects {expects}"


def _misfit(path: Path, model: Model, faults: Sequence[str], way_out: str) -> BinfeedError:
    lines = [f"{path} does not fit {model.name}:", *(f"  {fault}" for fault in faults), way_out]
    return BinfeedError("\n".join(lines))
